// Stands in for csrc/launcher/launch.cuh, and runs a kernel's threads one by one on the CPU.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "abi.h"

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}

namespace tc {

inline void store_aligned(void* address, uint4 vector) { *static_cast<uint4*>(address) = vector; }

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
