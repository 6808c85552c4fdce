// One call of an op: its arguments, and its key, which says what plan it needs. The key is the form
// and the axes. torch_cutlass/runtime/calls.py writes signatures and reads keys.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory_resource>
#include <string_view>
#include <vector>

#include "launcher/shim.h"

namespace tc {

using Words = std::pmr::vector<int64_t>;

inline std::string_view bytes_of(const int64_t* words, size_t count) {
  return {reinterpret_cast<const char*>(words), count * sizeof(int64_t)};
}
inline std::string_view bytes_of(const Words& words) {
  return bytes_of(words.data(), words.size());
}

enum class Kind : char {
  kTensor = 'T',
  kMutated = 'M',
  kFloat = 'F',
  kInt = 'I',
  kBool = 'B',
  kString = 'S',
  kDType = 'D',
};

struct Parameter {
  Kind kind;
  bool optional;
};

// A letter for each parameter, in lower case if it may be None.
std::vector<Parameter> parse_signature(std::string_view signature);

// The stable ABI gives its numbers through functions. These two are needed at every call.
inline const int32_t kCuda = aoti_torch_device_type_cuda();
inline const int32_t kFloat32 = aoti_torch_dtype_float32();

struct Device {
  int32_t type = 0;
  int32_t index = -1;
};

class Call {
 public:
  // Takes the arguments off the stack, which hands their ownership to the kernel.
  Call(const std::vector<Parameter>& parameters, const StableIValue* stack,
       std::pmr::memory_resource* scratch);

  // The arguments in order, then how far each tensor is from each mutated one that it may overlap.
  const Words& form() const { return form_; }
  void extend_form(std::initializer_list<int64_t> words) {
    for (const int64_t word : words) form_.push_back(word);
  }
  // What the form leaves out: the size and the stride of each axis of each tensor.
  const Words& axes() const { return axes_; }
  // Where the form has the argument's rank, or 0 if it is no tensor.
  size_t rank_word(size_t argument) const { return arguments_[argument].rank_word; }
  // For each argument, a tensor's address or a float's bits.
  const Words& values() const { return values_; }
  bool is_float(size_t value) const {
    return value < arguments_.size() && arguments_[value].kind == Kind::kFloat;
  }
  // The device of the first tensor. The planner refuses a call whose tensors are on several.
  Device device() const { return device_; }
  // Whether the first tensor that the op only reads is FP32. Scales and indices come later.
  bool multiplies_fp32() const { return operand_dtype_ == kFloat32; }

 private:
  struct Argument {
    Kind kind;
    bool present = false;
    StableIValue word = 0;
    Tensor tensor;
    String string;
    int64_t span_bytes = 0;
    size_t rank_word = 0;
  };

  void take(Parameter parameter, StableIValue word);
  int64_t describe(Argument& argument);
  int64_t describe_tensor(Argument& argument);
  void describe_overlaps(size_t mutated);

  std::pmr::vector<Argument> arguments_;
  Words form_;
  Words axes_;
  Words values_;
  Device device_;
  bool has_tensor_ = false;
  int32_t operand_dtype_ = -1;
};

}  // namespace tc
