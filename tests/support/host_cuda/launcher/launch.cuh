// Stands in for csrc/launcher/launch.cuh, and runs a kernel's threads one by one on the CPU.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "abi.h"
#include "launcher/fibers.h"

#undef __noinline__
#define __noinline__

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    word |= ((uint64_t{high} << 32 | low) >> (selectors >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  }
  return word;
}

inline int __float2int_rn(float x) { return std::isnan(x) ? 0 : std::lrint(x); }

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

inline void atomicMax(uint32_t* word, uint32_t x) { *word = std::max(*word, x); }

inline void __syncthreads() { tc::Fibers::get().meet(0, tc::Fibers::kMostThreads); }

inline uint32_t __reduce_max_sync(uint32_t, uint32_t x) { return tc::Fibers::get().meet(x, 32); }

inline uint32_t __reduce_add_sync(uint32_t, uint32_t x) {
  tc::Fibers::get().meet(x, 32);
  uint32_t sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += tc::Fibers::get().brought(lane);
  return sum;
}

inline uint32_t __shfl_up_sync(uint32_t, uint32_t x, int distance) {
  tc::Fibers& fibers = tc::Fibers::get();
  fibers.meet(x, 32);
  return fibers.lane() < distance ? x : fibers.brought(fibers.lane() - distance);
}

inline float __shfl_xor_sync(uint32_t, float x, int distance) {
  tc::Fibers& fibers = tc::Fibers::get();
  fibers.meet(__builtin_bit_cast(uint32_t, x), 32);
  return __builtin_bit_cast(float, fibers.brought(fibers.lane() ^ distance));
}

namespace tc {

inline void store_aligned(void* address, uint4 vector) { *static_cast<uint4*>(address) = vector; }

inline void store_aligned(void* address, uint2 vector) { *static_cast<uint2*>(address) = vector; }

inline uint4 load_last(const void* address) { return *static_cast<const uint4*>(address); }

// It reads, so that a memory checker sees the address.
inline void prefetch_to_l2(const void* address) { *static_cast<const volatile char*>(address); }

template <class Work>
int launch_blocks(const TcHeader&, const Work& work, int64_t blocks,
                  int threads = Work::kMostThreads) {
  for (int64_t block = 0; block < blocks; ++block) {
    typename Work::Shared shared;
    std::memset(&shared, 0xff, sizeof shared);
    Fibers::get().run(threads, [&](int thread) { work(block, thread, shared); });
  }
  return TC_SUCCESS;
}

template <class Work>
int launch_items(const TcHeader&, const Work& work, int64_t items) {
  for (int64_t item = 0; item < items; ++item) work(item);
  return TC_SUCCESS;
}

template <class Work>
int launch_tiles(const TcHeader&, const Work& work, int64_t tiles) {
  for (int64_t index = 0; index < tiles; ++index) {
    typename Work::Shared shared;
    std::memset(&shared, 0xff, sizeof shared);
    for (int thread = 0; thread < Work::kThreads; ++thread) {
      work.gather(work.locate(index, thread), thread, shared);
    }
    for (int thread = 0; thread < Work::kThreads; ++thread) {
      work.scatter(work.locate(index, thread), thread, shared);
    }
  }
  return TC_SUCCESS;
}

}  // namespace tc
