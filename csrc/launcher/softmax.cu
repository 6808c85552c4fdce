// The statistics of a softmax over stored logits, and its gradient in their place. A block takes a
// row, so only the row's length sets the order of its sums.
#include "launcher/runs.cuh"
#include "launcher/support_abi.h"

namespace tc {

// What both kernels read of a row. The constants are those of definitions/softmax.py.
template <class Value>
struct SoftmaxRow {
  static constexpr int kMostThreads = 256, kBlocksPerSm = sizeof(Value) == 4 ? 4 : 2;
  static constexpr int kLength = Run<Value>::kLength, kStep = kMostThreads * kLength;
  static constexpr Value kNoScore = -1e30, kLeastExponent = -2000;

  TcSoftmaxArgs args;

  template <class T = Value>
  static __device__ __forceinline__ T& at(const TcMatrix& vector, int64_t index) {
    return *Place{0, 0, index}.in<T>(vector);
  }

  static __device__ __forceinline__ Value floored(Value exponent) {
    return exponent < kLeastExponent ? Value(kLeastExponent) : exponent;
  }

  __device__ __forceinline__ bool is_skipped(int64_t row) const {
    return args.limit.data != nullptr && row >= at<int32_t>(args.limit, 0);
  }

  __device__ __forceinline__ Run<Value> scores(const Place& place) const {
    auto run = Run<Value>::load(args.logits, place);
    if (args.gain.data == nullptr) return run;
    const Value gain = at(args.gain, 0);
#pragma unroll
    for (Value& value : run.values) value = std::tanh(value * gain);
    return run;
  }

  __device__ __forceinline__ Run<Value> class_weights(const Place& place) const {
    if (args.class_weight.data != nullptr) {
      return Run<Value>::load(args.class_weight, {0, 0, place.column, place.columns_left});
    }
    Run<Value> ones;
#pragma unroll
    for (Value& value : ones.values) value = 1;
    return ones;
  }
};

template <class Value>
struct Statistics : SoftmaxRow<Value> {
  using Row = SoftmaxRow<Value>;

  struct Sums {
    Value best, mass, moment, total;

    // The same terms, against a best that is no lower.
    __device__ __forceinline__ void raise(Value higher, Value scale) {
      const Value drop = Row::floored((best - higher) * scale), factor = std::exp2(drop);
      moment = (moment + mass * drop) * factor;
      mass *= factor;
      best = higher;
    }
  };

  struct Shared {
    Sums sums[Row::kMostThreads];
  };

  __device__ void operator()(int64_t row, unsigned thread, Shared& shared) const {
    const TcSoftmaxArgs& args = this->args;
    if (this->is_skipped(row)) return;
    const int64_t target = Row::template at<int32_t>(args.target, row);
    const Value scale = Row::at(args.scale, 0);
    Sums sums{Row::kNoScore, 0, 0, 0};
    for (int64_t column = thread * Row::kLength; column < args.n; column += Row::kStep) {
      add(sums, {0, row, column, args.n - column}, target - column, scale);
    }
    for (unsigned half = Row::kMostThreads / 2; half > 0; half /= 2) {
      if (half <= thread && thread < 2 * half) shared.sums[thread] = sums;
      __syncthreads();
      if (thread >= half) continue;
      Sums other = shared.sums[thread + half];
      const Value best = maximum(sums.best, other.best);
      sums.raise(best, scale);
      other.raise(best, scale);
      sums = {best, sums.mass + other.mass, sums.moment + other.moment, sums.total + other.total};
    }
    if (thread != 0) return;
    Row::at(args.best, row) = sums.best;
    Row::at(args.mass, row) = sums.mass;
    Row::at(args.moment, row) = sums.moment;
    Row::at(args.total, row) = sums.total;
    const bool has_target = 0 <= target && target < args.n;
    Row::at(args.own, row) = has_target ? this->scores({0, row, target, 1}).values[0] : 0;
  }

  // `target` counts from the run's start.
  __device__ __forceinline__ void add(Sums& sums, const Place& place, int64_t target,
                                      Value scale) const {
    auto run = this->scores(place);
    const auto weights = this->class_weights(place);
    Value total = 0;
#pragma unroll
    for (int i = 0; i < Row::kLength; ++i) total += run.values[i] * weights.values[i];
    if (place.columns_left < Row::kLength || (0 <= target && target < Row::kLength)) {
#pragma unroll
      for (int i = 0; i < Row::kLength; ++i) {
        if (i == target || i >= place.columns_left) run.values[i] = -INFINITY;
      }
    }
    Value best = sums.best, mass = 0, moment = 0;
#pragma unroll
    for (Value score : run.values) best = std::fmax(best, score);
    if (best > sums.best) sums.raise(best, scale);
#pragma unroll
    for (Value score : run.values) {
      const Value exponent = Row::floored((score - best) * scale), term = std::exp2(exponent);
      mass += term;
      moment += term * exponent;
    }
    sums = {best, sums.mass + mass, sums.moment + moment, sums.total + total};
  }
};

template <class Value>
struct SoftmaxGradient : SoftmaxRow<Value> {
  using Row = SoftmaxRow<Value>;

  struct Shared {};

  __device__ void operator()(int64_t row, unsigned thread, Shared&) const {
    const TcSoftmaxArgs& args = this->args;
    if (this->is_skipped(row)) return;
    const auto of_row = [&](const TcMatrix& x) { return x.data ? Row::at(x, row) : Value(0); };
    const int64_t target = Row::template at<int32_t>(args.target, row);
    const Value scale = Row::at(args.scale, 0), best = of_row(args.best);
    const Value of_term = of_row(args.of_term), of_exponent = of_row(args.of_exponent);
    const Value of_class = of_row(args.of_class), of_target = of_row(args.of_target);
    for (int64_t column = thread * Row::kLength; column < args.n; column += Row::kStep) {
      const Place place{0, row, column, args.n - column};
      const auto scores = this->scores(place), weights = this->class_weights(place);
      const int own = 0 <= target - column && target - column < Row::kLength ? target - column : -1;
      Run<Value> gradients;
#pragma unroll
      for (int i = 0; i < Row::kLength; ++i) {
        const Value score = scores.values[i], exponent = Row::floored((score - best) * scale);
        const Value spread = std::exp2(exponent) * (of_term + of_exponent * exponent);
        gradients.values[i] = i == own ? of_target : spread - of_class * weights.values[i];
        if (args.gain.data != nullptr) gradients.values[i] *= 1 - score * score;
      }
      gradients.store(args.logits, place);
    }
  }
};

template <class Value>
int softmax_as(const TcSoftmaxArgs& args) {
  if (args.of_term.data == nullptr) {
    return launch_blocks(args.header, Statistics<Value>{{args}}, args.m);
  }
  return launch_blocks(args.header, SoftmaxGradient<Value>{{args}}, args.m);
}

static int softmax(const TcSoftmaxArgs& args) {
  const int dtype = args.logits.dtype;
  if (args.target.dtype != TC_S32) return TC_REFUSED;
  if (dtype == TC_F64 && args.scale.dtype == TC_F64) return softmax_as<double>(args);
  const bool is_float = dtype == TC_BF16 || dtype == TC_F16 || dtype == TC_F32;
  return is_float && args.scale.dtype == TC_F32 ? softmax_as<float>(args) : TC_REFUSED;
}

}  // namespace tc

TC_DEFINE_ENTRY(softmax, tc::softmax)
