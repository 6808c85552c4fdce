// The scales of MX and NVFP4, and the rounding to FP4. torch_cutlass/ops/quantized/rounding.py gives the
// same bits.
#pragma once

#include <cuda_fp4.h>

#include <cmath>

#include "launcher/rounding.cuh"

namespace tc {

constexpr float kLargestFp4 = 6;

// What is stored for a block, and the factor of its values. Both are NaN if it is not finite, or
// too large for any scale.
struct Microscale {
  uint32_t code;
  float factor;
};

// The least power of two that brings a block into the range of `dtype`.
__device__ __forceinline__ Microscale mx_scale(int dtype, Magnitude maximum) {
  constexpr int kFractionBits = 23, kBias = 127;
  if (maximum >= kInfinity) return {0xff, bit_cast<float>(kNan)};
  const float largest = dtype == TC_E4M3 ? 448 : dtype == TC_E5M2 ? 57344 : kLargestFp4;
  // Doubling a float adds 1 to the exponent in its bits.
  const int excess = static_cast<int>(maximum) - bit_cast<int>(largest);
  const int exponent = (excess + (1 << kFractionBits) - 1) >> kFractionBits;
  const uint32_t code = exponent > -kBias ? exponent + kBias : 0;
  return {code, bit_cast<float>((2 * kBias - code) << kFractionBits)};
}

__device__ __forceinline__ Microscale nvfp4_scale(Magnitude maximum, float global_scale) {
  // The second is halfway from 448 to the next step, which e4m3 lacks.
  constexpr float kSmallestE4m3 = 0x1p-9f, kE4m3Overflow = 464;
  // A matrix of zeros has a global scale of 0.
  const float common = fmaxf(global_scale, FLT_MIN);
  const float wanted = fmaxf(bit_cast<float>(maximum) / kLargestFp4 / common, kSmallestE4m3);
  const bool is_valid = maximum < kInfinity && 0 <= global_scale && global_scale <= FLT_MAX;
  if (!is_valid || wanted > kE4m3Overflow) return {0x7f, bit_cast<float>(kNan)};
  __nv_fp8_e4m3 scale;
  scale.__x = fp8_word(TC_E4M3, {wanted, 0, 0, 0});
  return {scale.__x, 1 / fmaxf(static_cast<float>(scale) * common, FLT_MIN)};
}

// To the nearest finite value, ties to even. The first is in the low half of the byte.
__device__ __forceinline__ uint32_t fp4_pair(float first, float second) {
#ifdef __CUDA_ARCH_FEAT_SM100_ALL
  return __nv_cvt_float2_to_fp4x2({first, second}, __NV_E2M1, cudaRoundNearest);
#else
  const auto code_of = [](float x) {
    // A sum this large is rounded to a whole number, which its lowest bits hold.
    constexpr float kWhole = 0x1p23f;
    // Neighbouring codes are 0.5 apart up to 2, then 1 apart up to 4, and then 2.
    const float size = fabsf(x);
    const float low = fminf(fmaf(size, 2, kWhole), fmaf(size, 1, kWhole + 2));
    const float high = fminf(fmaf(size, 0.5f, kWhole + 4), kWhole + 7);
    return (bit_cast<uint32_t>(fminf(low, high)) & 7) | bit_cast<uint32_t>(x) >> 31 << 3;
  };
  return code_of(first) | code_of(second) << 4;
#endif
}

}  // namespace tc
