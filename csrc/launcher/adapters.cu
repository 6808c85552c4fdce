// Stacks LoRA's adapters into the two operands of TcAdaptersArgs, or unstacks their gradients.
#include "launcher/runs.cuh"
#include "launcher/support_abi.h"

namespace tc {

// An item is a run of `column`, or after those of `diagonal`. No run lies across two terms.
template <class Value>
struct Adapters {
  using Values = Run<Value>;
  static constexpr int kLength = Values::kLength;

  TcAdaptersArgs args;
  int64_t column_items;

  static int launch(const TcAdaptersArgs& args) {
    const int64_t of_column = args.ranks * ceil_div(args.k, kLength);
    const int64_t items = of_column + args.n * (args.ranks / kLength);
    return launch_items(args.header, Adapters{args, of_column}, items);
  }

  __device__ void operator()(int64_t item) const {
    const bool is_a = item < column_items;
    const int64_t width = is_a ? args.k : args.ranks;
    int64_t row = is_a ? item : item - column_items;
    const int64_t column = peel(row, ceil_div(width, kLength)) * kLength;
    const Place place{0, row, column, width - column};

    int64_t rank = is_a ? row : column;
    int index = 0, term = 0;
    for (; rank >= args.terms * args.adapters[index].rank; ++index) {
      rank -= args.terms * args.adapters[index].rank;
    }
    const TcAdapter& adapter = args.adapters[index];
    for (; rank >= adapter.rank; ++term) rank -= adapter.rank;

    const int64_t feature = row - adapter.start;
    const bool is_inside = is_a || (feature >= 0 && feature < adapter.features);
    const Place own_place{0, is_a ? rank : feature, is_a ? column : rank, place.columns_left};
    const TcMatrix& whole = is_a ? args.column : args.diagonal;
    const TcMatrix& own = is_a ? adapter.a : adapter.b;

    if (!args.is_backward) {
      Values run = is_inside ? Values::load(own, own_place) : Values{};
      if (term == TC_LOWEST || term == (is_a ? TC_LOW_OF_A : TC_LOW_OF_B)) keep_remainder(run);
      if (term == TC_LOWEST) keep_remainder(run);
      run.store(whole, place);
    } else if (is_inside && term == 0) {
      // Each term of the other factor gave a part of the gradient.
      const int64_t low = is_a ? TC_LOW_OF_B * whole.row_stride : TC_LOW_OF_A * whole.column_stride;
      Values sum = Values::load(whole, place, args.terms == 1 ? 1 : 2, adapter.rank * low);
      if (args.terms == TC_EXACT_TERMS) {
        Place lowest = place;
        (is_a ? lowest.row : lowest.column) += TC_LOWEST * adapter.rank;
        sum.add(Values::load(whole, lowest).values);
      }
      sum.store(own, own_place);
    }
  }
};

static int adapters(const TcAdaptersArgs& args) {
  int64_t ranks = 0;
  for (const TcAdapter& adapter : args.adapters) {
    if (adapter.rank < 0 || adapter.rank % TC_RANK_STEP != 0) return TC_REFUSED;
    ranks += args.terms * adapter.rank;
  }
  const bool is_split = args.terms == TC_SPLIT_TERMS || args.terms == TC_EXACT_TERMS;
  if (ranks != args.ranks || (args.terms != 1 && !is_split)) return TC_REFUSED;
  const bool is_double = args.column.dtype == TC_F64 || args.diagonal.dtype == TC_F64;
  return is_double ? Adapters<double>::launch(args) : Adapters<float>::launch(args);
}

}  // namespace tc

TC_DEFINE_ENTRY(adapters, tc::adapters)
