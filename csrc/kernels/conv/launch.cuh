// Launches a kernel that has dynamic shared memory.
#pragma once

#include <cuda_runtime.h>

#include "abi.h"

namespace tc::conv {

template <class Argument>
int launch_with_memory(void (*kernel)(Argument), const Argument& argument, const TcHeader& header,
                       int blocks, int threads, int shared_bytes, bool is_dependent) {
  if (const int error =
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes)) {
    return error;
  }
  cudaLaunchAttribute dependent{};
  dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(header.stream);
  config.attrs = &dependent;
  config.numAttrs = is_dependent ? 1 : 0;
  return cudaLaunchKernelEx(&config, kernel, argument);
}

}  // namespace tc::conv
