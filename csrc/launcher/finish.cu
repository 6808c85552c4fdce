// The epilogue on its own, and sums of many rows. Value is float, double, or uint32_t for integers.
#include <initializer_list>

#include "launcher/activations.cuh"
#include "launcher/launch.cuh"
#include "launcher/rounding.cuh"
#include "launcher/runs.cuh"

namespace tc {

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

// The place of a run, where runs tile each row.
template <class Value>
__device__ __forceinline__ Place place_of(const TcFinishArgs& args, int64_t run) {
  constexpr int kLength = Run<Value>::kLength;
  const int64_t column = peel(run, ceil_div(args.n, kLength)) * kLength;
  const int64_t row = peel(run, args.m);
  return {run, row, column, args.n - column};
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

// Up to 128 threads, the slices, share the terms of each run, and then add their sums pairwise.
// Only `terms` sets the order of the sum.
template <class Value, bool kBackward>
struct Reduce {
  static constexpr int kMostThreads = 512, kBlocksPerSm = 2;
  static constexpr int kMostSlices = 128, kTermsInFlight = 4;

  struct Shared {
    alignas(uint4) Run<Value> sums[kMostThreads];
  };

  TcFinishArgs args;
  int64_t items;
  // Their product is the threads of a block. Neighbouring threads have neighbouring runs.
  int slices, runs;
  // A slice adds up so many terms at a time, and then those sums: about the root of its share.
  int chain;

  static int launch(const TcFinishArgs& args, int64_t items) {
    int slices = 1;
    while (slices < kMostSlices && slices * kTermsInFlight < args.terms) slices *= 2;
    int chain = 4 * kTermsInFlight;
    while (int64_t{slices} * chain * chain < args.terms) chain *= 2;
    const Reduce work{args, items, slices, kMostThreads / slices, chain};
    return launch_blocks(args.header, work, ceil_div(items, work.runs));
  }

  __device__ void operator()(int64_t block, unsigned thread, Shared& shared) const {
    const int slice = thread / runs;
    const int64_t item = block * runs + thread % runs;
    const int64_t terms = item < items ? ceil_div(args.terms - slice, slices) : 0;
    const bool is_gated = !kBackward && args.product_up.data != nullptr;
    Run<Value> sum;
#pragma unroll 1
    for (int is_up = is_gated; is_up >= 0; --is_up) {
      sum = of_slice(is_up ? args.product_up : args.product, item, slice, terms);
      add_slices(sum, thread, shared);
      if (is_up && slice == 0) shared.sums[thread] = sum;
    }
    if (slice != 0 || item >= items) return;
    const Place place = place_of<Value>(args, item);
    if constexpr (kBackward) {
      backward(args.epilogue, place, sum);
    } else {
      forward(args.epilogue, place, sum, is_gated ? shared.sums[thread] : Run<Value>{});
    }
  }

  __device__ __forceinline__ Run<Value> of_slice(const TcMatrix& matrix, int64_t item, int slice,
                                                 int64_t terms) const {
    const Place place = place_of<Value>(args, item);
    const int size = element_bytes(matrix.dtype);
    const int64_t stride = slices * args.term_stride;
    const int64_t first = place.in<char>(matrix) - static_cast<char*>(matrix.data);
    TcMatrix rest{static_cast<char*>(matrix.data) + (first + slice * args.term_stride) * size};
    rest.column_stride = matrix.column_stride;
    rest.dtype = matrix.dtype;
    const Place start{0, 0, 0, place.columns_left};
    Run<Value> sum{};
#pragma unroll 1
    for (; terms > 0; terms -= chain) {
      const int count = terms < chain ? terms : chain;
      sum.add(Run<Value>::template load<kTermsInFlight>(rest, start, count, stride).values);
      rest.data = static_cast<char*>(rest.data) + chain * stride * size;
    }
    return sum;
  }

  // The first slice gets the sum. Each round writes another part of shared memory than the last,
  // and none writes the first slice's.
  __device__ __forceinline__ void add_slices(Run<Value>& sum, unsigned thread,
                                             Shared& shared) const {
    for (unsigned half = kMostThreads / 2; half >= runs; half /= 2) {
      if (half <= thread && thread < 2 * half) shared.sums[thread] = sum;
      __syncthreads();
      if (thread < half) sum.add(shared.sums[thread + half].values);
    }
  }
};

template <class Value, bool kBackward>
int launch_finish(const TcFinishArgs& args) {
  // With fewer, one thread's walk over the terms is no slower than a block's.
  constexpr int64_t kManyTerms = 8;
  const int64_t items = args.batch * args.m * ceil_div(args.n, Run<Value>::kLength);
  if (args.terms > kManyTerms) return Reduce<Value, kBackward>::launch(args, items);
  return launch_items(args.header, Finish<Value, kBackward>{args}, items);
}

template <class Value>
bool computes_with(const TcMatrix& matrix) {
  bool found = false;
  with_type<Value>(matrix.dtype, [&](auto) { found = true; });
  return found;
}

template <class Value>
int finish_as(const TcFinishArgs& args) {
  const TcEpilogue& e = args.epilogue;
  const bool is_backward = e.operation == TC_ACTIVATION_GRAD || e.operation == TC_GATE_GRAD;
  const bool saturates =
      std::is_same_v<Value, float> && !is_backward && is_rounded_type(e.out.dtype);
  const TcMatrix out = saturates ? TcMatrix{} : e.out;
  for (const TcMatrix& matrix : {args.product_up, e.bias, e.c, e.pre, e.pre_up, out, e.out_up}) {
    if (matrix.data != nullptr && !computes_with<Value>(matrix)) return TC_REFUSED;
  }
  if constexpr (std::is_integral_v<Value>) {
    if (is_backward || e.activation > TC_RELU) return TC_REFUSED;
  } else if (is_backward) {
    return launch_finish<Value, true>(args);
  }
  return launch_finish<Value, false>(args);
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
