// How a generated epilogue reads and writes its ports, beyond whole runs of floats.
#pragma once

#include "launcher/rounding.cuh"
#include "launcher/runs.cuh"

namespace tc {

// To the nearest finite value of an 8-bit type. NaN stays NaN, or gives 0 in int8.
__device__ __forceinline__ void store_saturated(const Run<float>& run, const TcMatrix& matrix,
                                                const Place& place) {
  static_assert(Run<float>::kLength == kStripLength);
  uint2 bytes[1];
  round_strips(bytes, matrix.dtype, [&](int, int i) {
    const float x = run.values[i];
    return matrix.dtype != TC_S8 ? x : x < INT8_MIN ? INT8_MIN : x > INT8_MAX ? INT8_MAX : x;
  });
  uint8_t* first = place.in<uint8_t>(matrix);
  if (matrix.column_stride == 1 && place.columns_left >= kStripLength &&
      misalignment(first) % sizeof(uint2) == 0) {
    return store_aligned(first, bytes[0]);
  }
#pragma unroll
  for (int i = 0; i < kStripLength; ++i) {
    const uint32_t word = i < 4 ? bytes[0].x : bytes[0].y;
    if (i < place.columns_left) first[i * matrix.column_stride] = word >> i % 4 * 8;
  }
}

// For a port that may have 8 bits.
template <class Value>
__device__ __forceinline__ void store_any(const Run<Value>& run, const TcMatrix& matrix,
                                          const Place& place) {
  if constexpr (std::is_same_v<Value, float>) {
    if (is_rounded_type(matrix.dtype)) return store_saturated(run, matrix, place);
  }
  run.store(matrix, place);
}

// The i-th integer of a run.
template <class T>
__device__ __forceinline__ int64_t load_index(const TcMatrix& matrix, const Place& place, int i) {
  return i < place.columns_left ? place.in<const T>(matrix)[i * matrix.column_stride] : 0;
}

// A port of pairs has one column for every two.
__device__ __forceinline__ Place halved(const Place& place, int length) {
  const int64_t left = place.columns_left < length ? place.columns_left : length;
  return {place.batch, place.row, place.column / 2, left / 2};
}

template <class Value>
__device__ __forceinline__ Run<Value> load_pairs(const TcMatrix& matrix, const Place& place) {
  const auto half = Run<Value>::load(matrix, halved(place, Run<Value>::kLength));
  Run<Value> run;
#pragma unroll
  for (int i = 0; i < run.kLength; ++i) run.values[i] = half.values[i / 2];
  return run;
}

template <class Value>
__device__ __forceinline__ void store_pairs(const Run<Value>& run, const TcMatrix& matrix,
                                            const Place& place) {
  Run<Value> half{};
#pragma unroll
  for (int i = 0; i < run.kLength; i += 2) half.values[i / 2] = run.values[i];
  half.store(matrix, halved(place, run.kLength));
}

// Reduces the run to one partial of a column vector.
template <class Value>
__device__ __forceinline__ void store_partial(const Run<Value>& run, const TcMatrix& matrix,
                                              const Place& place, bool is_maximum) {
  if (matrix.data == nullptr) return;
  Value total = run.values[0];
#pragma unroll
  for (int i = 1; i < run.kLength; ++i) {
    const Value merged = is_maximum ? maximum(total, run.values[i]) : total + run.values[i];
    if (i < place.columns_left) total = merged;
  }
  *Place{place.batch, place.row, place.column / run.kLength}.in<Value>(matrix) = total;
}

}  // namespace tc
