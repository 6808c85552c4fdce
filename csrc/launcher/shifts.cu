// Raises the shifts of the rows whose terms would overflow. One block looks at them all.
#include "launcher/runs.cuh"
#include "launcher/support_abi.h"
#include "launcher/warps.cuh"

namespace tc {

struct Shifts {
  static constexpr int kMostThreads = 1024, kBlocksPerSm = 1;

  using Shared = Scan<kMostThreads>;

  TcShiftsArgs args;

  __device__ void operator()(int64_t, unsigned thread, Shared& shared) const {
    const int64_t limit = element<int32_t>(args.limit, 0);
    const float scale = element<float>(args.scale, 0), highest = args.highest;
    bool has_raised = false;
    for (int64_t row = thread; row < args.m; row += kMostThreads) {
      const float shift = element<float>(args.shift, row);
      const float peak = element<float>(args.best, row) * scale;
      const bool overflows = row < limit && peak - shift > highest;
      const float raised = overflows ? peak : shift;
      element<float>(args.raised, row) = raised;
      element<float>(args.offset, row) = (raised - shift) * float(M_LN2);
      has_raised |= overflows;
    }
    block_scan<Largest>(has_raised ? limit : 0, thread, shared.running, shared.of_warps);
    if (thread == kMostThreads - 1) element<int32_t>(args.raised_limit, 0) = shared.running[thread];
  }
};

static int shifts(const TcShiftsArgs& args) {
  if (args.shift.dtype != TC_F32 || args.m > INT32_MAX) return TC_REFUSED;
  return launch_blocks(args.header, Shifts{args}, 1);
}

}  // namespace tc

TC_DEFINE_ENTRY(shifts, tc::shifts)
