// Quantizes a tile to MX or NVFP4: for the straight result, the transposed one, or both, from one
// read of it. A tile has the rows of one atom of scales, and is as deep as one or two.
#pragma once

#include "launcher/microscaling.cuh"
#include "launcher/tile_maxima.cuh"

namespace tc {

template <class T>
struct QuantizeMicroscaled {
  static constexpr int kMostThreads = kTileThreads;
  static constexpr int kBlocksPerSm = 8 / sizeof(T);
  static constexpr int kMxBlock = 32, kNvfp4Block = 16;
  // An atom has a word of four blocks' scales for each line, and interleaves bands of lines.
  static constexpr int kAtomBlocks = 4, kBandLines = 32;

  // For each block along a line, and each line. Padded, so that blocks start in different banks.
  using Factors = float[kTileEdge / kNvfp4Block][kTileEdge + 4];

  struct Shared {
    alignas(uint4) Factors factors[2];
    union {
      LineMaxima maxima[2];
      // Swizzled: half a warp writes to columns that are a strip's length apart.
      uint2 columns[kTileEdge][kPatchesAcross];
    };
  };

  // A tile in the axes of one result, where blocks run along lines.
  struct Span {
    int64_t down, along;
    int lines, length;
    // The length of the matrix's lines.
    int64_t full_length;
  };

  TileWalk walk;

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    const TcQuantized &straight = walk.args.straight, &transposed = walk.args.transposed;
    const TilePlace tile = walk.locate(block);
    const Seat seat(thread);
    Patch<T> patch;
    patch.template load<true>(walk.args.source, tile, seat);
    if (straight.scales.data) shared.maxima[0].add(patch.rows, seat, TC_TILE_ROW);
    if (transposed.scales.data) shared.maxima[1].add(patch.rows, seat, TC_TILE_COLUMN);
    __syncthreads();
    const unsigned index = thread / kTileEdge, line = thread % kTileEdge;
    if (const TcQuantized& result = walk.result(index); result.scales.data) {
      if (result.scales.dtype == TC_E8M0) {
        find_scales<kMxBlock>(tile, index, line, shared);
      } else {
        find_scales<kNvfp4Block>(tile, index, line, shared);
      }
    }
    __syncthreads();

    uint2 strips[kStripLength];
    if (transposed.scales.data) {
      round(strips, transposed, shared.factors[1], seat.across, seat.down,
            [&](int i, int j) { return patch.rows[j][i]; });
#pragma unroll
      for (int i = 0; i < kStripLength; ++i) {
        shared.columns[seat.across * kStripLength + i][seat.down ^ seat.across] = strips[i];
      }
    }
    if (straight.scales.data) {
      round(strips, straight, shared.factors[0], seat.down, seat.across,
            [&](int i, int j) { return patch.rows[i][j]; });
      store(strips, straight.values, straight.values.row_stride, span_of(tile, 0), seat);
    }
    if (transposed.scales.data) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kStripLength; ++i) {
        strips[i] = shared.columns[seat.down * kStripLength + i][seat.down ^ seat.across];
      }
      store(strips, transposed.values, transposed.values.column_stride, span_of(tile, 1), seat);
    }
  }

 private:
  __device__ __forceinline__ Span span_of(const TilePlace& tile, unsigned index) const {
    if (index) return {tile.across, tile.down, tile.columns, tile.rows, walk.args.m};
    return {tile.down, tile.across, tile.rows, tile.columns, walk.args.n};
  }

  // Those of one line. Lines and blocks outside the matrix are the atom's padding.
  template <int kBlock>
  __device__ __forceinline__ void find_scales(const TilePlace& tile, unsigned index, int line,
                                              Shared& shared) const {
    constexpr int kAtomLength = kAtomBlocks * kBlock, kAtoms = kTileEdge / kAtomLength;
    constexpr int kPatches = kBlock / kStripLength;
    const TcQuantized& result = walk.result(index);
    const Span span = span_of(tile, index);
    const auto* given = static_cast<const float*>(walk.args.global_scale.data);
    const float global_scale = kBlock == kNvfp4Block && given ? *given : 1;
    const int64_t first_atom =
        span.down * ceil_div(span.full_length, kAtomLength) + span.along * kAtoms;
    uint32_t* words = static_cast<uint32_t*>(result.scales.data) + first_atom * kTileEdge +
                      line % kBandLines * (kTileEdge / kBandLines) + line / kBandLines;
#pragma unroll 1
    for (int atom = 0; atom < kAtoms; ++atom) {
      uint32_t word = 0;
#pragma unroll
      for (int byte = 0; byte < kAtomBlocks; ++byte) {
        const int block = atom * kAtomBlocks + byte;
        Magnitude maximum = 0;
#pragma unroll
        for (int i = 0; i < kPatches; ++i) {
          maximum = larger(maximum, shared.maxima[index].of_patch[block * kPatches + i][line]);
        }
        const Microscale scale = kBlock == kMxBlock ? mx_scale(result.values.dtype, maximum)
                                                    : nvfp4_scale(maximum, global_scale);
        shared.factors[index][block][line] = scale.factor;
        if (line < span.lines && block * kBlock < span.length) word |= scale.code << 8 * byte;
      }
      if (atom * kAtomLength < span.length) words[atom * kTileEdge] = word;
    }
  }

  // `value(i, j)` is element j of line i of the patch at this place. FP4 fills half of each strip.
  template <class Value>
  static __device__ __forceinline__ void round(uint2 (&strips)[kStripLength],
                                               const TcQuantized& result, const Factors& of_block,
                                               unsigned down, unsigned along, Value value) {
    const unsigned start = along * kStripLength;
    const unsigned block = result.scales.dtype == TC_E8M0 ? start / kMxBlock : start / kNvfp4Block;
    float factors[kStripLength];
    memcpy(factors, __builtin_assume_aligned(&of_block[block][down * kStripLength], 16),
           sizeof factors);
    const auto scaled = [&](int i, int j) { return value(i, j) * factors[i]; };
    const auto to_fp8 = [&](int dtype) {
#pragma unroll
      for (int i = 0; i < kStripLength; ++i) {
        const auto word = [&](int j) {
          const float4 x{scaled(i, j), scaled(i, j + 1), scaled(i, j + 2), scaled(i, j + 3)};
          return fp8_word(dtype, x);
        };
        strips[i] = {word(0), word(4)};
      }
    };
    if (result.values.dtype == TC_E4M3) return to_fp8(TC_E4M3);
    if (result.values.dtype == TC_E5M2) return to_fp8(TC_E5M2);
#pragma unroll
    for (int i = 0; i < kStripLength; ++i) {
      uint32_t word = 0;
#pragma unroll
      for (int j = 0; j < kStripLength; j += 2) {
        word |= fp4_pair(scaled(i, j), scaled(i, j + 1)) << 4 * j;
      }
      // FP4 has no NaN, so the scale alone marks a block that is not finite.
      strips[i] = {factors[i] == factors[i] ? word : 0, 0};
    }
  }

  // Lines are `step` bytes apart.
  static __device__ __forceinline__ void store(const uint2 (&strips)[kStripLength],
                                               const TcMatrix& values, int64_t step,
                                               const Span& span, Seat seat) {
    const auto length = strip_lengths(seat, span.lines, span.length);
    const int64_t line = span.down * kTileEdge + seat.down * kStripLength;
    const int64_t start = span.along * kTileEdge + seat.across * kStripLength;
    uint8_t* first = static_cast<uint8_t*>(values.data) + line * step;
    if (values.dtype != TC_E2M1X2) return store_strips(strips, first + start, step, length);
    first += start / 2;
    for_strips<kStripLength>(
        (misalignment(first) | step) % sizeof(uint32_t) == 0, length,
        [&](int i) { *reinterpret_cast<uint32_t*>(first + i * step) = strips[i].x; },
        [&](int i) {
          const int held = length(i) < kStripLength ? length(i) : kStripLength;
          scatter_bytes(first + i * step, strips[i], (held + 1) / 2);
        });
  }
};

}  // namespace tc
