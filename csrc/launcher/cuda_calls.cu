#include <cuda_runtime.h>

#include <stdexcept>

#include "abi.h"
#include "launcher/cuda_calls.h"

namespace tc {
namespace {

int exchange_capture_mode(int wanted) {
  auto mode = static_cast<cudaStreamCaptureMode>(wanted);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

__global__ void occupancy_probe() {}

}  // namespace

void bind_context(int device) {
  thread_local int bound = -1;
  if (bound == device) return;
  if (const cudaError_t error = cudaSetDevice(device)) {
    throw std::runtime_error("torch_cutlass: cannot use cuda:" + std::to_string(device) + ": " +
                             describe_cuda_error(error));
  }
  bound = device;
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

// Makes `device` current, and finds an empty kernel on it for the driver's occupancy queries.
TC_EXPORT int tc_occupancy_probe(int device, cudaFunction_t* function) {
  if (const cudaError_t error = cudaSetDevice(device)) return error;
  return cudaGetFuncBySymbol(function, reinterpret_cast<const void*>(tc::occupancy_probe));
}
