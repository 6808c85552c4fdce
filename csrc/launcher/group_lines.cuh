// Quantizes groups with a scale for each whole row, or each column of a group, in one launch.
// A line's threads hold as much of it as their registers take, and read the rest again from L2.
// A matrix's rows and then its columns go to neighbouring blocks, so memory is read only once.
#pragma once

#include "launcher/group_tiles.cuh"

namespace tc {

template <class T>
struct QuantizeGroupLines {
  static constexpr int kMostThreads = 512, kBlocksPerSm = 4 / sizeof(T);
  // A block takes a panel of columns, a chunk of rows at a time. Each thread has a patch of 8 x 8.
  static constexpr int kPanel = 32, kPatchesInPanel = kPanel / kStripLength;
  static constexpr int kChunk = kMostThreads / kPatchesInPanel * kStripLength;
  // All groups gather from one source, so they go through it together, this many panels at a time.
  static constexpr unsigned kBand = 8;

  struct Shared {
    Magnitude of_warps[kMostThreads / kWarp][kPanel];
    alignas(uint4) float factors[kPanel];
  };

  TcQuantizeGroupsArgs args;
  bool is_packed;
  // The threads of a row, and the blocks of a group that take rows and panels.
  unsigned lanes, row_blocks, panels;

  static int launch(const TcQuantizeGroupsArgs& args, bool is_packed) {
    const bool has_rows = args.straight.scales.data, is_ragged = args.offs.data;
    if (has_rows && is_ragged) return TC_REFUSED;
    unsigned lanes = kStripLength;
    while (lanes < kWarp && lanes * kStripLength * kStripLength < args.n) lanes *= 2;
    const unsigned row_blocks = has_rows ? ceil_div(args.m, kMostThreads / lanes) : 0;
    const unsigned panels = args.transposed.scales.data ? ceil_div(args.n, kPanel) : 0;
    const int64_t blocks = is_ragged ? (args.groups + 1) * ceil_div(panels, kBand) * kBand
                                     : args.groups * (row_blocks + panels);
    const QuantizeGroupLines work{args, is_packed, lanes, row_blocks, panels};
    return launch_blocks(args.header, work, blocks);
  }

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    if constexpr (kTrainsInFp8) {
      Panel panel;
      if (args.offs.data) {
        const unsigned groups = args.groups + 1, group = block / kBand % groups;
        const uint4 entry = *reinterpret_cast<const uint4*>(args.table + group);
        panel = {group, block / kBand / groups * kBand + block % kBand, int(entry.y),
                 int(entry.z - entry.y), int(entry.w) * kTileEdge, int(entry.x) * kTileEdge};
        if (panel.number >= panels) return;
      } else {
        const unsigned group = block / (row_blocks + panels), part = block % (row_blocks + panels);
        if (part < row_blocks) return quantize_row(group, part * kMostThreads + thread);
        panel = {group, part - row_blocks, 0, int(args.m), 0, int(args.m)};
      }
      quantize_columns(panel, thread, shared);
    }
  }

 private:
  struct Panel {
    unsigned group, number;
    // As for a GroupTile.
    int row, rows, turned_row, turned_rows;
  };

  __device__ __forceinline__ void quantize_row(unsigned group, unsigned worker) const {
    const int row = worker / lanes, n = row < args.m ? args.n : 0;
    const int step = lanes * kStripLength, chunk = step * kStripLength;
    const int first = worker % lanes * kStripLength, last = first + (args.n - 1) / chunk * chunk;
    const TcMatrix& source = args.source;
    Strip<T> strips[kStripLength], widest{};
    const auto lengths = [&](int column) { return [=](int i) { return n - column - i * step; }; };
    const auto load = [&](int column) {
      load_strips<false>(strips, Place{group, row, column}.in<const T>(source),
                         step * source.column_stride, source.column_stride, lengths(column));
    };
#pragma unroll 1
    for (int column = last; column >= 0; column -= chunk) {
      load(column);
      widest = widest.widest(widest_of(strips));
    }
    Magnitude maximum = widest.maximum();
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      maximum = larger(maximum, exchanged(maximum, distance));
    }
    const float scale = scale_for(TC_E4M3, maximum), factor = 1 / scale;
    if (first == 0 && n) *Place{group, row}.in<float>(args.straight.scales) = scale;
#pragma unroll 1
    for (int column = first; column < n; column += chunk) {
      if (column != first) load(column);
      uint2 bytes[kStripLength];
      round_strips<TC_E4M3>(bytes, [&](int i, int j) { return strips[i][j] * factor; });
      store_bytes(bytes, Place{group, row, column}.in<uint8_t>(args.straight.values), step,
                  unsigned(n - column + step - 1) / step);
    }
  }

  __device__ __forceinline__ void quantize_columns(const Panel& panel, unsigned thread,
                                                   Shared& shared) const {
    const int first = thread / kPatchesInPanel * kStripLength;
    const int across = thread % kPatchesInPanel * kStripLength;
    const int column = panel.number * kPanel + across, rows = column < args.n ? panel.rows : 0;
    Strip<T> patch[kStripLength], widest{};
    const auto load = [&](int down) {
      load_patch(patch, args, is_packed, panel.group, panel.row + down, column, rows - down);
    };
    // Upward, so that the chunk that stays is a whole one.
#pragma unroll 1
    for (int down = first + (panel.rows - 1) / kChunk * kChunk; down >= 0; down -= kChunk) {
      load(down);
      widest = widest.widest(widest_of(patch));
    }
    find_factors(widest, panel, thread, shared);
    if (column >= args.n) return;
    const TcMatrix& values = args.transposed.values;
#pragma unroll 1
    for (int down = first; down < panel.turned_rows; down += kChunk) {
      if (down != first) load(down);
      uint2 bytes[kStripLength];
      round_strips<TC_E4M3>(bytes,
                            [&](int i, int j) { return patch[j][i] * shared.factors[across + i]; });
      store_bytes(bytes, Place{panel.group, panel.turned_row + down, column}.in<uint8_t>(values),
                  values.column_stride, kStripLength);
    }
  }

  __device__ __forceinline__ void find_factors(Strip<T> widest, const Panel& panel, unsigned thread,
                                               Shared& shared) const {
#pragma unroll
    for (int distance = kPatchesInPanel; distance < kWarp; distance *= 2) {
#pragma unroll
      for (Word<T>& word : widest.words) word = word.widest({exchanged(word.bits, distance)});
    }
    if (const unsigned lane = thread % kWarp; lane < kPatchesInPanel) {
#pragma unroll
      for (int i = 0; i < kStripLength; ++i) {
        shared.of_warps[thread / kWarp][lane * kStripLength + i] = widest.magnitude(i);
      }
    }
    __syncthreads();
    if (thread < kPanel) {
      Magnitude maximum = 0;
#pragma unroll
      for (const auto& of_warp : shared.of_warps) maximum = larger(maximum, of_warp[thread]);
      const float scale = scale_for(TC_E4M3, maximum);
      const int64_t column = panel.number * kPanel + thread;
      shared.factors[thread] = 1 / scale;
      if (panel.group < args.groups && column < args.n) {
        *Place{panel.group, 0, column}.in<float>(args.transposed.scales) = scale;
      }
    }
    __syncthreads();
  }
};

}  // namespace tc
