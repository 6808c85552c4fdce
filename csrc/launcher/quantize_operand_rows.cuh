// Quantizes a source's rows, which each have one scale. A block holds a whole row in its registers.
// The gradients of a gate and of up are the two halves of one row.
#pragma once

#include "launcher/quantize_rows.cuh"
#include "launcher/quantize_sources.cuh"

namespace tc {

template <class Source>
struct QuantizeOperandRows {
  using T = typename Source::Element;
  using Shared = RowMaximum;
  static constexpr int kMostThreads = kMostRowThreads;
  static constexpr int kBlocksPerSm = 1;
  // The strips that one thread holds of each input, in at most 32 registers for all.
  static constexpr int kStrips = QuantizeRows<T>::kStrips >> (Source::kInputs - 1);
  static constexpr int kHalves = std::min(Source::kOutputs, 2);

  TcOperandsArgs args;
  int threads;

  static int launch(const TcOperandsArgs& args) {
    const int64_t threads = threads_for_rows(args.m, args.n, kStrips);
    if (threads > kMostThreads) return TC_REFUSED;
    return launch_blocks(args.header, QuantizeOperandRows{args, int(threads)}, args.m, threads);
  }

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    if constexpr (kTrainsInFp8) {
      // The last rows are the likeliest to be still in L2.
      const int column = thread * kStripLength, left = int(args.n) - column;
      const StripPlaces places{args.m - 1 - block, column, 0, threads * kStripLength};
      const auto length = [&](int i) { return left - i * places.along; };
      Strip<T> strips[Source::kOutputs][kStrips];
      Source::template load<true>(args, places, length, strips);

      const bool has_second = kHalves > 1 && args.outputs[1].straight.scales.data;
      Strip<T> widest = widest_of(strips[0]);
      if (has_second) widest = widest.widest(widest_of(strips[kHalves - 1]));
      const float scale = scale_for(TC_E4M3, shared.join(widest.maximum(), thread, threads));
      const float factor = 1 / scale;
      if (thread == 0) *places.first<float>(args.outputs[0].straight.scales) = scale;

#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        if (half && !has_second) break;
        const TcForms& forms = args.outputs[half];
        if constexpr (Source::kComputes) places.store(strips[half], forms.wide, length);
        uint2 bytes[kStrips];
        round_strips<TC_E4M3>(bytes, [&](int i, int j) { return strips[half][i][j] * factor; });
        store_strips(bytes, places.first<uint8_t>(forms.straight.values), places.along, length);
      }
    }
  }
};

}  // namespace tc
