// The activations and their gradients in few instructions, as torch_cutlass/dsl/epilogue has them.
// Each sum of a product is spelled as an FMA, so that all kernels that use them get the same bits.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "abi.h"

namespace tc {

// The rest of the codes in torch_cutlass/catalog/epilogues/activations.py.
enum ActivationCode { kGelu = TC_RELU + 1, kGeluTanh, kSilu, kRelu2, kQuickGelu, kActivations };

struct Activated {
  float value;
  // flow * act'(x)
  float gradient;
};

namespace detail {

constexpr float kLog2E = 1.4426950409f;
// A normal tail is exactly 0 from here on, and capping keeps inf * 0 away.
constexpr float kSaturated = 16;

__device__ __forceinline__ float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp2(x);
#endif
}

__device__ __forceinline__ float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

// x * sigmoid(x * factor), where x * factor has the slope `inner_slope`.
__device__ __forceinline__ Activated swish(float x, float flow, float factor, float inner_slope) {
  const float gate = fast_reciprocal(1 + fast_exp2(x * (factor * -kLog2E)));
  return {x * gate, flow * fmaf(fmaf(-gate, gate, gate) * inner_slope, x, gate)};
}

// P(Z > distance) for a normal Z. 16-bit results take NARROW_TAIL of dsl/fp32_math.py.
template <bool kIsWide>
__device__ __forceinline__ float normal_tail(float distance) {
  if constexpr (kIsWide) return 0.5f * erfcf(distance * 0.70710678f);
  float exponent = fmaf(-4.098704376e-04f, distance, 6.771162152e-03f);
  exponent = fmaf(exponent, distance, -5.139374733e-02f);
  exponent = fmaf(exponent, distance, -4.600658417e-01f);
  exponent = fmaf(exponent, distance, -1.150930405f);
  return fast_exp2(fmaf(exponent, distance, -1));
}

}  // namespace detail

// NaN gives NaN. As in PyTorch, a rectifier's gradient is 0 below zero even if `flow` is infinite.
template <int kCode, bool kIsWide>
__device__ __forceinline__ Activated activated(float x, float flow) {
  using namespace detail;
  const float rectified = x < 0 ? 0 : x, distance = fminf(fabsf(x), kSaturated);
  if constexpr (kCode == TC_RELU) {
    return {rectified, x <= 0 ? 0 : flow};
  } else if constexpr (kCode == kRelu2) {
    return {rectified * rectified, x <= 0 ? 0 : flow * x * 2};
  } else if constexpr (kCode == kSilu || kCode == kQuickGelu) {
    constexpr float kFactor = kCode == kSilu ? 1 : 1.702f;
    return swish(x, flow, kFactor, kFactor);
  } else if constexpr (kCode == kGeluTanh) {
    constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;
    const float square = distance * distance;
    return swish(x, flow, fmaf(square, kCubic, kLinear), fmaf(square, 3 * kCubic, kLinear));
  } else {
    static_assert(kCode == kGelu);
    constexpr float kLog2OfPeak = -1.3257480647f;
    const float tail = normal_tail<kIsWide>(distance);
    const float density = fast_exp2(fmaf(x * x, -kLog2E / 2, kLog2OfPeak));
    const float slope_below_zero = fmaf(-distance, density, tail);
    return {fmaf(-distance, tail, rectified),
            flow * (x < 0 ? slope_below_zero : 1 - slope_below_zero)};
  }
}

}  // namespace tc
