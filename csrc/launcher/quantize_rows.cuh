// Quantizes rows that each have one scale. A block holds a whole row in its registers.
#pragma once

#include <algorithm>

#include "launcher/rounding.cuh"
#include "launcher/support_abi.h"
#include "launcher/warps.cuh"

namespace tc {

template <class T>
struct QuantizeRows {
  static constexpr int kMostThreads = 1024;
  static constexpr int kBlocksPerSm = 1;
  // The strips that one thread holds, in 32 registers.
  static constexpr int kStrips = 128 / sizeof(Strip<T>);

  struct Shared {
    Magnitude of_warp[kMostThreads / kWarp];
  };

  TcMatrix source;
  TcQuantized result;
  int64_t m;
  int n, threads;

  static int launch(const TcQuantizeArgs& args) {
    // Few rows are spread over more threads, since then only the latency counts.
    constexpr int64_t kThreadsToFillGpu = 1 << 16;
    const int64_t strips = ceil_div(args.n, kStripLength), needed = ceil_div(strips, kStrips);
    if (needed > kMostThreads || args.transposed.scales.data != nullptr) return TC_REFUSED;
    const int64_t spread =
        std::min<int64_t>({strips, kMostThreads / 2, kThreadsToFillGpu / (args.m + 1)});
    const int threads = ceil_div(std::max<int64_t>({needed, spread, 1}), kWarp) * kWarp;
    const QuantizeRows work{args.source, args.straight, args.m, static_cast<int>(args.n), threads};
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

    Strip<T> widest = strips[0];
#pragma unroll
    for (int i = 1; i < kStrips; ++i) widest = widest.widest(strips[i]);
    const Magnitude of_warp = Largest::of_warp(widest.maximum());
    const int lane = thread % kWarp;
    if (lane == 0) shared.of_warp[thread / kWarp] = of_warp;
    __syncthreads();
    const int dtype = result.values.dtype;
    const Magnitude of_other = lane * kWarp < threads ? shared.of_warp[lane] : 0;
    const float scale = scale_for(dtype, Largest::of_warp(of_other)), factor = 1 / scale;
    auto* scales = static_cast<float*>(result.scales.data);
    if (thread == 0) scales[row * result.scales.row_stride] = scale;

    uint2 bytes[kStrips];
    round_strips(bytes, dtype, [&](int i, int j) { return strips[i][j] * factor; });
    auto* values = static_cast<uint8_t*>(result.values.data);
    store_strips(bytes, values + row * result.values.row_stride + column, step, length);
  }
};

}  // namespace tc
