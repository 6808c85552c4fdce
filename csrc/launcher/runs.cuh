// Runs of neighbouring columns, read from and written to matrices of any strides and dtype.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "abi.h"
#include "launcher/indexing.cuh"
#include "launcher/launch.cuh"
#include "launcher/math.cuh"

namespace tc {

// Calls `visit` with a value of the type that `dtype` names, if Value computes with that type.
template <class Value, class Visitor>
__host__ __device__ __forceinline__ void with_type(int dtype, Visitor visit) {
  if constexpr (std::is_same_v<Value, float>) {
    if (dtype == TC_BF16) return visit(__nv_bfloat16{});
    if (dtype == TC_F16) return visit(__half{});
    if (dtype == TC_F32) return visit(float{});
  } else if constexpr (std::is_same_v<Value, double>) {
    if (dtype == TC_F64) return visit(double{});
  } else {
    if (dtype == TC_S8) return visit(int8_t{});
    if (dtype == TC_U8) return visit(uint8_t{});
    if (dtype == TC_S32) return visit(int32_t{});
  }
}

// Where a run starts, and how many columns are left in its row.
struct Place {
  int64_t batch, row, column, columns_left;

  template <class T>
  __device__ __forceinline__ T* in(const TcMatrix& matrix) const {
    return static_cast<T*>(matrix.data) + batch * matrix.batch_stride + row * matrix.row_stride +
           column * matrix.column_stride;
  }
};

// Of a vector, which is a matrix's only row.
template <class T>
__device__ __forceinline__ T& element(const TcMatrix& vector, int64_t index) {
  return *Place{0, 0, index}.in<T>(vector);
}

template <class Value>
struct Run {
  static constexpr int kLength = 32 / sizeof(Value);

  Value values[kLength];

  // What a sum, or a maximum, starts from.
  static __device__ __forceinline__ Run empty(bool is_maximum) {
    Run run{};
    if constexpr (!std::is_integral_v<Value>) {
#pragma unroll
      for (Value& value : run.values) value = is_maximum ? -INFINITY : 0;
    }
    return run;
  }

  // The sum, in order, of `terms` matrices that are `term_stride` apart, or their maximum.
  // kInFlight terms are loaded before the first of them is added.
  template <int kInFlight = 1>
  static __device__ __forceinline__ Run load(const TcMatrix& matrix, const Place& place,
                                             int64_t terms = 1, int64_t term_stride = 0,
                                             bool is_maximum = false) {
    Run sum = empty(is_maximum);
    if (matrix.data == nullptr) return sum;
    with_type<Value>(matrix.dtype, [&](auto type) {
      using T = decltype(type);
      const T* term = place.in<const T>(matrix);
      if (is_packed(matrix, place, term) && term_stride * sizeof(T) % sizeof(uint4) == 0) {
#pragma unroll 1
        for (; terms >= kInFlight; terms -= kInFlight, term += kInFlight * term_stride) {
          sum.template add_packed<kInFlight>(term, term_stride, is_maximum);
        }
#pragma unroll 1
        for (; terms > 0; --terms, term += term_stride) {
          sum.template add_packed<1>(term, 0, is_maximum);
        }
        return;
      }
#pragma unroll 1
      for (int64_t t = 0; t < terms; ++t, term += term_stride) {
        T elements[kLength];
#pragma unroll
        for (int i = 0; i < kLength; ++i) {
          elements[i] = i < place.columns_left ? term[i * matrix.column_stride] : type;
        }
        sum.merge(elements, is_maximum);
      }
    });
    return sum;
  }

  __device__ __forceinline__ void store(const TcMatrix& matrix, const Place& place) const {
    if (matrix.data == nullptr) return;
    with_type<Value>(matrix.dtype, [&](auto type) { store_as<decltype(type)>(matrix, place); });
  }

  template <class T>
  __device__ __forceinline__ void store_as(const TcMatrix& matrix, const Place& place) const {
    T elements[kLength];
#pragma unroll
    for (int i = 0; i < kLength; ++i) elements[i] = static_cast<T>(values[i]);
    T* first = place.in<T>(matrix);
    if (is_packed(matrix, place, first)) {
      uint4 vectors[kVectors<T>];
      memcpy(vectors, elements, sizeof elements);
#pragma unroll
      for (int v = 0; v < kVectors<T>; ++v) {
        store_aligned(reinterpret_cast<uint4*>(first) + v, vectors[v]);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      if (i < place.columns_left) first[i * matrix.column_stride] = elements[i];
    }
  }

  template <class T>
  __device__ __forceinline__ void add(const T (&elements)[kLength], Value scale = 1) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] += scale * static_cast<Value>(elements[i]);
  }

  template <class T>
  __device__ __forceinline__ void merge(const T (&elements)[kLength], bool is_maximum) {
    if (!is_maximum) return add(elements);
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      values[i] = maximum(values[i], static_cast<Value>(elements[i]));
    }
  }

 private:
  template <class T>
  static constexpr int kVectors = ceil_div(kLength * sizeof(T), sizeof(uint4));

  // Whether the run is made of whole, aligned vectors.
  template <class T>
  static __device__ __forceinline__ bool is_packed(const TcMatrix& matrix, const Place& place,
                                                   const T* first) {
    return kLength * sizeof(T) % sizeof(uint4) == 0 && matrix.column_stride == 1 &&
           place.columns_left >= kLength && misalignment(first) == 0;
  }

  template <int kTerms, class T>
  __device__ __forceinline__ void add_packed(const T* first, int64_t term_stride, bool is_maximum) {
    uint4 vectors[kTerms][kVectors<T>];
#pragma unroll
    for (int t = 0; t < kTerms; ++t) {
      const auto* term = reinterpret_cast<const uint4*>(first + t * term_stride);
#pragma unroll
      for (int v = 0; v < kVectors<T>; ++v) vectors[t][v] = term[v];
    }
#pragma unroll
    for (int t = 0; t < kTerms; ++t) {
      T elements[kLength];
      memcpy(elements, vectors[t], sizeof elements);
      merge(elements, is_maximum);
    }
  }
};

// What rounding to bf16 loses.
template <class Value>
__device__ __forceinline__ void keep_remainder(Run<Value>& run) {
#pragma unroll
  for (Value& value : run.values) value -= rounded<__nv_bfloat16>(value);
}

// Scales a row of `n` in place, as one of `threads`. A factor of 0 leaves it unread.
template <class Value>
__device__ __forceinline__ void scale_row(const TcMatrix& matrix, int64_t row, int64_t n,
                                          Value factor, int64_t thread, int threads) {
  constexpr int kLength = Run<Value>::kLength;
  for (int64_t column = thread * kLength; column < n; column += threads * kLength) {
    const Place place{0, row, column, n - column};
    auto run = Run<Value>::load(matrix, place, factor != 0);
#pragma unroll
    for (Value& value : run.values) value *= factor;
    run.store(matrix, place);
  }
}

}  // namespace tc
