// The forward gate of FP8 experts: it writes the hidden values in FP8.
#include "launcher/experts_gate.cuh"
#include "launcher/group_tiles.cuh"

namespace tc {

// A warp to each row. It goes along a row twice if that has one scale, and then finds it cached.
template <class Gate>
struct QuantizeGate {
  using Values = Strip<GateElement>;
  static constexpr int kMostThreads = 128, kRows = kMostThreads / kWarp, kBlocksPerSm = 10;

  struct Shared {};

  TcQuantizeGateArgs args;
  Gate gates;
  int n;

  __device__ void operator()(unsigned block, unsigned thread, Shared&) const {
    if constexpr (kTrainsInFp8) {
      // The last rows are the likeliest to be still in L2.
      const int64_t row = args.m - 1 - (int64_t{block} * kRows + thread / kWarp);
      if (row >= 0) quantize(row, thread % kWarp);
    }
  }

 private:
  __device__ __forceinline__ void quantize(int64_t row, int lane) const {
    const bool is_whole = args.hidden.sharing == TC_WHOLE_ROW;
    Magnitude of_row = 0;
    if (is_whole) {
      for (int column = lane * kStripLength; column < n; column += kWarp * kStripLength) {
        const Values hidden = gates.forward(load<false>(row, column), load<false>(row, n + column));
        of_row = larger(of_row, hidden.maximum());
      }
      of_row = Largest::of_warp(of_row);
    }
    for (int start = 0; start < n; start += kWarp * kStripLength) {
      const int column = start + lane * kStripLength;
      Values gate{}, up{};
      if (column < n) gate = load<true>(row, column), up = load<true>(row, n + column);
      const Values hidden = gates.forward(gate, up);
      const Place place{0, row, column, n - column};
      store(hidden, is_whole ? of_row : of_block(hidden), place);
    }
  }

  template <bool kIsLastRead>
  __device__ __forceinline__ Values load(int64_t row, int column) const {
    return load_whole<kIsLastRead>(Place{0, row}.in<const GateElement>(args.pre) + column);
  }

  // Sixteen lanes hold 128 columns.
  static __device__ __forceinline__ Magnitude of_block(Values strip) {
    Magnitude maximum = strip.maximum();
#pragma unroll
    for (int distance = kPatchesAcross / 2; distance > 0; distance /= 2) {
      maximum = larger(maximum, exchanged(maximum, distance));
    }
    return maximum;
  }

  __device__ __forceinline__ void store(Values strip, Magnitude maximum, const Place& place) const {
    const TcQuantized& result = args.hidden;
    if (place.columns_left <= 0) return;
    const float scale = scale_for(TC_E4M3, maximum), factor = 1 / scale;
    uint2 bytes[1];
    round_strips<TC_E4M3>(bytes, [&](int, int j) { return strip[j] * factor; });
    const int column = place.column;
    store_aligned(Place{0, place.row}.in<uint8_t>(result.values) + column, bytes[0]);
    if (result.sharing == TC_WHOLE_ROW ? column == 0 : column % kTileEdge == 0) {
      *Place{0, place.row, column / kTileEdge}.in<float>(result.scales) = scale;
    }
  }
};

static int quantize_gate(const TcQuantizeGateArgs& args) {
  if (!is_packed(args.pre, TC_BF16) || args.n % kStripLength || args.n > INT32_MAX / 2) {
    return TC_REFUSED;
  }
  return with_gate(args.activation, [&](auto gates) {
    using Work = QuantizeGate<decltype(gates)>;
    const Work work{args, gates, int(args.n)};
    return launch_blocks(args.header, work, ceil_div(args.m, Work::kRows));
  });
}

}  // namespace tc

TC_DEFINE_ENTRY(quantize_gate, tc::quantize_gate)
