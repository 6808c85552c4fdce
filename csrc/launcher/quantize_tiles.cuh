// Quantizes a tile for the straight result, the transposed one, or both, from one read of it.
#pragma once

#include "launcher/rounding.cuh"
#include "launcher/tile_maxima.cuh"

namespace tc {

// Where a tile's bytes wait, so that each thread can store parts of columns side by side.
struct TurnedTile {
  // Swizzled: half a warp writes to columns that are a strip's length apart.
  uint2 columns[kTileEdge][kPatchesAcross];

  // Takes the columns of a thread's patch.
  __device__ __forceinline__ void put(const uint2 (&strips)[kStripLength], Seat seat) {
#pragma unroll
    for (int i = 0; i < kStripLength; ++i) {
      columns[seat.across * kStripLength + i][seat.down ^ seat.across] = strips[i];
    }
  }

  // Gives the rows of its patch of the transposed tile.
  __device__ __forceinline__ void get(uint2 (&strips)[kStripLength], Seat seat) const {
#pragma unroll
    for (int i = 0; i < kStripLength; ++i) {
      strips[i] = columns[seat.down * kStripLength + i][seat.down ^ seat.across];
    }
  }
};

// Its strips lie along the tile's rows, or along its columns.
template <bool kIsTransposed>
__device__ __forceinline__ void store_patch(const uint2 (&strips)[kStripLength],
                                            const TcMatrix& values, const TilePlace& tile,
                                            Seat seat) {
  const int64_t step = kIsTransposed ? values.column_stride : values.row_stride;
  const auto length = kIsTransposed ? strip_lengths(seat, tile.columns, tile.rows)
                                    : strip_lengths(seat, tile.rows, tile.columns);
  uint8_t* corner = static_cast<uint8_t*>(values.data) + tile.first_row() * values.row_stride +
                    tile.first_column() * values.column_stride;
  store_strips(strips, corner + (seat.down * step + seat.across) * kStripLength, step, length);
}

template <class T>
struct QuantizeTiles {
  static constexpr int kMostThreads = kTileThreads;
  static constexpr int kBlocksPerSm = 8 / sizeof(T);

  struct Shared {
    // For each result, the reciprocal of each line's scale.
    alignas(uint4) float factors[2][kTileEdge];
    union {
      LineMaxima maxima[2];
      TurnedTile turned;
    };
  };

  TileWalk walk;

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    const TcQuantized &straight = walk.args.straight, &transposed = walk.args.transposed;
    const TilePlace tile = walk.locate(block);
    const Seat seat(thread);
    Patch<T> patch;
    patch.template load<true>(walk.args.source, tile, seat);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const TcQuantized& result = walk.result(i);
      if (result.scales.data && !result.maxima) {
        shared.maxima[i].add(patch.rows, seat, result.sharing);
      }
    }
    __syncthreads();
    find_scale(tile, thread / kTileEdge, thread % kTileEdge, shared);
    __syncthreads();

    uint2 strips[kStripLength];
    if (transposed.scales.data) {
      round<true>(patch, seat, transposed, shared.factors[1], strips);
      shared.turned.put(strips, seat);
    }
    if (straight.scales.data) {
      round<false>(patch, seat, straight, shared.factors[0], strips);
      store_patch<false>(strips, straight.values, tile, seat);
    }
    if (transposed.scales.data) {
      __syncthreads();
      shared.turned.get(strips, seat);
      store_patch<true>(strips, transposed.values, tile, seat);
    }
  }

 private:
  __device__ __forceinline__ void find_scale(const TilePlace& tile, unsigned index, unsigned number,
                                             Shared& shared) const {
    const TcQuantized& result = walk.result(index);
    if (result.scales.data == nullptr) return;
    const Line line(tile, number, result.sharing);
    const auto* maxima = static_cast<const Magnitude*>(result.maxima);
    Magnitude maximum = 0;
    if (line.is_inside) maximum = maxima ? maxima[line.word] : shared.maxima[index].of_line(number);
    const float scale = scale_for(result.values.dtype, maximum);
    shared.factors[index][number] = 1 / scale;
    if (maxima ? line.leads_matrix : line.leads_tile) {
      const TcMatrix& scales = result.scales;
      static_cast<float*>(scales.data)[line.row * scales.row_stride +
                                       line.column * scales.column_stride] = scale;
    }
  }

  // The patch's rows as bytes, or its columns: in registers a transpose is free.
  template <bool kTransposes>
  static __device__ __forceinline__ void round(const Patch<T>& patch, Seat seat,
                                               const TcQuantized& result, const float* of_line,
                                               uint2 (&strips)[kStripLength]) {
    const auto round_with = [&](unsigned first_patch, auto line_of) {
      float factors[kStripLength];
      memcpy(factors, __builtin_assume_aligned(of_line + first_patch * kStripLength, 16),
             sizeof factors);
      round_strips(strips, result.values.dtype, [&](int i, int j) {
        const int row = kTransposes ? j : i, column = kTransposes ? i : j;
        return patch.rows[row][column] * factors[line_of(row, column)];
      });
    };
    if (result.sharing == TC_TILE_COLUMN) {
      round_with(seat.across, [](int, int column) { return column; });
    } else {
      round_with(seat.down, [](int row, int) { return row; });
    }
  }
};

}  // namespace tc
