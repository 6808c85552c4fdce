// Scales rows in place. Few blocks walk all the rows, so that factors of 1 cost next to nothing.
#include <algorithm>

#include "launcher/runs.cuh"
#include "launcher/support_abi.h"

namespace tc {

template <class Value>
struct Scale {
  static constexpr int kMostThreads = 128, kBlocksPerSm = 8, kMostBlocks = 4096;

  struct Shared {};

  TcScaleArgs args;
  int64_t blocks;

  static int launch(const TcScaleArgs& args) {
    const int64_t blocks = std::min<int64_t>(args.m, kMostBlocks);
    return launch_blocks(args.header, Scale{args, blocks}, blocks);
  }

  __device__ void operator()(int64_t block, unsigned thread, Shared&) const {
    for (int64_t row = block; row < args.m; row += blocks) {
      const Value factor = *Place{0, 0, row}.in<const Value>(args.factor);
      if (factor != 1) scale_row(args.x, row, args.n, factor, thread, kMostThreads);
    }
  }
};

static int scale(const TcScaleArgs& args) {
  const int dtype = args.x.dtype;
  if (dtype == TC_F64 && args.factor.dtype == TC_F64) return Scale<double>::launch(args);
  const bool is_float = dtype == TC_BF16 || dtype == TC_F16 || dtype == TC_F32;
  return is_float && args.factor.dtype == TC_F32 ? Scale<float>::launch(args) : TC_REFUSED;
}

}  // namespace tc

TC_DEFINE_ENTRY(scale, tc::scale)
