// One call of an op: its arguments, and the key that says which plan it needs.
// torch_cutlass/runtime/calls.py writes signatures and reads keys.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory_resource>
#include <string_view>
#include <vector>

#include "launcher/shim.h"

namespace tc {

using Words = std::pmr::vector<int64_t>;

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
  const Words& key() const { return key_; }
  void extend_key(std::initializer_list<int64_t> words) {
    for (const int64_t word : words) key_.push_back(word);
  }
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
  };

  void take(Parameter parameter, StableIValue word);
  int64_t describe(Argument& argument);
  int64_t describe_tensor(Argument& argument);
  void describe_overlaps(size_t mutated);

  std::pmr::vector<Argument> arguments_;
  Words key_;
  Words values_;
  Device device_;
  bool has_tensor_ = false;
  int32_t operand_dtype_ = -1;
};

}  // namespace tc
