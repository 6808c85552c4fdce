// Strips of eight neighbouring elements, held in registers from their load to their rounding.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "launcher/indexing.cuh"
#include "launcher/launch.cuh"

namespace tc {

constexpr int kStripLength = 8;

// The bits of a float's absolute value. As integers they sort like it, with NaN above infinity.
using Magnitude = uint32_t;

template <class To, class From>
__device__ __forceinline__ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

__device__ __forceinline__ Magnitude larger(Magnitude x, Magnitude y) { return x > y ? x : y; }

// A 32-bit word of elements.
template <class T>
struct Word {
  static constexpr int kLength = sizeof(uint32_t) / sizeof(T);
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

  uint32_t bits;

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, __half>) {
      return __half2float(i ? bit_cast<Pair>(bits).y : bit_cast<Pair>(bits).x);
    }
    return bit_cast<float>(kLength == 1 ? bits : i ? bits & 0xffff0000 : bits << 16);
  }

  // The larger magnitude of each element here and in `other`, or NaN. The signs mean nothing.
  __device__ __forceinline__ Word widest(Word other) const {
#if __CUDA_ARCH__ >= 860
    if constexpr (kLength == 1) {
      asm("max.NaN.xorsign.abs.f32 %0, %0, %1;" : "+r"(other.bits) : "r"(bits));
    } else if constexpr (std::is_same_v<T, __half>) {
      asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(other.bits) : "r"(bits));
    } else {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(other.bits) : "r"(bits));
    }
    return other;
#else
    if constexpr (kLength == 1) return {larger(magnitude(0), other.magnitude(0))};
    const Pair x = bit_cast<Pair>(bits), y = bit_cast<Pair>(other.bits);
    return {bit_cast<uint32_t>(__hmax2_nan(__habs2(x), __habs2(y)))};
#endif
  }

  __device__ __forceinline__ Magnitude magnitude(int i) const {
    return bit_cast<Magnitude>((*this)[i]) & INT32_MAX;
  }
};

template <class T>
struct Strip {
  static constexpr int kWords = kStripLength / Word<T>::kLength;

  Word<T> words[kWords];

  __device__ __forceinline__ float operator[](int i) const {
    return words[i / Word<T>::kLength][i % Word<T>::kLength];
  }

  __device__ __forceinline__ Strip widest(const Strip& other) const {
    Strip result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) result.words[i] = words[i].widest(other.words[i]);
    return result;
  }

  __device__ __forceinline__ Magnitude magnitude(int i) const {
    return words[i / Word<T>::kLength].magnitude(i % Word<T>::kLength);
  }

  __device__ __forceinline__ Magnitude maximum() const {
    Word<T> word = words[0];
#pragma unroll
    for (int i = 1; i < kWords; ++i) word = word.widest(words[i]);
    return larger(word.magnitude(0), word.magnitude(Word<T>::kLength - 1));
  }
};

template <class T, int kCount>
__device__ __forceinline__ Strip<T> widest_of(const Strip<T> (&strips)[kCount]) {
  Strip<T> widest = strips[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) widest = widest.widest(strips[i]);
  return widest;
}

// The rare paths are calls, which keeps the kernels small.
template <class T>
__device__ __noinline__ Strip<T> gather_strip(const T* first, int64_t stride, int length) {
  T elements[kStripLength];
#pragma unroll
  for (int i = 0; i < kStripLength; ++i) elements[i] = i < length ? first[i * stride] : T{};
  Strip<T> strip;
  memcpy(&strip, elements, sizeof strip);
  return strip;
}

template <class T>
__device__ __noinline__ void scatter_strip(T* first, Strip<T> strip, int length) {
  T elements[kStripLength];
  memcpy(elements, &strip, sizeof strip);
#pragma unroll
  for (int i = 0; i < kStripLength; ++i) {
    if (i < length) first[i] = elements[i];
  }
}

static __device__ __noinline__ void scatter_bytes(uint8_t* first, uint2 bytes, int length) {
#pragma unroll
  for (int i = 0; i < kStripLength; ++i) {
    if (i < length) first[i] = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
  }
}

// Calls `whole(i)` for each strip that one access can move, then `ragged(i)` for the others.
// Strip i has `length(i)` elements, if that is positive, and never more than the one before.
template <int kCount, class Length, class Whole, class Ragged>
__device__ __forceinline__ void for_strips(bool is_packed, Length length, Whole whole,
                                           Ragged ragged) {
  const int least = is_packed ? kStripLength : INT32_MAX;
  if (length(kCount - 1) >= least) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) whole(i);
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (length(i) >= least) whole(i);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (0 < length(i) && length(i) < least) ragged(i);
  }
}

// One that is packed and aligned.
template <bool kIsLastRead, class T>
__device__ __forceinline__ Strip<T> load_whole(const T* first) {
  constexpr int kVectors = sizeof(Strip<T>) / sizeof(uint4);
  uint4 vectors[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const uint4* vector = reinterpret_cast<const uint4*>(first) + v;
    vectors[v] = kIsLastRead ? load_last(vector) : *vector;
  }
  Strip<T> strip;
  memcpy(&strip, vectors, sizeof vectors);
  return strip;
}

// Strips that start `step` elements apart. What is missing reads as zero.
template <bool kIsLastRead, class T, int kCount, class Length>
__device__ __forceinline__ void load_strips(Strip<T> (&strips)[kCount], const T* first,
                                            int64_t step, int64_t stride, Length length) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) strips[i] = {};
  for_strips<kCount>(stride == 1 && !misalignment(first) && !misalignment(first + step), length,
                     [&](int i) { strips[i] = load_whole<kIsLastRead>(first + i * step); },
                     [&](int i) { strips[i] = gather_strip(first + i * step, stride, length(i)); });
}

template <int kCount, class Length>
__device__ __forceinline__ void store_strips(const uint2 (&strips)[kCount], uint8_t* first,
                                             int64_t step, Length length) {
  for_strips<kCount>((misalignment(first) | step) % sizeof(uint2) == 0, length,
                     [&](int i) { store_aligned(first + i * step, strips[i]); },
                     [&](int i) { scatter_bytes(first + i * step, strips[i], length(i)); });
}

template <class T, int kCount, class Length>
__device__ __forceinline__ void store_strips(const Strip<T> (&strips)[kCount], T* first,
                                             int64_t step, Length length) {
  constexpr int kVectors = sizeof(Strip<T>) / sizeof(uint4);
  const auto whole = [&](int i) {
    uint4 vectors[kVectors];
    memcpy(vectors, &strips[i], sizeof vectors);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      store_aligned(reinterpret_cast<uint4*>(first + i * step) + v, vectors[v]);
    }
  };
  for_strips<kCount>(!misalignment(first) && !misalignment(first + step), length, whole,
                     [&](int i) { scatter_strip(first + i * step, strips[i], length(i)); });
}

}  // namespace tc
