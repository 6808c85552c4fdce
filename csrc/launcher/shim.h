// PyTorch's stable C interface, and owners for its handles.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace tc {

template <auto kDelete>
struct Deleter {
  template <class Handle>
  void operator()(Handle handle) const {
    kDelete(handle);
  }
};

template <class Handle, auto kDelete>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Deleter<kDelete>>;

using Tensor = Owned<AtenTensorHandle, aoti_torch_delete_tensor_object>;
using String = Owned<StringHandle, torch_delete_string>;

// Calls a function that answers through its last parameter.
template <class Answer, class Function, class... Arguments>
Answer ask(Function function, Arguments... arguments) {
  Answer answer{};
  if (function(arguments..., &answer) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("torch_cutlass: PyTorch could not describe an argument or its device");
  }
  return answer;
}

}  // namespace tc
