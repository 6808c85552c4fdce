// The clamped gate of TcGateArgs, forward and backward.
#include "launcher/rows.cuh"
#include "launcher/warps.cuh"

namespace tc {

// A block to each row. A thread takes eight hidden values at a time, and so sixteen of `pre`.
template <class T, bool kIsBackward>
struct Gate {
  static constexpr int kMostThreads = 128, kBlocksPerSm = 5;
  static constexpr int kLength = Run<float>::kLength;

  struct Shared {
    float dots[kMostThreads / kWarp];
  };

  TcGateArgs args;
  float alpha, limit, offset;

  __device__ void operator()(unsigned row, unsigned thread, Shared& shared) const {
    const float weight = kIsBackward ? weight_at<T>(args.weights, 0, row) : 1;
    float dot = 0;
    for (int64_t column = thread * kLength; column < args.n; column += kMostThreads * kLength) {
      const Place place{0, row, column, args.n - column};
      // The two runs of `pre`: neighbours if it is interleaved, or else one in each half.
      Place first = place, second{0, row, args.n + column, place.columns_left};
      if (args.is_interleaved) {
        first = {0, row, 2 * column, 2 * place.columns_left};
        second = {0, row, first.column + kLength, first.columns_left - kLength};
      }
      Strip<T> runs[2] = {load(args.pre, first), load(args.pre, second)};
      const Strip<T> grad = kIsBackward ? load(args.grad, place) : Strip<T>{};
      Run<float> hidden, grads[2];
      if (args.is_interleaved) {
        dot += apply<true>(runs, grad, weight, hidden, grads);
      } else {
        dot += apply<false>(runs, grad, weight, hidden, grads);
      }
      hidden.store_as<T>(args.hidden, place);
      if constexpr (kIsBackward) {
        grads[0].template store_as<T>(args.grad_pre, first);
        grads[1].template store_as<T>(args.grad_pre, second);
      }
    }
    if constexpr (kIsBackward) {
      dot = warp_sum(dot);
      if (thread % kWarp == 0) shared.dots[thread / kWarp] = dot;
      __syncthreads();
      if (thread != 0) return;
      for (int warp = 1; warp < kMostThreads / kWarp; ++warp) dot += shared.dots[warp];
      *Place{0, 0, row}.in<float>(args.dots) = dot;
    }
  }

  // Zeros past the end of the row.
  static __device__ __forceinline__ Strip<T> load(const TcMatrix& matrix, const Place& place) {
    Strip<T> strips[1] = {};
    const int64_t left = place.columns_left;
    const int length = left < 0 ? 0 : left < kLength ? left : kLength;
    load_strips<kIsBackward>(strips, place.in<const T>(matrix), 0, matrix.column_stride,
                             [&](int) { return length; });
    return strips[0];
  }

  // Returns its share of the row's dot product.
  template <bool kIsInterleaved>
  __device__ __forceinline__ float apply(const Strip<T> (&runs)[2], const Strip<T>& grad,
                                         float weight, Run<float>& hidden,
                                         Run<float> (&grads)[2]) const {
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      // Their places among the sixteen.
      const int g = kIsInterleaved ? 2 * i : i, u = kIsInterleaved ? g + 1 : g + kLength;
      const float given_gate = runs[g / kLength][g % kLength];
      const float given_up = runs[u / kLength][u % kLength];
      const float gate = given_gate > limit ? limit : given_gate;
      const float up = (given_up > limit ? limit : given_up < -limit ? -limit : given_up) + offset;
      const float sigmoid = fast_sigmoid(alpha * gate), swish = gate * sigmoid;
      const float slope = sigmoid + alpha * gate * (sigmoid - sigmoid * sigmoid);
      const float flow = grad[i] * weight;
      hidden.values[i] = swish * up * weight;
      dot += grad[i] * (swish * up);
      grads[g / kLength].values[g % kLength] = given_gate <= limit ? flow * up * slope : 0;
      grads[u / kLength].values[u % kLength] = std::abs(given_up) <= limit ? flow * swish : 0;
    }
    return dot;
  }

  // To a few units in the last place. With an exact division, arithmetic would bound the kernel.
  static __device__ __forceinline__ float fast_sigmoid(float x) {
#ifdef __CUDA_ARCH__
    return __fdividef(1, 1 + __expf(-x));
#else
    return 1 / (1 + std::exp(-x));
#endif
  }
};

template <class T, bool kIsBackward>
static int launch_gate(const TcGateArgs& args) {
  const Gate<T, kIsBackward> work{args, float(args.alpha), float(args.limit), float(args.offset)};
  return launch_blocks(args.header, work, args.m);
}

static int gate(const TcGateArgs& args) {
  const int dtype = args.pre.dtype;
  const bool is_backward = args.dots.data != nullptr;
  const bool fits = args.grad.dtype == dtype && args.grad_pre.dtype == dtype &&
                    args.dots.dtype == TC_F32 && can_weigh(args.weights, args.pre);
  if (args.hidden.dtype != dtype || (is_backward && !fits)) return TC_REFUSED;
  int status = TC_REFUSED;
  with_type<float>(dtype, [&](auto type) {
    using T = decltype(type);
    status = is_backward ? launch_gate<T, true>(args) : launch_gate<T, false>(args);
  });
  return status;
}

}  // namespace tc

TC_DEFINE_ENTRY(gate, tc::gate)
