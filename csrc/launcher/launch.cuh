// Runs the work of the support kernels on a GPU. The work itself is plain C++, which the tests
// also run on a CPU, through tests/support/host_cuda/launcher/launch.cuh.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "abi.h"

namespace tc {
namespace detail {

constexpr int kItemThreads = 256;
// Leaves each thread 64 registers, so that the compiler keeps several loads in flight.
constexpr int kThreadsPerSm = 1024;

// Must precede any access to global memory. Does nothing in a launch that is not dependent.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  // The next kernel may launch at once: it waits for this one to end, as this waits for the last.
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class Work>
__global__ void __launch_bounds__(kItemThreads)
    items_kernel(const __grid_constant__ Work work, int64_t items) {
  wait_for_previous_kernel();
  const int64_t step = int64_t{gridDim.x} * kItemThreads;
  const int64_t first = int64_t{blockIdx.x} * kItemThreads + threadIdx.x;
  for (int64_t item = first; item < items; item += step) work(item);
}

template <class Work>
__global__ void __launch_bounds__(Work::kThreads, kThreadsPerSm / Work::kThreads)
    tiles_kernel(const __grid_constant__ Work work, int64_t tiles) {
  __shared__ typename Work::Shared shared;
  wait_for_previous_kernel();
  for (int64_t index = blockIdx.x; index < tiles; index += gridDim.x) {
    const auto tile = work.locate(index, threadIdx.x);
    work.gather(tile, threadIdx.x, shared);
    __syncthreads();
    work.scatter(tile, threadIdx.x, shared);
    __syncthreads();
  }
}

template <class Work>
__global__ void __launch_bounds__(Work::kMostThreads, Work::kBlocksPerSm)
    blocks_kernel(const __grid_constant__ Work work, int64_t) {
  __shared__ typename Work::Shared shared;
  wait_for_previous_kernel();
  work(blockIdx.x, threadIdx.x, shared);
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

// Given a plain assignment, the compiler splits the store into four.
__device__ __forceinline__ void store_aligned(void* address, uint4 vector) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)),
               "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w)
               : "memory");
}

__device__ __forceinline__ void store_aligned(void* address, uint2 vector) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(address)),
               "r"(vector.x), "r"(vector.y)
               : "memory");
}

// For what is read for the last time: the caches give it up first.
__device__ __forceinline__ uint4 load_last(const void* address) {
  uint4 vector;
  asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "l"(__cvta_generic_to_global(address))
               : "memory");
  return vector;
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Calls `work(item)` for each item, a thread to each.
template <class Work>
int launch_items(const TcHeader& header, const Work& work, int64_t items) {
  using namespace detail;
  const int64_t blocks = (items + kItemThreads - 1) / kItemThreads;
  return launch(items_kernel<Work>, header, blocks, kItemThreads, work, items);
}

// A block's threads `locate` their tile, all `gather` into shared memory, then `scatter` from it.
template <class Work>
int launch_tiles(const TcHeader& header, const Work& work, int64_t tiles) {
  return detail::launch(detail::tiles_kernel<Work>, header, tiles, Work::kThreads, work, tiles);
}

// Calls `work(block, thread, shared)`, which may wait at barriers and reduce across its warp.
template <class Work>
int launch_blocks(const TcHeader& header, const Work& work, int64_t blocks,
                  int threads = Work::kMostThreads) {
  if (blocks > INT32_MAX) return TC_REFUSED;
  return detail::launch(detail::blocks_kernel<Work>, header, blocks, threads, work, blocks);
}

}  // namespace tc
