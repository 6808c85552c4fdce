// Runs the work of the support kernels on a GPU. The work itself is plain C++, which the tests
// also run on a CPU, through tests/host_cuda/launcher/launch.cuh.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "abi.h"

namespace tc {
namespace detail {

constexpr int kItemThreads = 256;

// Must precede any access to global memory. Does nothing in a launch that is not dependent.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class Work>
__global__ void __launch_bounds__(kItemThreads)
    items_kernel(const __grid_constant__ Work work, int64_t items) {
  wait_for_previous_kernel();
  const int64_t step = int64_t{gridDim.x} * kItemThreads;
  for (int64_t item = int64_t{blockIdx.x} * kItemThreads + threadIdx.x; item < items; item += step) {
    work(item);
  }
}

template <class Work>
__global__ void __launch_bounds__(Work::kThreads)
    tiles_kernel(const __grid_constant__ Work work, int64_t tiles) {
  __shared__ typename Work::Shared shared;
  wait_for_previous_kernel();
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    work.gather(tile, threadIdx.x, shared);
    __syncthreads();
    work.scatter(tile, threadIdx.x, shared);
    __syncthreads();
  }
}

template <class Work>
int launch(void (*kernel)(Work, int64_t), const TcHeader& header, int64_t blocks, int threads,
           const Work& work, int64_t count) {
  if (count == 0) return TC_SUCCESS;
  cudaLaunchAttribute dependent{};
  dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(std::min<int64_t>(blocks, INT32_MAX));
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(header.stream);
  config.attrs = &dependent;
  config.numAttrs = header.dependent_launch ? 1 : 0;
  return cudaLaunchKernelEx(&config, kernel, work, count);
}

}  // namespace detail

// Calls `work(item)` for each item, a thread to each.
template <class Work>
int launch_items(const TcHeader& header, const Work& work, int64_t items) {
  using namespace detail;
  const int64_t blocks = (items + kItemThreads - 1) / kItemThreads;
  return launch(items_kernel<Work>, header, blocks, kItemThreads, work, items);
}

// For each tile, a block's threads all `gather` into shared memory, then all `scatter` from it.
template <class Work>
int launch_tiles(const TcHeader& header, const Work& work, int64_t tiles) {
  return detail::launch(detail::tiles_kernel<Work>, header, tiles, Work::kThreads, work, tiles);
}

}  // namespace tc
