// The epilogue on its own, and sums of many rows. Value is float, double, or uint32_t for integers.
#include <initializer_list>

#include "launcher/activations.cuh"
#include "launcher/launch.cuh"
#include "launcher/rounding.cuh"
#include "launcher/runs.cuh"

namespace tc {

constexpr int kTermsInFlight = 4;

// To the nearest finite value of an 8-bit type. NaN stays NaN, or gives 0 in int8.
__device__ __forceinline__ void store_saturated(const Run<float>& run, const TcMatrix& matrix,
                                                const Place& place) {
  static_assert(Run<float>::kLength == kStripLength);
  uint2 bytes[1];
  round_strips(bytes, matrix.dtype, [&](int, int i) {
    const float x = run.values[i];
    return matrix.dtype != TC_S8 ? x : x < INT8_MIN ? INT8_MIN : x > INT8_MAX ? INT8_MAX : x;
  });
  uint8_t* first = place.in<uint8_t>(matrix);
  if (matrix.column_stride == 1 && place.columns_left >= kStripLength &&
      misalignment(first) % sizeof(uint2) == 0) {
    return store_aligned(first, bytes[0]);
  }
#pragma unroll
  for (int i = 0; i < kStripLength; ++i) {
    const uint32_t word = i < 4 ? bytes[0].x : bytes[0].y;
    if (i < place.columns_left) first[i * matrix.column_stride] = word >> i % 4 * 8;
  }
}

// Reads all of a run's inputs before it writes, so an output may be one of the inputs.
template <class Value>
__device__ __forceinline__ void forward(const TcEpilogue& epilogue, const Place& place,
                                        Run<Value> pre, const Run<Value>& up) {
  using Whole = std::conditional_t<std::is_integral_v<Value>, int64_t, Value>;
  pre.add(Run<Value>::load(epilogue.bias, place).values);
  if (epilogue.c.data != nullptr) {
    pre.add(Run<Value>::load(epilogue.c, place).values, static_cast<Whole>(epilogue.beta));
  }
  const bool gated = epilogue.operation == TC_GATED_GEMM;
  pre.store(epilogue.pre, place);
  if (gated) up.store(epilogue.pre_up, place);
  Run<Value> out;
#pragma unroll
  for (int i = 0; i < out.kLength; ++i) {
    out.values[i] = activate(epilogue.activation, pre.values[i]) * (gated ? up.values[i] : 1);
  }
  if constexpr (std::is_same_v<Value, float>) {
    if (is_rounded_type(epilogue.out.dtype)) return store_saturated(out, epilogue.out, place);
  }
  out.store(epilogue.out, place);
}

template <class Value>
__device__ __forceinline__ void backward(const TcEpilogue& epilogue, const Place& place,
                                         Run<Value> gradient) {
  const auto pre = Run<Value>::load(epilogue.pre, place);
  if (epilogue.operation == TC_GATE_GRAD) {
    const auto up = Run<Value>::load(epilogue.pre_up, place);
    Run<Value> out_up;
#pragma unroll
    for (int i = 0; i < pre.kLength; ++i) {
      out_up.values[i] = gradient.values[i] * activate(epilogue.activation, pre.values[i]);
      gradient.values[i] *= up.values[i];
    }
    out_up.store(epilogue.out_up, place);
  }
#pragma unroll
  for (int i = 0; i < pre.kLength; ++i) {
    gradient.values[i] = backpropagate(epilogue.activation, gradient.values[i], pre.values[i]);
  }
  gradient.store(epilogue.out, place);
}

// The place of the `offset`th run in a group of `runs`, where groups tile each row.
template <class Value>
__device__ __forceinline__ Place place_of(const TcFinishArgs& args, int64_t group, int runs = 1,
                                          int offset = 0) {
  constexpr int kLength = Run<Value>::kLength;
  const int64_t column = (peel(group, ceil_div(args.n, runs * kLength)) * runs + offset) * kLength;
  const int64_t row = peel(group, args.m);
  return {group, row, column, args.n - column};
}

// A thread for each run of the result.
template <class Value, bool kBackward>
struct Finish {
  TcFinishArgs args;

  __device__ void operator()(int64_t item) const {
    const Place place = place_of<Value>(args, item);
    const auto product = Run<Value>::load(args.product, place, args.terms, args.term_stride);
    if constexpr (kBackward) {
      backward(args.epilogue, place, product);
    } else {
      const auto up = Run<Value>::load(args.product_up, place, args.terms, args.term_stride);
      forward(args.epilogue, place, product, up);
    }
  }
};

// A block for each few runs, whose threads share the terms. Only `terms` sets the order of the sum.
template <class Value>
struct Reduce {
  static constexpr int kRuns = 4;
  static constexpr int kSlices = 128;
  static constexpr int kThreads = kRuns * kSlices;

  struct Shared {
    alignas(uint4) Run<Value> sums[kSlices][kRuns];
  };

  TcFinishArgs args;

  __device__ Place locate(int64_t tile, unsigned thread) const {
    return place_of<Value>(args, tile, kRuns, thread % kRuns);
  }

  __device__ void gather(const Place& place, unsigned thread, Shared& shared) const {
    const int run = thread % kRuns, slice = thread / kRuns;
    const int64_t terms = place.columns_left > 0 ? ceil_div(args.terms - slice, kSlices) : 0;
    TcMatrix first = args.product;
    with_type<Value>(first.dtype, [&](auto type) {
      first.data = static_cast<decltype(type)*>(first.data) + slice * args.term_stride;
    });
    shared.sums[slice][run] =
        Run<Value>::template load<kTermsInFlight>(first, place, terms, kSlices * args.term_stride);
  }

  __device__ void scatter(const Place& place, unsigned run, Shared& shared) const {
    if (run >= kRuns) return;
    Run<Value> sum{};
#pragma unroll 8
    for (int slice = 0; slice < kSlices; ++slice) sum.add(shared.sums[slice][run].values);
    if (place.columns_left > 0) forward(args.epilogue, place, sum, {});
  }
};

template <class Value>
bool computes_with(const TcMatrix& matrix) {
  bool found = false;
  with_type<Value>(matrix.dtype, [&](auto) { found = true; });
  return found;
}

template <class Value>
int finish_as(const TcFinishArgs& args) {
  // With fewer, one thread's walk over the terms is no slower than a block's.
  constexpr int64_t kManyTerms = 8;
  const TcEpilogue& e = args.epilogue;
  const bool is_backward = e.operation == TC_ACTIVATION_GRAD || e.operation == TC_GATE_GRAD;
  const bool saturates =
      std::is_same_v<Value, float> && !is_backward && is_rounded_type(e.out.dtype);
  const TcMatrix out = saturates ? TcMatrix{} : e.out;
  for (const TcMatrix& matrix : {args.product_up, e.bias, e.c, e.pre, e.pre_up, out, e.out_up}) {
    if (matrix.data != nullptr && !computes_with<Value>(matrix)) return TC_REFUSED;
  }
  const int64_t rows = args.batch * args.m, runs = ceil_div(args.n, Run<Value>::kLength);
  if constexpr (std::is_integral_v<Value>) {
    if (is_backward || e.activation > TC_RELU) return TC_REFUSED;
  } else if (is_backward) {
    return launch_items(args.header, Finish<Value, true>{args}, rows * runs);
  }
  if (e.operation == TC_GEMM && args.terms > kManyTerms) {
    const int64_t tiles = rows * ceil_div(runs, Reduce<Value>::kRuns);
    return launch_tiles(args.header, Reduce<Value>{args}, tiles);
  }
  return launch_items(args.header, Finish<Value, false>{args}, rows * runs);
}

// The scalars are real and there is no activation, so each part of a number is finished alone:
// all at once as twice the columns where those are contiguous, or else in two passes.
template <class Real>
int finish_parts(TcFinishArgs args, TcDType real_type) {
  TcEpilogue& e = args.epilogue;
  if (e.operation != TC_GEMM || e.activation != TC_IDENTITY) return TC_REFUSED;
  const int complex_type = args.product.dtype;
  TcMatrix* const matrices[] = {&args.product, &e.bias, &e.c, &e.pre, &e.out};
  bool is_contiguous = true;
  for (const TcMatrix* matrix : matrices) {
    if (matrix->data != nullptr && matrix->dtype != complex_type) return TC_REFUSED;
    is_contiguous &= matrix->data == nullptr || matrix->column_stride == 1;
  }
  args.term_stride *= 2;
  for (TcMatrix* matrix : matrices) {
    matrix->dtype = real_type;
    matrix->batch_stride *= 2;
    matrix->row_stride *= 2;
    matrix->column_stride *= is_contiguous ? 1 : 2;
  }
  args.n *= is_contiguous ? 2 : 1;
  const int status = finish_as<Real>(args);
  if (is_contiguous || status != TC_SUCCESS) return status;
  for (TcMatrix* matrix : matrices) {
    if (matrix->data != nullptr) matrix->data = static_cast<Real*>(matrix->data) + 1;
  }
  return finish_as<Real>(args);
}

static int finish(const TcFinishArgs& args) {
  if (args.product.dtype == TC_C64) return finish_parts<float>(args, TC_F32);
  if (args.product.dtype == TC_C128) return finish_parts<double>(args, TC_F64);
  if (computes_with<float>(args.product)) return finish_as<float>(args);
  if (computes_with<double>(args.product)) return finish_as<double>(args);
  return computes_with<uint32_t>(args.product) ? finish_as<uint32_t>(args) : TC_REFUSED;
}

}  // namespace tc

TC_DEFINE_ENTRY(finish, tc::finish)
