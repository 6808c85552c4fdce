// The workspace of CUTLASS's stream-K kernels.
#pragma once

#include <cstddef>

#include "abi.h"

namespace tc {

// The size of `schedule.partials`. Stream-K splits less than two waves of tiles, and each block's
// has 32-bit sums and locks, which the launch zeroes. Both arrays are rounded up to 128 bytes.
inline size_t stream_k_bytes(const TcGemmArgs& args, int cluster_blocks, int block_elements) {
  constexpr int kLocks = 2;
  const size_t tiles = size_t{2} * args.schedule.workers * cluster_blocks;
  return tiles * (block_elements + kLocks) * sizeof(int32_t) + 256;
}

}  // namespace tc
