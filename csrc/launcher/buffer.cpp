#include "launcher/buffer.h"

#include <dlfcn.h>

#include <algorithm>
#include <optional>

namespace tc {
namespace {

// at::_ops::resize_::call(const Tensor&, SymIntArrayRef, std::optional<MemoryFormat>), which is no
// part of the stable ABI. Its name spells its parameters, so a release that changes them lacks it.
constexpr char kResizeSymbol[] =
    "_ZN2at4_ops7resize_4callERKNS_6TensorEN3c108ArrayRefINS5_6SymIntEEE"
    "St8optionalINS5_12MemoryFormatEE";
struct Sizes {
  const int64_t* data;
  size_t count;
};
using Resize = const void* (*)(AtenTensorHandle, Sizes, std::optional<int8_t>);

// Null if it fails.
Tensor try_to_allocate(const Buffer& buffer, Device device) {
  AtenTensorHandle tensor = nullptr;
  const auto status =
      aoti_torch_empty_strided(buffer.sizes.size(), buffer.sizes.data(), buffer.strides.data(),
                               buffer.dtype, device.type, device.index, &tensor);
  return Tensor(status == AOTI_TORCH_SUCCESS ? tensor : nullptr);
}

// The elements from the first to the last, as far as 64 bits count.
int64_t span_of(const Buffer& buffer) {
  __int128 span = 1;
  for (size_t axis = 0; axis < buffer.sizes.size(); ++axis) {
    span += __int128{buffer.sizes[axis] - 1} * buffer.strides[axis];
  }
  return std::clamp<__int128>(span, 0, INT64_MAX);
}

// Every function of the stable ABI turns exceptions into one error code. This asks for the same
// bytes through one that does not, and so the allocator's exception passes up the dispatcher.
void throw_allocators_error(const Buffer& buffer, Device device) {
  const auto resize = reinterpret_cast<Resize>(dlsym(RTLD_DEFAULT, kResizeSymbol));
  const Tensor empty = try_to_allocate({buffer.dtype, {0}, {1}}, device);
  const int64_t span = span_of(buffer);
  if (resize && empty) resize(empty.get(), {&span, 1}, std::nullopt);
}

}  // namespace

Tensor Buffer::allocate(const std::string& op, Device device) const {
  if (Tensor tensor = try_to_allocate(*this, device)) return tensor;
  throw_allocators_error(*this, device);
  // Another thread may have freed memory meanwhile.
  if (Tensor tensor = try_to_allocate(*this, device)) return tensor;

  // Batch-size searches look for the first words.
  std::string shape;
  for (const int64_t size : sizes) shape += (shape.empty() ? "" : ", ") + std::to_string(size);
  throw std::runtime_error("CUDA out of memory. " + op + " could not allocate a tensor of shape (" +
                           shape + ")");
}

}  // namespace tc
