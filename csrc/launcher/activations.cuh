// The activations and their derivatives, to the full accuracy of float or double.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

// In the order of FORMULAS in torch_cutlass/catalog/activations.py.
enum TcActivation { TC_IDENTITY, TC_RELU, TC_GELU, TC_GELU_TANH, TC_SILU };

namespace tc {

template <class Real>
__device__ __forceinline__ Real sigmoid(Real x) {
  return 1 / (1 + std::exp(-x));
}

template <class Real>
__device__ __forceinline__ Real normal_cdf(Real x) {
  return (1 + std::erf(x * Real(0.70710678118654752440))) / 2;
}

// gelu_tanh(x) = x * sigmoid(kTanhLinear * x + kTanhCubic * x^3), as 1 + tanh(y) = 2 sigmoid(2 y).
constexpr double kTanhLinear = 1.59576912160573071176;
constexpr double kTanhCubic = 0.044715 * kTanhLinear;

template <class Real>
__device__ __forceinline__ Real tanh_cdf(Real x) {
  return sigmoid(x * (Real(kTanhLinear) + Real(kTanhCubic) * x * x));
}

template <class Real>
__device__ __forceinline__ Real activate(int activation, Real x) {
  switch (activation) {
    case TC_RELU:
      return x < 0 ? 0 : x;  // NaN stays NaN.
    case TC_GELU:
      return x * normal_cdf(x);
    case TC_GELU_TANH:
      return x * tanh_cdf(x);
    case TC_SILU:
      return x * sigmoid(x);
    default:
      return x;
  }
}

// Integers are held unsigned, so that they wrap. Of the activations they take only ReLU.
__device__ __forceinline__ uint32_t activate(int activation, uint32_t x) {
  return activation == TC_RELU && static_cast<int32_t>(x) < 0 ? 0 : x;
}

// gradient * act'(x)
template <class Real>
__device__ __forceinline__ Real backpropagate(int activation, Real gradient, Real x) {
  switch (activation) {
    case TC_RELU:
      return x <= 0 ? 0 : gradient;
    case TC_GELU: {
      const Real density = Real(0.39894228040143267794) * std::exp(-x * x / 2);
      return gradient * (normal_cdf(x) + x * density);
    }
    case TC_GELU_TANH: {
      const Real s = tanh_cdf(x);
      const Real inner_slope = Real(kTanhLinear) + Real(3 * kTanhCubic) * x * x;
      return gradient * s * (1 + x * (1 - s) * inner_slope);
    }
    case TC_SILU: {
      const Real s = sigmoid(x);
      return gradient * s * (1 + x * (1 - s));
    }
    default:
      return gradient;
  }
}

}  // namespace tc
