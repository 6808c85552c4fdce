#include "launcher/buffer.h"

#include <atomic>
#include <optional>

#include "abi.h"
#include "launcher/symbols.h"

namespace tc {
namespace {

// The stable ABI turns every exception into one error code, and torch 2.11 also logs it with a C++
// trace. So buffers come from at::detail::empty_strided_cuda, as those of Inductor's code do.
// These mirror its types: c10::IntArrayRef, c10::Device and at::TensorBase.
struct IntArray {
  const int64_t* data;
  size_t count;
};
struct TorchDevice {
  int8_t type, index;
};
// An AtenTensorHandle points to one. The destructor has it returned in memory, as PyTorch's is.
struct TorchTensor {
  void* impl;
  ~TorchTensor() {}
};

// Whether TorchDevice has the layout of c10::Device, which a mangled name does not tell.
bool mirrors_device() {
  const auto name_of = find_symbol<std::string(const void*)>("_ZNK3c106Device3strB5cxx11Ev");
  const TorchDevice devices[2] = {{static_cast<int8_t>(kCuda), 3}};
  return name_of && name_of(devices) == "cuda:3";
}

template <class Last>
using EmptyStrided = TorchTensor(IntArray sizes, IntArray strides, int8_t dtype, Last);

const auto kEmptyOnGpu = find_symbol<EmptyStrided<std::optional<TorchDevice>>>(
    "_ZN2at6detail18empty_strided_cudaEN3c108ArrayRefIlEES3_NS1_10ScalarTypeE"
    "St8optionalINS1_6DeviceEE");
// Tests run CPU tensors. The last parameter asks for pinned memory.
const auto kEmptyOnCpu = find_symbol<EmptyStrided<bool>>(
    "_ZN2at6detail17empty_strided_cpuEN3c108ArrayRefIlEES3_NS1_10ScalarTypeEb");
const bool kMirrorsDevice = mirrors_device();
std::atomic<bool> is_direct = kMirrorsDevice;

template <class Last>
Tensor allocate_with(EmptyStrided<Last>* empty, const Buffer& buffer, Last last) {
  const size_t rank = buffer.sizes.size();
  auto* tensor = new TorchTensor(empty({buffer.sizes.data(), rank}, {buffer.strides.data(), rank},
                                       static_cast<int8_t>(buffer.dtype), last));
  return Tensor(reinterpret_cast<AtenTensorHandle>(tensor));
}

}  // namespace

Tensor Buffer::allocate(const std::string& op, Device device) const {
  if (device.type == kCuda && kEmptyOnGpu && is_direct) {
    const TorchDevice gpu{static_cast<int8_t>(device.type), static_cast<int8_t>(device.index)};
    return allocate_with(kEmptyOnGpu, *this, std::optional(gpu));
  }
  if (device.type != kCuda && kEmptyOnCpu && is_direct) {
    return allocate_with(kEmptyOnCpu, *this, false);
  }

  // Through the stable ABI, for a PyTorch that has changed those types or symbols.
  AtenTensorHandle tensor = nullptr;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, device.type,
                               device.index, &tensor) == AOTI_TORCH_SUCCESS) {
    return Tensor(tensor);
  }
  // Tools that search for a batch size know this error by its first words.
  std::string shape;
  for (const int64_t size : sizes) shape += (shape.empty() ? "" : ", ") + std::to_string(size);
  throw std::runtime_error("CUDA out of memory. " + op + " could not allocate a tensor of shape (" +
                           shape + ")");
}

}  // namespace tc

// The fuzzer puts guard bands round each buffer by replacing aten::empty_strided.
TC_EXPORT void tc_allocate_through_dispatcher(bool wanted) {
  tc::is_direct = !wanted && tc::kMirrorsDevice;
}
