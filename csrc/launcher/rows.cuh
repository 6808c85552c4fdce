// What the kernels that move rows by index share.
#pragma once

#include "launcher/runs.cuh"
#include "launcher/strips.cuh"
#include "launcher/support_abi.h"

namespace tc {

static_assert(Run<float>::kLength == kStripLength);

// The strips that a thread loads before it uses the first: 16 registers.
template <class T>
constexpr int kStripsInFlight = 64 / sizeof(Strip<T>);

constexpr bool holds_indices(const TcMatrix& matrix) {
  return matrix.dtype == TC_S32 || matrix.dtype == TC_S64;
}

__device__ __forceinline__ int64_t index_at(const TcMatrix& indices, int64_t row, int64_t column) {
  const Place place{0, row, column};
  return indices.dtype == TC_S64 ? *place.in<int64_t>(indices) : *place.in<int32_t>(indices);
}

__device__ __forceinline__ bool is_row(int64_t index, int64_t rows) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(rows);
}

constexpr bool can_weigh(const TcMatrix& weights, const TcMatrix& rows) {
  return weights.data == nullptr || weights.dtype == TC_F32 || weights.dtype == rows.dtype;
}

template <class T>
__device__ __forceinline__ float weight_at(const TcMatrix& weights, int64_t row, int64_t column) {
  if (weights.data == nullptr) return 1;
  const Place place{0, row, column};
  if (weights.dtype == TC_F32) return *place.in<float>(weights);
  return static_cast<float>(*place.in<T>(weights));
}

// One thread's strips of a row of `n` elements: they start at `column`, `step` apart.
template <class T>
struct Comb {
  static constexpr int kStrips = kStripsInFlight<T>;

  int64_t column, step, n;

  template <bool kIsLastRead>
  __device__ __forceinline__ void load(Strip<T> (&strips)[kStrips], const TcMatrix& matrix,
                                       int64_t row) const {
    const int64_t stride = matrix.column_stride;
    load_strips<kIsLastRead>(strips, Place{0, row, column}.in<const T>(matrix), step * stride,
                             stride, [&](int i) { return length(i); });
  }

  __device__ __forceinline__ void store(const Run<float>& run, const TcMatrix& matrix, int64_t row,
                                        int i) const {
    if (length(i)) run.store_as<T>(matrix, {0, row, column + i * step, length(i)});
  }

  __device__ __forceinline__ int length(int i) const {
    const int64_t left = n - column - i * step;
    return left < 0 ? 0 : left < kStripLength ? left : kStripLength;
  }
};

}  // namespace tc
