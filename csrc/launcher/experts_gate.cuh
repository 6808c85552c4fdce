// The gate of FP8 experts, a strip at a time. Its products are bf16.
#pragma once

#include "launcher/quantize_sources.cuh"
#include "launcher/tile_maxima.cuh"

namespace tc {

using GateElement = __nv_bfloat16;

// Whether each strip of a matrix can be read at once, and its rows are close enough for an int.
inline bool is_packed(const TcMatrix& matrix, int dtype) {
  const int64_t alignment = std::min<int>(kStripLength * element_bytes(dtype), sizeof(uint4));
  return matrix.dtype == dtype && matrix.column_stride == 1 &&
         matrix.batch_stride % kStripLength == 0 &&
         matrix.row_stride % kStripLength == 0 && matrix.row_stride <= INT32_MAX &&
         reinterpret_cast<uintptr_t>(matrix.data) % alignment == 0;
}

struct GateGradient {
  // The gradients of gate and up, and the hidden values. All are weighted.
  Strip<GateElement> strips[3];
  // Its share of the weight's gradient.
  float dot;
};

template <int kCode>
struct InlineGate {
  using Values = Strip<GateElement>;

  static __device__ __forceinline__ Values forward(Values gate, Values up) {
    float hidden[kStripLength];
#pragma unroll
    for (int i = 0; i < kStripLength; ++i) {
      hidden[i] = activated<kCode, false>(gate[i], 0).value * up[i];
    }
    return narrowed(hidden);
  }

  static __device__ __forceinline__ GateGradient backward(Values grad, Values gate, Values up,
                                                          float weight) {
    float of_gate[kStripLength], of_up[kStripLength], hidden[kStripLength], dot = 0;
#pragma unroll
    for (int i = 0; i < kStripLength; ++i) {
      const float flow = grad[i] * weight;
      const Activated active = activated<kCode, false>(gate[i], flow * up[i]);
      const float value = active.value * up[i];
      of_gate[i] = active.gradient, of_up[i] = flow * active.value, hidden[i] = value * weight;
      dot = fmaf(grad[i], value, dot);
    }
    return {{narrowed(of_gate), narrowed(of_up), narrowed(hidden)}, dot};
  }

 private:
  static __device__ __forceinline__ Values narrowed(const float (&values)[kStripLength]) {
    Values strip;
#pragma unroll
    for (int i = 0; i < Values::kWords; ++i) {
      strip.words[i].bits =
          bit_cast<uint32_t>(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
    }
    return strip;
  }
};

// The rarer activations share one copy of their code, behind a call.
struct CalledGate {
  using Values = Strip<GateElement>;

  int code;

  template <class Run, class... Arguments>
  static __device__ __noinline__ auto call(int code, Run run, Arguments... arguments) {
    if (code == kGeluTanh) return run(InlineGate<kGeluTanh>{}, arguments...);
    if (code == kGelu) return run(InlineGate<kGelu>{}, arguments...);
    if (code == kRelu2) return run(InlineGate<kRelu2>{}, arguments...);
    if (code == TC_RELU) return run(InlineGate<TC_RELU>{}, arguments...);
    return run(InlineGate<kQuickGelu>{}, arguments...);
  }

  __device__ __forceinline__ Values forward(Values gate, Values up) const {
    const auto run = [](auto gates, auto... given) { return gates.forward(given...); };
    return call(code, run, gate, up);
  }

  __device__ __forceinline__ GateGradient backward(Values grad, Values gate, Values up,
                                                   float weight) const {
    const auto run = [](auto gates, auto... given) { return gates.backward(given...); };
    return call(code, run, grad, gate, up, weight);
  }
};

// A call costs registers, so SiLU has kernels of its own.
template <class Visitor>
int with_gate(int code, Visitor visit) {
  if (code < TC_RELU || code >= kActivations) return TC_REFUSED;
  return code == kSilu ? visit(InlineGate<kSilu>{}) : visit(CalledGate{code});
}

}  // namespace tc
