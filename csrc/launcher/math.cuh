// What generated epilogues and activations call, to the full accuracy of float or double.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

#include "abi.h"

namespace tc {

// These two are defined by the source that torch_cutlass/codegen/emit_epilogue.py generates.
template <class Real>
__device__ __forceinline__ Real activate(int activation, Real x);

// gradient * act'(x)
template <class Real>
__device__ __forceinline__ Real activate_grad(int activation, Real gradient, Real x);

// Integers are held unsigned, so that they wrap. Of the activations they take only ReLU.
__device__ __forceinline__ uint32_t activate(int activation, uint32_t x) {
  return activation == TC_RELU && static_cast<int32_t>(x) < 0 ? 0 : x;
}

// NaN if either is.
template <class Real>
__device__ __forceinline__ Real maximum(Real x, Real y) {
  return x < y || y != y ? y : x;
}

template <class Real>
__device__ __forceinline__ Real minimum(Real x, Real y) {
  return y < x || y != y ? y : x;
}

template <class Half, class Real>
__device__ __forceinline__ Real rounded(Real x) {
  return static_cast<float>(static_cast<Half>(x));
}

}  // namespace tc
