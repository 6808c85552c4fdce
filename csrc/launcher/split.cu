// Splits the FP32 sums of a thin product with split adapters into terms of bf16.
#include "launcher/runs.cuh"
#include "launcher/support_abi.h"

namespace tc {

// An item is a run of one adapter's rank, in all four of its terms.
struct Split {
  using Values = Run<float>;
  static constexpr int kLength = Values::kLength;

  TcSplitArgs args;

  __device__ void operator()(int64_t item) const {
    const int64_t two = args.rank0 + args.rank1;
    int64_t row = item;
    const int64_t index = peel(row, (two + args.rank2) / kLength) * kLength;
    const int64_t before = index < args.rank0 ? 0 : index < two ? args.rank0 : two;
    const int64_t rank = index < args.rank0 ? args.rank0 : index < two ? args.rank1 : args.rank2;
    const auto place = [&](int64_t term) {
      return Place{0, row, TC_EXACT_TERMS * before + term * rank + index - before, kLength};
    };
    const int64_t low = args.is_back ? TC_LOW_OF_B : TC_LOW_OF_A;
    const int64_t second_high = args.is_back ? TC_LOW_OF_A : TC_LOW_OF_B;

    Values run = Values::load(args.sums, place(0), 2, low * rank * args.sums.column_stride);
    run.add(Values::load(args.sums, place(TC_LOWEST)).values);
    run.store_as<__nv_bfloat16>(args.out, place(0));
    run.store_as<__nv_bfloat16>(args.out, place(second_high));
    keep_remainder(run);
    run.store_as<__nv_bfloat16>(args.out, place(low));
    keep_remainder(run);
    run.store_as<__nv_bfloat16>(args.out, place(TC_LOWEST));
  }
};

static int split(const TcSplitArgs& args) {
  for (const int64_t rank : {args.rank0, args.rank1, args.rank2}) {
    if (rank < 0 || rank % TC_RANK_STEP != 0) return TC_REFUSED;
  }
  if (args.sums.dtype != TC_F32 || args.out.dtype != TC_BF16) return TC_REFUSED;
  const int64_t runs = (args.rank0 + args.rank1 + args.rank2) / Split::kLength;
  return launch_items(args.header, Split{args}, args.m * runs);
}

}  // namespace tc

TC_DEFINE_ENTRY(split, tc::split)
