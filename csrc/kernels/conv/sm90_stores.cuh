// A warp stores its 16 rows of a WGMMA's sums. Sum 4 j + 2 h + c of a lane belongs to
// row lane / 4 + 8 h and column 8 j + 2 (lane % 4) + c.
#pragma once

#include "cutlass/numeric_conversion.h"
#include "kernels/conv/results.cuh"
#include "launcher/launch.cuh"

namespace tc::conv {

// 16 rows of 64 results, padded so that neither writing nor reading has bank conflicts.
struct alignas(16) Staging {
  uint32_t words[16][36];
};

// Smooth activations are long, so they loop over shared memory and are not unrolled.
__device__ __forceinline__ void activate_all(int activation, float (&values)[32],
                                             Staging& staging) {
  if (activation == TC_RELU) {
#pragma unroll
    for (float& value : values) value = activate(TC_RELU, value);
  } else if (activation != TC_IDENTITY) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < 32; first += 16) {
#pragma unroll
      for (int i = 0; i < 16; ++i) staging.words[i][lane] = __float_as_uint(values[first + i]);
#pragma unroll 1
      for (auto& row : staging.words) {
        row[lane] = __float_as_uint(activate(activation, __uint_as_float(row[lane])));
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) values[first + i] = __uint_as_float(staging.words[i][lane]);
    }
    __syncwarp();
  }
}

// Writes whole runs of 16 bytes, so `y` has room for its filters rounded up to 8.
template <class Element, int kColumns, class Geometry, class Sums>
__device__ __forceinline__ void store_rows(const Geometry& problem, const Sums& sums, int row,
                                           int first_column, Staging& staging) {
  const int lane = threadIdx.x % 32;
  const int64_t own_offset = problem.y_offset(row + lane % 16);
#pragma unroll
  for (int box = 0; box < kColumns / 64; ++box) {
    const int column = first_column + 64 * box;
    float values[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) values[i] = sums(32 * box + i);
    if (problem.bias.data) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int filter = min(column + i / 2 * 8 + lane % 4 * 2 + i % 2, problem.filters - 1);
        const float bias = column_of<Element, float>(problem.bias, filter);
        values[i / 2 * 4 + i % 2] += bias;
        values[i / 2 * 4 + i % 2 + 2] += bias;
      }
    }
    activate_all(problem.activation, values, staging);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      cutlass::Array<float, 2> pair;
      pair[0] = values[2 * i], pair[1] = values[2 * i + 1];
      const auto rounded = cutlass::NumericArrayConverter<Element, float, 2>::convert(pair);
      uint32_t word;
      memcpy(&word, &rounded, sizeof word);
      staging.words[lane / 4 + i % 2 * 8][i / 2 * 4 + lane % 4] = word;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own_row = 4 * i + lane / 8, filter = column + lane % 8 * 8;
      const int64_t offset = __shfl_sync(~0u, own_offset, own_row) + filter;
      const uint4 run = *reinterpret_cast<const uint4*>(&staging.words[own_row][lane % 8 * 4]);
      if (row + own_row < problem.pixels && filter < problem.filters) {
        store_aligned(static_cast<Element*>(problem.y.data) + offset, run);
      }
    }
    __syncwarp();
  }
}

template <int kColumns, class Geometry, class Sums>
__device__ __forceinline__ void store_part(const Geometry& problem, const Sums& sums, int split,
                                           int row, int column) {
  const int lane = threadIdx.x % 32;
  float* part =
      static_cast<float*>(problem.parts) + (problem.first_part + split) * problem.part_size();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int filter = row + lane / 4 + 8 * half;
    float* first = part + int64_t{filter} * problem.depth + column + lane % 4 * 2;
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      if (filter < problem.filters && column + j / 8 * 64 < problem.depth) {
        const float2 pair{sums(4 * j + 2 * half), sums(4 * j + 2 * half + 1)};
        *reinterpret_cast<float2*>(first + 8 * j) = pair;
      }
    }
  }
}

}  // namespace tc::conv
