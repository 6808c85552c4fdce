// Moves the rows of a loss that count to the front. One block scans them all.
#include "launcher/runs.cuh"
#include "launcher/support_abi.h"
#include "launcher/warps.cuh"

namespace tc {

struct Order {
  static constexpr int kMostThreads = 1024, kBlocksPerSm = 1;

  using Shared = Scan<kMostThreads>;

  TcOrderArgs args;

  __device__ void operator()(int64_t, unsigned thread, Shared& shared) const {
    int64_t count = 0;
    bool has_stray = false;
    for (int64_t start = 0; start < args.m; start += kMostThreads) {
      const int64_t row = start + thread;
      const int64_t target = row < args.m ? element<int64_t>(args.target, row) : 0;
      const bool is_used = row < args.m && !(args.has_ignore_index && target == args.ignore_index);
      const bool is_class = 0 <= target && target < args.classes;
      has_stray |= is_used && !is_class;
      const bool counts =
          is_used && is_class && (!args.is_wanted.data || element<uint8_t>(args.is_wanted, row));
      block_scan<Sum>(counts, thread, shared.running, shared.of_warps);
      const int64_t place = count + shared.running[thread] - 1;
      // The next scan writes `running` only after its first barrier.
      count += shared.running[kMostThreads - 1];
      if (!counts) continue;
      const int64_t column = target - args.first_class;
      element<int64_t>(args.order, place) = row;
      const bool is_own = 0 <= column && column < args.own_classes;
      element<int32_t>(args.columns, place) = is_own ? column : -1;
    }
    for (int64_t place = thread; place < args.m; place += kMostThreads) {
      element<int32_t>(args.limits, place) = place < count ? count - place : 0;
      if (place < count) continue;
      element<int64_t>(args.order, place) = args.m;
      element<int32_t>(args.columns, place) = -1;
    }
    block_scan<Largest>(has_stray, thread, shared.running, shared.of_warps);
    if (thread == kMostThreads - 1) element<int32_t>(args.is_in_range, 0) = !shared.running[thread];
  }
};

static int order(const TcOrderArgs& args) {
  if (args.target.dtype != TC_S64 || args.m > INT32_MAX) return TC_REFUSED;
  return launch_blocks(args.header, Order{args}, 1);
}

}  // namespace tc

TC_DEFINE_ENTRY(order, tc::order)
