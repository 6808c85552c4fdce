// Scales, and the rounding to 8 bits. torch_cutlass/ops/quantize.py gives the same bits.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>

#include "abi.h"
#include "launcher/strips.cuh"

namespace tc {

// NaN if a block holds an infinity or a NaN. Otherwise its reciprocal is finite.
template <TcDType kType>
__device__ __forceinline__ float scale_for(Magnitude maximum) {
  constexpr float kLargest = kType == TC_E4M3 ? 448 : kType == TC_E5M2 ? 57344 : 127;
  constexpr Magnitude kInfinity = 0x7f800000, kNan = 0x7fc00000;
  if (maximum >= kInfinity) return bit_cast<float>(kNan);
  const float scale = bit_cast<float>(maximum) / kLargest;
  return scale > FLT_MIN ? scale : FLT_MIN;
}

// Before sm_89, a conversion to FP8 is a long routine.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
#define TC_CONVERSION __noinline__
#else
#define TC_CONVERSION __forceinline__
#endif

template <__nv_fp8_interpretation_t kFormat>
__device__ TC_CONVERSION uint32_t fp8_pair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, kFormat);
}

// To nearest, ties to even. NaN gives 0 in int8, and a scaled value is never out of its range.
template <TcDType kType>
__device__ __forceinline__ uint32_t rounded_pair(float low, float high) {
  if constexpr (kType == TC_S8) {
    return __byte_perm(__float2int_rn(low), __float2int_rn(high), 0x40);
  } else {
    return fp8_pair<kType == TC_E4M3 ? __NV_E4M3 : __NV_E5M2>(low, high);
  }
}

// The bytes of `value(0)` to `value(7)`.
template <TcDType kType, class Value>
__device__ __forceinline__ uint2 rounded_strip(Value value) {
  uint32_t pairs[kStripLength / 2];
#pragma unroll
  for (int i = 0; i < kStripLength / 2; ++i) {
    pairs[i] = rounded_pair<kType>(value(2 * i), value(2 * i + 1));
  }
  return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410)};
}

}  // namespace tc
