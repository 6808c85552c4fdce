#include "launcher/call.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstring>

namespace tc {
namespace {

constexpr size_t kUsualWords = 64;
constexpr int64_t kTmaAlignmentBytes = 16;

// The class of a float, which is all that enters the key. Its value is read at each launch.
enum FloatClass { kZero, kOne, kInt32, kOther };

FloatClass classify(StableIValue bits) {
  double value;
  std::memcpy(&value, &bits, sizeof value);
  if (value == 0) return kZero;
  if (value == 1) return kOne;
  return value >= INT32_MIN && value <= INT32_MAX && value == std::trunc(value) ? kInt32 : kOther;
}

}  // namespace

std::vector<Parameter> parse_signature(std::string_view signature) {
  std::vector<Parameter> parameters;
  for (const char letter : signature) {
    parameters.push_back({static_cast<Kind>(std::toupper(letter)), std::islower(letter) != 0});
  }
  return parameters;
}

Call::Call(const std::vector<Parameter>& parameters, const StableIValue* stack,
           std::pmr::memory_resource* scratch)
    : arguments_(scratch), form_(scratch), axes_(scratch), values_(scratch) {
  arguments_.reserve(parameters.size());
  values_.reserve(parameters.size());
  form_.reserve(kUsualWords);
  axes_.reserve(kUsualWords);
  // Take ownership of every argument first, so that an exception leaks none.
  for (size_t i = 0; i < parameters.size(); ++i) take(parameters[i], stack[i]);
  for (Argument& argument : arguments_) values_.push_back(describe(argument));
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (arguments_[i].kind == Kind::kMutated) describe_overlaps(i);
  }
}

void Call::take(Parameter parameter, StableIValue word) {
  Argument& argument = arguments_.emplace_back();
  argument.kind = parameter.kind;
  if (parameter.optional) {
    const std::unique_ptr<StableIValue> box(reinterpret_cast<StableIValue*>(word));
    if (!box) return;
    word = *box;
  }
  argument.present = true;
  argument.word = word;
  if (parameter.kind == Kind::kTensor || parameter.kind == Kind::kMutated) {
    argument.tensor.reset(reinterpret_cast<AtenTensorHandle>(word));
  } else if (parameter.kind == Kind::kString) {
    argument.string.reset(reinterpret_cast<StringHandle>(word));
  }
}

int64_t Call::describe(Argument& argument) {
  // C++ callers spell None as an undefined tensor.
  if (argument.tensor) argument.present = ask<bool>(aoti_torch_is_defined, argument.tensor.get());
  form_.push_back(argument.present);
  if (!argument.present) return 0;
  switch (argument.kind) {
    case Kind::kTensor:
    case Kind::kMutated:
      return describe_tensor(argument);
    case Kind::kFloat:
      form_.push_back(classify(argument.word));
      return static_cast<int64_t>(argument.word);
    case Kind::kInt:
      form_.push_back(static_cast<int64_t>(argument.word));
      return 0;
    case Kind::kBool:
      form_.push_back(static_cast<uint8_t>(argument.word));
      return 0;
    case Kind::kString: {
      const auto length = ask<size_t>(torch_string_length, argument.string.get());
      const auto* text = reinterpret_cast<const uint8_t*>(
          ask<const char*>(torch_string_c_str, argument.string.get()));
      form_.push_back(length);
      form_.insert(form_.end(), text, text + length);
      return 0;
    }
    case Kind::kDType:
      form_.push_back(static_cast<int32_t>(argument.word));
      return 0;
  }
  return 0;
}

int64_t Call::describe_tensor(Argument& argument) {
  const AtenTensorHandle tensor = argument.tensor.get();
  const Device device{ask<int32_t>(aoti_torch_get_device_type, tensor),
                      ask<int32_t>(aoti_torch_get_device_index, tensor)};
  const auto dtype = ask<int32_t>(aoti_torch_get_dtype, tensor);
  const auto rank = ask<int64_t>(aoti_torch_get_dim, tensor);
  const int64_t* sizes = ask<int64_t*>(aoti_torch_get_sizes, tensor);
  const int64_t* strides = ask<int64_t*>(aoti_torch_get_strides, tensor);
  // Asking for a mutable address would copy a copy-on-write operand.
  const auto address = reinterpret_cast<int64_t>(
      argument.kind == Kind::kMutated ? ask<void*>(torch_get_mutable_data_ptr, tensor)
                                      : ask<const void*>(torch_get_const_data_ptr, tensor));
  extend_form({device.type, device.index, dtype, address % kTmaAlignmentBytes, rank});
  argument.rank_word = form_.size() - 1;

  int64_t span = 1;
  bool is_empty = false;
  for (int64_t axis = 0; axis < rank; ++axis) {
    axes_.push_back(sizes[axis]);
    axes_.push_back(strides[axis]);
    span += (sizes[axis] - 1) * strides[axis];
    is_empty |= sizes[axis] == 0;
  }
  int64_t missing_bytes = 0;
  if (!is_empty) {
    const int64_t element_bytes = aoti_torch_dtype_element_size(dtype);
    const int64_t start = ask<int64_t>(aoti_torch_get_storage_offset, tensor) * element_bytes;
    // A storage can be resized under its tensors, and one with no address holds nothing.
    const int64_t held = address == start ? 0 : ask<int64_t>(aoti_torch_get_storage_size, tensor);
    argument.span_bytes = span * element_bytes;
    missing_bytes = std::max<int64_t>(0, start + argument.span_bytes - held);
  }
  // The planner refuses a call with missing bytes, since it knows the argument's name.
  form_.push_back(missing_bytes);
  if (!has_tensor_) device_ = device;
  has_tensor_ = true;
  if (operand_dtype_ < 0 && argument.kind != Kind::kMutated) operand_dtype_ = dtype;
  return address;
}

void Call::describe_overlaps(size_t mutated) {
  for (size_t other = 0; other < arguments_.size(); ++other) {
    if (other == mutated) continue;
    const int64_t span = arguments_[mutated].span_bytes, other_span = arguments_[other].span_bytes;
    const int64_t distance = span && other_span ? values_[other] - values_[mutated] : span;
    const bool spans_meet = -other_span < distance && distance < span;
    extend_form({spans_meet, spans_meet ? distance : 0});
  }
}

}  // namespace tc
