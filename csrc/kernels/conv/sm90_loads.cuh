// Hopper's operands, which TMA loads in boxes of 64 channels: 128 bytes to a row, swizzled.
#pragma once

#include <cuda.h>

#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/cuda_host_adapter.hpp"
#include "kernels/conv/geometry.cuh"

namespace tc::conv {

constexpr int kBox = 64, kElementBytes = 2, kBoxBytes = kBox * kBox * kElementBytes;

// Loads one tap of `pixels` consecutive windows. Those of `y` are single pixels.
inline bool map_windows(CUtensorMap& map, const TcConvArgs& args, int rank, bool of_y, int pixels) {
  const TcConvTensor& tensor = of_y ? args.y : args.x;
  cuuint64_t sizes[5] = {cuuint64_t(of_y ? args.filters : args.channels)}, strides[4] = {};
  cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  int lower[3] = {}, upper[3] = {};
  for (int i = 0; i < rank; ++i) {
    const TcConvAxis& axis = args.axes[2 - i];
    sizes[i + 1] = of_y ? axis.y_size : axis.x_size;
    strides[i] = tensor.spatial[2 - i] * kElementBytes;
    if (of_y) continue;
    steps[i + 1] = axis.stride;
    lower[i] = axis.start;
    upper[i] = axis.start + (axis.y_size - 1) * axis.stride - (axis.x_size - 1);
  }
  sizes[rank + 1] = args.batch;
  strides[rank] = tensor.outer * kElementBytes;
  return CUDA_SUCCESS == CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeIm2col)(
                             &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank + 2, tensor.data, sizes,
                             strides, lower, upper, kBox, pixels, steps,
                             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// Loads `rows` filters of one tap, or for dgrad so many channels.
inline bool map_weight(CUtensorMap& map, const TcConvArgs& args, Pass pass, cuuint32_t rows) {
  const TcConvTensor& weight = args.weight;
  cuuint64_t sizes[5], strides[4];
  for (int i = 0; i < 3; ++i) {
    sizes[i + 1] = args.axes[2 - i].weight_size;
    strides[i] = weight.spatial[2 - i] * kElementBytes;
  }
  sizes[0] = pass == kFprop ? args.channels : args.filters;
  sizes[4] = pass == kFprop ? args.filters : args.channels;
  strides[3] = (pass == kFprop ? weight.outer : weight.channel) * kElementBytes;
  const cuuint32_t box[5] = {kBox, 1, 1, 1, rows}, steps[5] = {1, 1, 1, 1, 1};
  return CUDA_SUCCESS == CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
                             &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, weight.data, sizes, strides,
                             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// `corner` holds the first window's sample, and `tap` the first channel.
template <int kRank>
__device__ __forceinline__ void load_windows(const CUtensorMap& map, uint64_t* barrier, void* box,
                                             const Point& corner, const Point& tap) {
  const uint16_t d = tap.at[0], h = tap.at[1], w = tap.at[2];
  if constexpr (kRank == 2) {
    cute::SM90_TMA_LOAD_IM2COL_4D::copy(&map, barrier, box, tap.other, corner.at[2], corner.at[1],
                                        corner.other, w, h);
  } else {
    cute::SM90_TMA_LOAD_IM2COL_5D::copy(&map, barrier, box, tap.other, corner.at[2], corner.at[1],
                                        corner.at[0], corner.other, w, h, d);
  }
}

__device__ __forceinline__ void load_weight(const CUtensorMap& map, uint64_t* barrier, void* box,
                                            const Point& tap, int inner, int outer) {
  constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  cute::SM90_TMA_LOAD_5D::copy(&map, barrier, kHint, box, inner, tap.at[2], tap.at[1], tap.at[0],
                               outer);
}

}  // namespace tc::conv
