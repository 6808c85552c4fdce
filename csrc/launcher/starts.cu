// Gathers a chunk of a loss's rows, and finds each target's score, a warp to a row.
#include "launcher/runs.cuh"
#include "launcher/support_abi.h"
#include "launcher/warps.cuh"

namespace tc {

struct Starts {
  static constexpr int kMostThreads = 128, kBlocksPerSm = 8, kRows = kMostThreads / kWarp;
  static constexpr int kLength = Run<float>::kLength, kStep = kWarp * kLength;

  struct Shared {};

  TcStartsArgs args;

  __device__ void operator()(int64_t block, unsigned thread, Shared&) const {
    const int64_t row = block * kRows + thread / kWarp, first = thread % kWarp * kLength;
    if (row >= args.m) return;
    const int64_t from = element<int64_t>(args.order, row);
    const int64_t target = element<int32_t>(args.target, row);
    const bool counts = 0 <= from && from < args.tokens;
    const bool has_target = 0 <= target && target < args.classes;
    float dot = 0;
    for (int64_t column = first; column < args.k; column += kStep) {
      const int64_t left = args.k - column;
      const auto x = Run<float>::load(args.x, {0, from, column, left}, counts);
      const auto weight = Run<float>::load(args.weight, {0, target, column, left}, has_target);
#pragma unroll
      for (int i = 0; i < kLength; ++i) dot += has_target ? x.values[i] * weight.values[i] : 0;
      x.store(args.rows, {0, row, column, left});
    }
    float own = warp_sum(dot);
    if (args.bias.data && has_target) own += float(element<__nv_bfloat16>(args.bias, target));
    if (args.gain.data) own = std::tanh(own * element<float>(args.gain, 0));
    if (first == 0) {
      element<float>(args.own, row) = own;
      element<float>(args.shift, row) = counts ? own * element<float>(args.scale, 0) : INFINITY;
    }
    if (counts) return;
    for (int64_t column = first; column < args.n; column += kStep) {
      Run<float>{}.store(args.terms, {0, row, column, args.n - column});
    }
  }
};

static int starts(const TcStartsArgs& args) {
  if (args.x.dtype != TC_BF16 || args.order.dtype != TC_S64) return TC_REFUSED;
  return launch_blocks(args.header, Starts{args}, ceil_div(args.m, Starts::kRows));
}

}  // namespace tc

TC_DEFINE_ENTRY(starts, tc::starts)
