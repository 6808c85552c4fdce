// Sums rows that are picked by index. One thread adds all the terms of an element, in order.
#include "launcher/rows.cuh"

namespace tc {

template <class T>
struct Combine {
  static constexpr int kStrips = Comb<T>::kStrips;

  TcCombineArgs args;
  // The threads of a row.
  int64_t span;

  static int launch(const TcCombineArgs& args) {
    const int64_t span = ceil_div(args.n, kStrips * kStripLength);
    return launch_items(args.header, Combine{args, span}, args.m * span);
  }

  __device__ void operator()(int64_t item) const {
    const Comb<T> comb{peel(item, span) * kStripLength, span * kStripLength, args.n};
    const int64_t row = item;
    Run<float> sums[kStrips] = {};
    const int64_t end = bound(row + 1, args.terms);
#pragma unroll 1
    for (int64_t term = bound(row, 0); term < end; ++term) {
      const int64_t from = index_at(args.positions, row, term);
      const float weight = weight_at<T>(args.weights, row, term);
      if (!is_row(from, args.source_rows)) continue;
      Strip<T> strips[kStrips];
      comb.template load<false>(strips, args.source, from);
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
#pragma unroll
        for (int j = 0; j < kStripLength; ++j) sums[i].values[j] += weight * strips[i][j];
      }
    }
#pragma unroll
    for (int i = 0; i < kStrips; ++i) comb.store(sums[i], args.out, row, i);
  }

  __device__ int64_t bound(int64_t at, int64_t otherwise) const {
    if (args.bounds.data == nullptr) return otherwise;
    const int64_t given = index_at(args.bounds, 0, at);
    return given < 0 ? 0 : given < args.terms ? given : args.terms;
  }
};

static int combine(const TcCombineArgs& args) {
  if (!holds_indices(args.positions) || (args.bounds.data && !holds_indices(args.bounds)) ||
      !can_weigh(args.weights, args.source) || args.out.dtype != args.source.dtype) {
    return TC_REFUSED;
  }
  int status = TC_REFUSED;
  with_type<float>(args.source.dtype,
                   [&](auto type) { status = Combine<decltype(type)>::launch(args); });
  return status;
}

}  // namespace tc

TC_DEFINE_ENTRY(combine, tc::combine)
