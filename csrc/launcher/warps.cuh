// Sums and scans across a warp or a block. Every thread must take part.
#pragma once

#include "launcher/launch.cuh"

namespace tc {

constexpr int kWarp = 32;

// Every lane gets the same bits.
__device__ __forceinline__ float warp_sum(float x) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    x += __shfl_xor_sync(~0u, x, distance);
  }
  return x;
}

// Joins a warp's values by shuffles, where no instruction does it.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define TC_JOIN_WARP(instruction, x)                            \
  for (int distance = kWarp / 2; distance > 0; distance /= 2) { \
    x = of(x, __shfl_xor_sync(~0u, x, distance));               \
  }                                                             \
  return x
#else
#define TC_JOIN_WARP(instruction, x) return instruction(~0u, x)
#endif

// Reductions of unsigned values, whose identity is 0.
struct Largest {
  static __device__ uint32_t of(uint32_t x, uint32_t y) { return x > y ? x : y; }
  static __device__ uint32_t of_warp(uint32_t x) { TC_JOIN_WARP(__reduce_max_sync, x); }
};

struct Sum {
  static __device__ uint32_t of(uint32_t x, uint32_t y) { return x + y; }
  static __device__ uint32_t of_warp(uint32_t x) { TC_JOIN_WARP(__reduce_add_sync, x); }
};

// Leaves in `running[t]` the values of threads 0 to t, joined, for the whole block to read.
template <class Join>
__device__ __forceinline__ void block_scan(uint32_t x, unsigned thread, uint32_t* running,
                                           uint32_t (&of_warps)[kWarp]) {
  const unsigned lane = thread % kWarp, warp = thread / kWarp;
#pragma unroll
  for (unsigned distance = 1; distance < kWarp; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(~0u, x, distance);
    if (lane >= distance) x = Join::of(x, earlier);
  }
  if (lane == kWarp - 1) of_warps[warp] = x;
  __syncthreads();
  running[thread] = Join::of(x, Join::of_warp(lane < warp ? of_warps[lane] : 0));
  __syncthreads();
}

// The shared memory of a block that needs only one scan at a time.
template <int kThreads>
struct Scan {
  uint32_t running[kThreads], of_warps[kWarp];
};

}  // namespace tc
