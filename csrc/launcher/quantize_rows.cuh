// Quantizes rows that each have one scale. A block holds a whole row in its registers.
#pragma once

#include <algorithm>

#include "launcher/rounding.cuh"
#include "launcher/support_abi.h"
#include "launcher/warps.cuh"

namespace tc {

constexpr int kMostRowThreads = 1024;

// For m rows of n, of which a thread holds so many strips. Too long a row gives more than the most.
inline int64_t threads_for_rows(int64_t m, int64_t n, int strips_held) {
  // Few rows are spread over more threads, since then only the latency counts.
  constexpr int64_t kThreadsToFillGpu = 1 << 16;
  const int64_t strips = ceil_div(n, kStripLength), needed = ceil_div(strips, strips_held);
  const int64_t spread =
      std::min<int64_t>({strips, kMostRowThreads / 2, kThreadsToFillGpu / (m + 1)});
  return ceil_div(std::max<int64_t>({needed, spread, 1}), kWarp) * kWarp;
}

struct RowMaximum {
  Magnitude of_warp[kMostRowThreads / kWarp];

  // Each of the block's threads brings its own, and gets the row's.
  __device__ __forceinline__ Magnitude join(Magnitude own, unsigned thread, int threads) {
    const Magnitude of_lanes = Largest::of_warp(own);
    const int lane = thread % kWarp;
    if (lane == 0) of_warp[thread / kWarp] = of_lanes;
    __syncthreads();
    return Largest::of_warp(lane * kWarp < threads ? of_warp[lane] : 0);
  }
};

template <class T>
struct QuantizeRows {
  static constexpr int kMostThreads = kMostRowThreads;
  static constexpr int kBlocksPerSm = 1;
  // The strips that one thread holds, in 32 registers.
  static constexpr int kStrips = 128 / sizeof(Strip<T>);

  using Shared = RowMaximum;

  TcMatrix source;
  TcQuantized result;
  int64_t m;
  int n, threads;

  static int launch(const TcQuantizeArgs& args) {
    const int64_t threads = threads_for_rows(args.m, args.n, kStrips);
    if (threads > kMostThreads || args.transposed.scales.data != nullptr) return TC_REFUSED;
    const QuantizeRows work{args.source, args.straight, args.m, int(args.n), int(threads)};
    return launch_blocks(args.header, work, args.m, threads);
  }

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    // The last rows are the likeliest to be still in L2.
    const int64_t row = m - 1 - block;
    const int column = thread * kStripLength, step = threads * kStripLength;
    const auto length = [&](int i) { return n - column - i * step; };
    const T* first = static_cast<const T*>(source.data) + row * source.row_stride +
                     column * source.column_stride;
    Strip<T> strips[kStrips];
    load_strips<true>(strips, first, step * source.column_stride, source.column_stride, length);

    const Magnitude maximum = shared.join(widest_of(strips).maximum(), thread, threads);
    const int dtype = result.values.dtype;
    const float scale = scale_for(dtype, maximum), factor = 1 / scale;
    auto* scales = static_cast<float*>(result.scales.data);
    if (thread == 0) scales[row * result.scales.row_stride] = scale;

    uint2 bytes[kStrips];
    round_strips(bytes, dtype, [&](int i, int j) { return strips[i][j] * factor; });
    auto* values = static_cast<uint8_t*>(result.values.data);
    store_strips(bytes, values + row * result.values.row_stride + column, step, length);
  }
};

}  // namespace tc
