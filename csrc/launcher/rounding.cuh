// Scales, and the rounding to 8 bits. torch_cutlass/ops gives the same bits.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>

#include "abi.h"
#include "launcher/strips.cuh"

namespace tc {

// Only GPUs that multiply FP8 get code for training in it, which keeps the launcher small.
#if !defined(__CUDA_ARCH__) || (900 <= __CUDA_ARCH__ && __CUDA_ARCH__ < 1200)
constexpr bool kTrainsInFp8 = true;
#else
constexpr bool kTrainsInFp8 = false;
#endif

constexpr Magnitude kInfinity = 0x7f800000, kNan = 0x7fc00000;

__host__ __device__ constexpr bool is_rounded_type(int dtype) {
  return dtype == TC_E4M3 || dtype == TC_E5M2 || dtype == TC_S8;
}

// NaN if a block holds an infinity or a NaN. Otherwise its reciprocal is finite.
__device__ __forceinline__ float scale_for(int dtype, Magnitude maximum) {
  const float largest = dtype == TC_E4M3 ? 448 : dtype == TC_E5M2 ? 57344 : 127;
  if (maximum >= kInfinity) return bit_cast<float>(kNan);
  const float scale = bit_cast<float>(maximum) / largest;
  return scale > FLT_MIN ? scale : FLT_MIN;
}

#if __CUDA_ARCH__ >= 890
// Written as one statement, the second conversion also joins the halves.
#define TC_ROUND_FOUR(type, word, x)                  \
  asm("{ .reg .b16 low, high;"                        \
      "cvt.rn.satfinite." type "x2.f32 low, %2, %1;"  \
      "cvt.rn.satfinite." type "x2.f32 high, %4, %3;" \
      "mov.b32 %0, {low, high}; }"                    \
      : "=r"(word)                                    \
      : "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w))

__device__ __forceinline__ uint32_t fp8_word(int dtype, float4 x) {
  uint32_t word;
  if (dtype == TC_E4M3) {
    TC_ROUND_FOUR("e4m3", word, x);
  } else {
    TC_ROUND_FOUR("e5m2", word, x);
  }
  return word;
}
#else
// With no instruction for it, this is a long routine.
static __device__ __noinline__ uint32_t fp8_word(int dtype, float4 x) {
  return dtype == TC_E4M3 ? __nv_fp8x4_e4m3(x).__x : __nv_fp8x4_e5m2(x).__x;
}
#endif

// To nearest, ties to even. NaN gives 0 in int8, and a scaled value is never out of its range.
template <TcDType kType>
__device__ __forceinline__ uint32_t rounded_word(float4 x) {
  if constexpr (kType != TC_S8) return fp8_word(kType, x);
  return __byte_perm(__byte_perm(__float2int_rn(x.x), __float2int_rn(x.y), 0x40),
                     __byte_perm(__float2int_rn(x.z), __float2int_rn(x.w), 0x40), 0x5410);
}

// Byte j of strip i is `value(i, j)`.
template <TcDType kType, int kCount, class Value>
__device__ __forceinline__ void round_strips(uint2 (&strips)[kCount], Value value) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto word = [&](int j) {
      return rounded_word<kType>({value(i, j), value(i, j + 1), value(i, j + 2), value(i, j + 3)});
    };
    strips[i] = {word(0), word(4)};
  }
}

// A kernel for each type would only take longer to compile.
template <int kCount, class Value>
__device__ __forceinline__ void round_strips(uint2 (&strips)[kCount], int dtype, Value value) {
  if (dtype == TC_E4M3) return round_strips<TC_E4M3>(strips, value);
  if (dtype == TC_E5M2) return round_strips<TC_E5M2>(strips, value);
  round_strips<TC_S8>(strips, value);
}

}  // namespace tc
