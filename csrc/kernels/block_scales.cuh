// The layout of FP32 scales that change along K, as CUTLASS's blockwise main loops read it.
#pragma once

#include "kernels/tma_common.cuh"

namespace tc {

template <int Block>
using Blocks = cute::Shape<cute::Int<Block>, int32_t>;

template <int Block>
CUTLASS_HOST_DEVICE Blocks<Block> blocks_of(int64_t size) {
  return {{}, cute::ceil_div(int(size), Block)};
}

// With no unit stride in the type, CUTLASS loads each scale on its own and checks its bounds.
// Its wider loads would ask for a multiple of four rows.
template <int Block, int BlockK, class Index = int64_t, class Batch = int32_t,
          class BatchStride = int64_t>
using BlockScales = cute::Layout<
    cute::Shape<Blocks<Block>, Blocks<BlockK>, Batch>,
    cute::Stride<cute::Stride<cute::_0, Index>, cute::Stride<cute::_0, Index>, BatchStride>>;

template <int BlockN, int BlockK>
bool has_blocks(const TcScales& scales) {
  const auto& [a, b, zeros, k_shift, n_shift] = scales;
  return (1 << k_shift == BlockK || (a.column_stride == 0 && b.row_stride == 0)) &&
         (1 << n_shift == BlockN || b.column_stride == 0);
}

}  // namespace tc
