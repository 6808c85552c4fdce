#include <cuda.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "abi.h"
#include "launcher/cuda_calls.h"
#include "launcher/symbols.h"

namespace tc {
namespace {

int exchange_capture_mode(int wanted) {
  auto mode = static_cast<cudaStreamCaptureMode>(wanted);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

__global__ void occupancy_probe() {}

// Only a CUDA tensor leads here, so the driver is installed, and Python has checked its version.
template <class... Parameters>
auto driver_function(const char* name) {
  return find_symbol<CUresult(Parameters...)>(name, dlopen("libcuda.so.1", RTLD_LAZY));
}

// The runtime and the driver give an error the same number.
void check(int status, int device) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error("torch_cutlass: cannot use cuda:" + std::to_string(device) + ": " +
                           describe_cuda_error(status));
}

// The primary context is never released, since the CUDA runtime keeps it too.
CUcontext primary_context(int device) {
  static const auto get_device = driver_function<CUdevice*, int>("cuDeviceGet");
  static const auto retain = driver_function<CUcontext*, CUdevice>("cuDevicePrimaryCtxRetain");
  thread_local struct {
    int device = -1;
    CUcontext context = nullptr;
  } last;
  if (last.device != device) {
    CUdevice handle;
    check(get_device(&handle, device), device);
    check(retain(&last.context, handle), device);
    last.device = device;
  }
  return last.context;
}

}  // namespace

int64_t partition_of(int device, void* stream) {
  static const auto get_current = driver_function<CUcontext*>("cuCtxGetCurrent");
  // Unlike most queries of a stream, this one is allowed during a capture.
  static const auto context_of = driver_function<void*, CUcontext*>("cuStreamGetCtx");
  static const auto get_id = driver_function<CUcontext, unsigned long long*>("cuCtxGetId");

  CUcontext context = nullptr;
  check(get_current(&context), device);
  // A new thread has no context, and the runtime inside each pack would then pick device 0. On any
  // other
  // thread this call would replace a green context with the primary one.
  if (!context) check(cudaSetDevice(device), device);
  // A stream belongs to the context that made it, and the null stream to the current one.
  if (stream) check(context_of(stream, &context), device);
  if (!context || context == primary_context(device)) return 0;
  // The handle of a destroyed context may come back. An ID never does.
  unsigned long long id;
  check(get_id(context, &id), device);
  return id + 1;
}

std::string describe_cuda_error(int code) {
  const auto error = static_cast<cudaError_t>(code);
  const std::string text = std::string(cudaGetErrorName(error)) + ", " + cudaGetErrorString(error);
  if (error == cudaErrorInsufficientDriver) return text + "; the kernels need a CUDA 13 driver";
  if (error != cudaErrorNoKernelImageForDevice) return text;
  return text + "; run `torch-cutlass build` on this machine";
}

RelaxedCapture::RelaxedCapture()
    : previous_mode_(exchange_capture_mode(cudaStreamCaptureModeRelaxed)) {}

RelaxedCapture::~RelaxedCapture() { exchange_capture_mode(previous_mode_); }

}  // namespace tc

// Finds an empty kernel in the current context, for the driver's occupancy queries.
TC_EXPORT int tc_occupancy_probe(cudaFunction_t* function) {
  return cudaGetFuncBySymbol(function, reinterpret_cast<const void*>(tc::occupancy_probe));
}
