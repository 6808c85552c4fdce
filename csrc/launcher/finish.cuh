// An epilogue on its own, and sums of many rows. Value is float, double, or uint32_t for integers.
//
// A Graph is generated from an epilogue by torch_cutlass/codegen/emit_epilogue.py. It has:
//   kProducts, kPorts  counts
//   kIndexPorts        a bit for each port that holds integers
//   kBytePorts         likewise for those that may be rounded to 8 bits
//   gather             copies its ports out of a TcEpilogue
//   apply              the epilogue for one run. It reads all before it writes, so an output may be
//                      an input or the product. It merges each row vector's values into a Strip.
//   kRowVectors, Strip how many it reduces to, and their partials of one run
#pragma once

#include <initializer_list>

#include "launcher/launch.cuh"
#include "launcher/ports.cuh"

namespace tc {

// TcFinishArgs without the ports that the graph lacks, so that a launch copies little.
template <class Value, int kPorts>
struct FinishCall {
  int64_t m, n, terms, term_stride;
  int takes_maximum, strip_rows, activation;
  Value alpha, beta;
  TcMatrix products[2];
  TcMatrix ports[kPorts];
  int64_t strips;

  // The place of a run in the first row of its strip of rows. Runs tile each row.
  __device__ __forceinline__ Place place_of(int64_t run) const {
    constexpr int kLength = Run<Value>::kLength;
    const int64_t column = peel(run, ceil_div(n, kLength)) * kLength;
    const int64_t row = peel(run, strips) * strip_rows;
    return {run, row, column, n - column};
  }
};

// A thread for each run of the result, or for a strip of them if it has row vectors to reduce.
template <class Graph, class Value>
struct Finish {
  FinishCall<Value, Graph::kPorts> call;

  __device__ void operator()(int64_t item) const {
    const Place first = call.place_of(item);
    const int64_t left = call.m - first.row;
    const int rows = Graph::kRowVectors == 0 ? 1 : left < call.strip_rows ? left : call.strip_rows;
    typename Graph::template Strip<Value> strip;
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const Place place{first.batch, first.row + row, first.column, first.columns_left};
      Run<Value> products[2];
#pragma unroll
      for (int i = 0; i < Graph::kProducts; ++i) {
        products[i] = Run<Value>::load(call.products[i], place, call.terms, call.term_stride,
                                       call.takes_maximum);
      }
      Graph::apply(call, place, products, strip);
    }
    strip.store(call, {first.batch, first.row / call.strip_rows, first.column, first.columns_left});
  }
};

// Up to 128 threads, the slices, share the terms of each run, and then add their sums pairwise.
// Only `terms` sets the order of the sum.
template <class Graph, class Value>
struct Reduce {
  using Call = FinishCall<Value, Graph::kPorts>;
  static constexpr int kMostThreads = 512, kBlocksPerSm = 2;
  static constexpr int kMostSlices = 128, kTermsInFlight = 4;

  struct Shared {
    alignas(uint4) Run<Value> sums[kMostThreads];
  };

  Call call;
  int64_t items;
  // Slices times runs are the threads of a block. Neighbouring threads have neighbouring runs.
  int slices, runs;
  // A slice adds up so many terms at a time, and then those sums: about the root of its share.
  int chain;

  static int launch(const TcHeader& header, const Call& call, int64_t items) {
    int slices = 1;
    while (slices < kMostSlices && slices * kTermsInFlight < call.terms) slices *= 2;
    int chain = 4 * kTermsInFlight;
    while (int64_t{slices} * chain * chain < call.terms) chain *= 2;
    const Reduce work{call, items, slices, kMostThreads / slices, chain};
    return launch_blocks(header, work, ceil_div(items, work.runs));
  }

  __device__ void operator()(int64_t block, unsigned thread, Shared& shared) const {
    const int slice = thread / runs;
    const int64_t item = block * runs + thread % runs;
    const int64_t terms = item < items ? ceil_div(call.terms - slice, slices) : 0;
    Run<Value> sum;
    // A gate's second product goes first, and waits in the first slice's shared memory.
#pragma unroll 1
    for (int product = Graph::kProducts - 1; product >= 0; --product) {
      sum = of_slice(call.products[product], item, slice, terms);
      add_slices(sum, thread, shared);
      if (product && slice == 0) shared.sums[thread] = sum;
    }
    if (slice != 0 || item >= items) return;
    const Run<Value> products[] = {sum, Graph::kProducts > 1 ? shared.sums[thread] : sum};
    const Place place = call.place_of(item);
    typename Graph::template Strip<Value> strip;
    Graph::apply(call, place, products, strip);
    strip.store(call, place);
  }

  __device__ __forceinline__ Run<Value> of_slice(const TcMatrix& matrix, int64_t item, int slice,
                                                 int64_t terms) const {
    const Place place = call.place_of(item);
    const int size = element_bytes(matrix.dtype);
    const int64_t stride = slices * call.term_stride;
    const int64_t first = place.in<char>(matrix) - static_cast<char*>(matrix.data);
    TcMatrix rest{static_cast<char*>(matrix.data) + (first + slice * call.term_stride) * size};
    rest.column_stride = matrix.column_stride;
    rest.dtype = matrix.dtype;
    const Place start{0, 0, 0, place.columns_left};
    const bool is_maximum = call.takes_maximum;
    auto sum = Run<Value>::empty(is_maximum);
#pragma unroll 1
    for (; terms > 0; terms -= chain) {
      const int count = terms < chain ? terms : chain;
      const auto run =
          Run<Value>::template load<kTermsInFlight>(rest, start, count, stride, is_maximum);
      sum.merge(run.values, is_maximum);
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
      if (thread < half) sum.merge(shared.sums[thread + half].values, call.takes_maximum);
    }
  }
};

template <class Value>
bool computes_with(const TcMatrix& matrix) {
  bool found = false;
  with_type<Value>(matrix.dtype, [&](auto) { found = true; });
  return found;
}

template <class Graph, class Value>
int finish_as(const TcFinishArgs& args) {
  using Scalar = std::conditional_t<std::is_integral_v<Value>, int64_t, Value>;
  const TcEpilogue& epilogue = args.epilogue;
  const int strip_rows = Graph::kRowVectors && args.strip_rows > 1 ? args.strip_rows : 1;
  FinishCall<Value, Graph::kPorts> call{args.m, args.n, args.terms, args.term_stride,
                                        args.takes_maximum, strip_rows, epilogue.activation,
                                        Value(Scalar(epilogue.alpha)), Value(Scalar(epilogue.beta)),
                                        {args.product, args.product_up}};
  call.strips = ceil_div(args.m, strip_rows);
  Graph::gather(epilogue, call.ports);

  if (args.product_up.data != nullptr && !computes_with<Value>(args.product_up)) return TC_REFUSED;
  for (int i = 0; i < Graph::kPorts; ++i) {
    const TcMatrix& port = call.ports[i];
    const bool saturates =
        std::is_same_v<Value, float> && Graph::kBytePorts >> i & 1 && is_rounded_type(port.dtype);
    const bool is_known = Graph::kIndexPorts >> i & 1 || saturates || computes_with<Value>(port);
    if (port.data != nullptr && !is_known) return TC_REFUSED;
  }
  if (std::is_integral_v<Value> && epilogue.activation > TC_RELU) return TC_REFUSED;

  // With fewer terms than this, one thread's walk over the terms is no slower than a block's.
  constexpr int64_t kManyTerms = 8;
  const int64_t items = args.batch * call.strips * ceil_div(args.n, Run<Value>::kLength);
  if constexpr (Graph::kProducts > 0) {
    if (args.terms > kManyTerms && strip_rows == 1) {
      return Reduce<Graph, Value>::launch(args.header, call, items);
    }
  }
  return launch_items(args.header, Finish<Graph, Value>{call}, items);
}

// Runs with the first Value type that can compute with the product's dtype.
template <class Graph, class Value, class... Others>
int finish(const TcFinishArgs& args) {
  if (computes_with<Value>(args.product)) return finish_as<Graph, Value>(args);
  if constexpr (sizeof...(Others) > 0) return finish<Graph, Others...>(args);
  return TC_REFUSED;
}

// The scalars are real and there is no activation, so each part of a number is finished alone:
// all at once as twice the columns where those are contiguous, or else in two passes.
template <class Linear, class Real>
int finish_parts(TcFinishArgs args, TcDType real_type) {
  TcEpilogue& e = args.epilogue;
  if (e.activation != TC_IDENTITY) return TC_REFUSED;
  const int complex_type = args.product.dtype;
  TcMatrix* const matrices[] = {&args.product, &e.bias, &e.c, &e.out, &e.ports[0]};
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
  const int status = finish_as<Linear, Real>(args);
  if (is_contiguous || status != TC_SUCCESS) return status;
  for (TcMatrix* matrix : matrices) {
    if (matrix->data != nullptr) matrix->data = static_cast<Real*>(matrix->data) + 1;
  }
  return finish_as<Linear, Real>(args);
}

template <class Linear>
int finish_linear(const TcFinishArgs& args) {
  if (args.product.dtype == TC_C64) return finish_parts<Linear, float>(args, TC_F32);
  if (args.product.dtype == TC_C128) return finish_parts<Linear, double>(args, TC_F64);
  return finish<Linear, float, double, uint32_t>(args);
}

}  // namespace tc
