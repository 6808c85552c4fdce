// Quantizes the tiles of a source's outputs, each straight, transposed or both, from one read.
// Scales that span tiles take a pass before that, which leaves partial maxima.
#pragma once

#include "launcher/quantize_sources.cuh"
#include "launcher/quantize_tiles.cuh"

namespace tc {

// What both passes know of a source's tiles.
template <class Source>
struct OperandTiles {
  using T = typename Source::Element;
  using Patches = Strip<T>[Source::kOutputs][kStripLength];
  static constexpr int kMostThreads = kTileThreads;
  static constexpr int kOutputs = Source::kOutputs;
  // The outputs that may have a straight form.
  static constexpr int kHalves = std::min(kOutputs, 2);

  TcOperandsArgs args;
  Tiling tiling;

  static __device__ __forceinline__ StripPlaces places_of(const TilePlace& tile, Seat seat) {
    return {tile.first_row() + seat.down * kStripLength,
            tile.first_column() + seat.across * kStripLength, 1, 0};
  }

  template <bool kIsLastRead>
  __device__ __forceinline__ void load(Patches& patches, const TilePlace& tile, Seat seat) const {
    Source::template load<kIsLastRead>(args, places_of(tile, seat),
                                       strip_lengths(seat, tile.rows, tile.columns), patches);
  }

  __device__ __forceinline__ const TcQuantized& result(int output, bool is_transposed) const {
    return is_transposed ? args.outputs[output].transposed : args.outputs[output].straight;
  }

  // The partial maximum with this number, of the tile's first row or column.
  __device__ __forceinline__ T* partials(int output, bool is_transposed, unsigned number,
                                         const TilePlace& tile) const {
    const int64_t tiles = is_transposed ? number * tiling.across + tile.across
                                        : number * tiling.down + tile.down;
    return static_cast<T*>(result(output, is_transposed).maxima) + tiles * kTileEdge;
  }
};

// With P partials for each column and Q for each row, block (p, q) takes every Pth tile down and
// every Qth across. It alone writes partial p of their columns and partial q of their rows, so none
// needs zeroing or an atomic. All blocks go up from the last rows together, and so end where the
// next pass starts.
template <class Source>
struct FindPartialMaxima : OperandTiles<Source> {
  using Base = OperandTiles<Source>;
  using Base::args, Base::kHalves, Base::kOutputs, Base::tiling;
  using T = typename Base::T;
  // So that the planner's 512 blocks or so make whole waves.
  static constexpr int kBlocksPerSm = (Source::kComputes ? 4 : 8) / sizeof(T);

  struct Shared {
    LineMaxima of_rows, of_columns[kOutputs];
  };

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    if constexpr (kTrainsInFp8) {
      const unsigned p = block / args.row_partials, q = block % args.row_partials;
      for (unsigned up = p; up < tiling.down; up += args.column_partials) {
        for (unsigned across = q; across < tiling.across; across += args.row_partials) {
          const TilePlace tile = tiling.at(tiling.down - 1 - up, across);
          find(tile, Seat(thread), shared);
          if (thread < kTileEdge) {
            keep<1>(tile, false, q, across == q, thread, &shared.of_rows);
          } else {
            keep<kOutputs>(tile, true, p, up == p, thread - kTileEdge, shared.of_columns);
          }
        }
      }
    }
  }

 private:
  __device__ __forceinline__ void find(const TilePlace& tile, Seat seat, Shared& shared) const {
    typename Base::Patches patches;
    this->template load<false>(patches, tile, seat);
    // The last tile's maxima may still be being read.
    __syncthreads();
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      if (this->result(o, true).maxima) shared.of_columns[o].add(patches[o], seat, TC_TILE_COLUMN);
    }
    if (kHalves > 1 && this->result(1, false).maxima) {
#pragma unroll
      for (int i = 0; i < kStripLength; ++i) {
        patches[0][i] = patches[0][i].widest(patches[kHalves - 1][i]);
      }
    }
    if (this->result(0, false).maxima) shared.of_rows.add(patches[0], seat, TC_TILE_ROW);
    __syncthreads();
  }

  // Raises one line's partial in each of so many outputs. All loads come first, to wait together.
  template <int kCount>
  __device__ __forceinline__ void keep(const TilePlace& tile, bool is_transposed, unsigned number,
                                       bool is_first, unsigned line,
                                       const LineMaxima* maxima) const {
    const auto partial = [&](int o) {
      return this->partials(o, is_transposed, number, tile) + line;
    };
    T earlier[kCount] = {};
#pragma unroll
    for (int o = 0; o < kCount; ++o) {
      if (!is_first && this->result(o, is_transposed).maxima) earlier[o] = *partial(o);
    }
#pragma unroll
    for (int o = 0; o < kCount; ++o) {
      if (!this->result(o, is_transposed).maxima) continue;
      const Magnitude found = maxima[o].of_line(line);
      const Magnitude before = bit_cast<Magnitude>(static_cast<float>(earlier[o])) & INT32_MAX;
      *partial(o) = static_cast<T>(bit_cast<float>(larger(found, before)));
    }
  }
};

template <class Source>
struct QuantizeOperandTiles : OperandTiles<Source> {
  using Base = OperandTiles<Source>;
  using Base::args, Base::kHalves, Base::kOutputs, Base::tiling;
  using T = typename Base::T;
  // In 16 bits each input takes 32 registers, of 64, 80 or 128.
  static constexpr int kBlocksPerSm = (5 - Source::kInputs) * 2 / sizeof(T);

  struct Shared {
    // The reciprocal of each line's scale. Here and in `maxima`, `slot` gives each form's place.
    alignas(uint4) float factors[kOutputs + kHalves][kTileEdge];
    union {
      LineMaxima maxima[kOutputs + kHalves];
      // Outputs take turns, so that one barrier each is enough.
      TurnedTile turned[kHalves];
    };
  };

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    if constexpr (kTrainsInFp8) {
      const TilePlace tile = tiling.locate(block);
      const Seat seat(thread);
      const bool spans_tiles = args.row_partials > 0;
      // Three patches leave no registers for the partials, which then go first.
      if (kOutputs > 1 && spans_tiles) read_partials(tile, seat, shared);
      typename Base::Patches patches;
      this->template load<true>(patches, tile, seat);
      if (kOutputs == 1 && spans_tiles) read_partials(tile, seat, shared);
      if (!spans_tiles) find_maxima(patches, seat, shared);
      __syncthreads();
#pragma unroll 1
      for (int o = 0; o < kOutputs; ++o) {
        find_scale(tile, o, thread >= kTileEdge, thread % kTileEdge, shared);
      }
      __syncthreads();
      // The last output has the fewest forms, so it frees its registers soonest.
#pragma unroll
      for (int o = kOutputs - 1; o >= 0; --o) write(patches[o], o, tile, seat, shared);
    }
  }

 private:
  static __device__ __forceinline__ int slot(int output, bool is_transposed) {
    return is_transposed ? output : kOutputs + output;
  }

  __device__ __forceinline__ void find_maxima(const typename Base::Patches& patches, Seat seat,
                                              Shared& shared) const {
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
#pragma unroll
      for (int is_transposed = o >= kHalves; is_transposed < 2; ++is_transposed) {
        const TcQuantized& result = this->result(o, is_transposed);
        if (!result.scales.data) continue;
        // Only weights have square blocks.
        const bool is_square = !Source::kComputes && result.sharing == TC_TILE;
        const int sharing = is_square ? TC_TILE : is_transposed ? TC_TILE_COLUMN : TC_TILE_ROW;
        shared.maxima[slot(o, is_transposed)].add(patches[o], seat, sharing);
      }
    }
  }

  // A thread reads those of eight lines, from every sixteenth partial.
  __device__ __forceinline__ void read_partials(const TilePlace& tile, Seat seat,
                                                Shared& shared) const {
    constexpr int kEach = TC_MOST_PARTIAL_MAXIMA / kPatchesAcross;
    // By slot: the columns of each output, and then the rows, which the halves share.
    Strip<T> strips[kOutputs + 1][kEach] = {};
#pragma unroll
    for (int s = 0; s <= kOutputs; ++s) {
      const bool is_transposed = s < kOutputs;
      const unsigned count = is_transposed ? args.column_partials : args.row_partials;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const unsigned number = seat.down + i * kPatchesAcross;
        if (number >= count || !this->result(s % kOutputs, is_transposed).maxima) continue;
        const T* first = this->partials(s % kOutputs, is_transposed, number, tile);
        strips[s][i] = load_whole<false>(first + seat.across * kStripLength);
      }
    }
#pragma unroll
    for (int s = 0; s <= kOutputs; ++s) shared.maxima[s].add_found(widest_of(strips[s]), seat);
  }

  __device__ __forceinline__ void find_scale(const TilePlace& tile, int output, bool is_transposed,
                                             unsigned number, Shared& shared) const {
    const TcQuantized& result = this->result(output, is_transposed);
    if (!result.scales.data) return;
    const int owner = result.maxima && !is_transposed ? 0 : output;
    const float scale =
        scale_for(TC_E4M3, shared.maxima[slot(owner, is_transposed)].of_line(number));
    shared.factors[slot(output, is_transposed)][number] = 1 / scale;
    // Of the lines that share a scale, the first writes it. `Line` would take more registers.
    const bool is_square = result.sharing == TC_TILE;
    const unsigned tiles_before = is_transposed ? tile.down : tile.across;
    const int lines = is_square ? 1 : is_transposed ? tile.columns : tile.rows;
    if (number >= lines || (result.maxima && tiles_before > 0)) return;
    const StripPlaces place{is_square || is_transposed ? tile.down : tile.first_row() + number,
                            is_square || !is_transposed ? tile.across
                                                        : tile.first_column() + number};
    *place.first<float>(result.scales) = scale;
  }

  __device__ __forceinline__ void write(const Strip<T> (&patch)[kStripLength], int output,
                                        const TilePlace& tile, Seat seat, Shared& shared) const {
    const TcForms& forms = args.outputs[output];
    TurnedTile& turned = shared.turned[output % kHalves];
    float factors[kStripLength];
    const auto read_factors = [&](bool is_transposed, unsigned first_patch) {
      const float* first = &shared.factors[slot(output, is_transposed)][first_patch * kStripLength];
      memcpy(factors, __builtin_assume_aligned(first, sizeof(uint4)), sizeof factors);
    };
    uint2 strips[kStripLength];
    if (forms.transposed.scales.data) {
      read_factors(true, seat.across);
      round_strips<TC_E4M3>(strips, [&](int i, int j) { return patch[j][i] * factors[i]; });
      turned.put(strips, seat);
    }
    if (Source::kComputes && output < kHalves) {
      this->places_of(tile, seat)
          .store(patch, forms.wide, strip_lengths(seat, tile.rows, tile.columns));
    }
    if (output < kHalves && forms.straight.scales.data) {
      read_factors(false, seat.down);
      round_strips<TC_E4M3>(strips, [&](int i, int j) { return patch[i][j] * factors[i]; });
      store_patch<false>(strips, forms.straight.values, tile, seat);
    }
    if (!tiling.transposes) return;
    __syncthreads();
    if (forms.transposed.scales.data) {
      turned.get(strips, seat);
      store_patch<true>(strips, forms.transposed.values, tile, seat);
    }
  }
};

}  // namespace tc
