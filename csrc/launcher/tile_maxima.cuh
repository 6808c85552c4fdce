// Tiles of 128 x 128, of which each thread holds a patch of 8 x 8, and the maxima of their lines.
// A line is a row or a column, whichever shares a scale. If the whole tile does, all are alike.
#pragma once

#include <algorithm>

#include "launcher/strips.cuh"
#include "launcher/support_abi.h"
#include "launcher/warps.cuh"

namespace tc {

constexpr int kTileEdge = 128;
constexpr int kPatchesAcross = kTileEdge / kStripLength;
constexpr int kTileThreads = kPatchesAcross * kPatchesAcross;

// A thread's place in its tile. Half a warp spans a row.
struct Seat {
  unsigned down, across;

  __device__ explicit Seat(unsigned thread)
      : down(thread / kPatchesAcross), across(thread % kPatchesAcross) {}
};

// Counts tiles, and says how much of this one lies inside the matrix.
struct TilePlace {
  unsigned down, across;
  int rows, columns;

  __device__ int64_t first_row() const { return int64_t{down} * kTileEdge; }
  __device__ int64_t first_column() const { return int64_t{across} * kTileEdge; }
};

// Bands of tiles are walked a column at a time, so that transposed stores form long runs too.
struct Tiling {
  static constexpr int64_t kBand = 8;

  int64_t m, n;
  bool transposes, is_backward;
  // An empty axis has a tile too, which writes the scales that span it.
  int64_t down = std::max<int64_t>(1, ceil_div(m, kTileEdge));
  int64_t across = std::max<int64_t>(1, ceil_div(n, kTileEdge));
  int64_t band = transposes ? kBand : 1;

  __host__ __device__ int64_t count() const { return down * across; }

  __device__ __forceinline__ TilePlace locate(unsigned block) const {
    const unsigned index = is_backward ? count() - 1 - block : block;
    const unsigned in_band = band * across, within = index % in_band, top = index / in_band * band;
    const unsigned height = down - top < band ? down - top : band;
    return at(top + within % height, within / height);
  }

  __device__ __forceinline__ TilePlace at(unsigned tiles_down, unsigned tiles_across) const {
    TilePlace tile{tiles_down, tiles_across};
    const auto inside = [](int64_t left) { return left < kTileEdge ? int(left) : kTileEdge; };
    tile.rows = inside(m - tile.first_row());
    tile.columns = inside(n - tile.first_column());
    return tile;
  }
};

struct TileWalk : Tiling {
  TcQuantizeArgs args;

  __device__ __forceinline__ const TcQuantized& result(unsigned index) const {
    return index ? args.transposed : args.straight;
  }
};

// The lengths of a patch's strips, in a tile of this many lines of this length.
__device__ __forceinline__ auto strip_lengths(Seat seat, int lines, int length) {
  const int lines_left = lines - seat.down * kStripLength;
  const int length_left = length - seat.across * kStripLength;
  return [=](int i) { return i < lines_left ? length_left : 0; };
}

template <class T>
struct Patch {
  Strip<T> rows[kStripLength];

  template <bool kIsLastRead>
  __device__ __forceinline__ void load(const TcMatrix& source, const TilePlace& tile, Seat seat) {
    const T* first = static_cast<const T*>(source.data) +
                     (tile.first_row() + seat.down * kStripLength) * source.row_stride +
                     (tile.first_column() + seat.across * kStripLength) * source.column_stride;
    load_strips<kIsLastRead>(rows, first, source.row_stride, source.column_stride,
                             strip_lengths(seat, tile.rows, tile.columns));
  }
};

// The maximum of each patch along a line.
struct LineMaxima {
  // Padded, so that neighbouring patches write to different banks.
  alignas(uint4) Magnitude of_patch[kPatchesAcross][kTileEdge + 4];

  template <class T>
  __device__ __forceinline__ void add(const Strip<T> (&rows)[kStripLength], Seat seat,
                                      int sharing) {
    Magnitude* own = &of_patch[seat.down][seat.across * kStripLength];
    Magnitude found[kStripLength];
    if (sharing == TC_TILE_ROW) {
      own = &of_patch[seat.across][seat.down * kStripLength];
#pragma unroll
      for (int i = 0; i < kStripLength; ++i) found[i] = rows[i].maximum();
    } else {
      const Strip<T> widest = widest_of(rows);
#pragma unroll
      for (int i = 0; i < kStripLength; ++i) found[i] = widest.magnitude(i);
      if (sharing == TC_TILE) {
        // A warp spans the tile's columns, and each column then meets every warp.
        const Magnitude of_warp = Largest::of_warp(widest.maximum());
#pragma unroll
        for (int i = 0; i < kStripLength; ++i) found[i] = of_warp;
      }
    }
    put(own, found);
  }

  // In place of a patch's maxima, some that were found before: one for each of eight lines.
  template <class T>
  __device__ __forceinline__ void add_found(const Strip<T>& strip, Seat seat) {
    Magnitude found[kStripLength];
#pragma unroll
    for (int i = 0; i < kStripLength; ++i) found[i] = strip.magnitude(i);
    put(&of_patch[seat.down][seat.across * kStripLength], found);
  }

  static __device__ __forceinline__ void put(Magnitude* own,
                                             const Magnitude (&found)[kStripLength]) {
#pragma unroll
    for (int i = 0; i < kStripLength; i += 4) {
      *reinterpret_cast<uint4*>(own + i) = {found[i], found[i + 1], found[i + 2], found[i + 3]};
    }
  }

  __device__ __forceinline__ Magnitude of_line(unsigned line) const {
    Magnitude maximum = 0;
#pragma unroll
    for (int i = 0; i < kPatchesAcross; ++i) maximum = larger(maximum, of_patch[i][line]);
    return maximum;
  }
};

// Where a line of a tile has its scale.
struct Line {
  int64_t row, column;
  // Its index in `maxima`.
  int64_t word = 0;
  bool is_inside = true;
  // Whether it is its tile's, or the matrix's, first line with that scale.
  bool leads_tile = true, leads_matrix;

  __device__ __forceinline__ Line(const TilePlace& tile, int line, int sharing)
      : row(tile.down), column(tile.across) {
    if (sharing == TC_TILE_ROW) {
      word = row = tile.first_row() + line;
      leads_tile = is_inside = line < tile.rows;
      leads_matrix = is_inside && column == 0;
    } else if (sharing == TC_TILE_COLUMN) {
      word = column = tile.first_column() + line;
      leads_tile = is_inside = line < tile.columns;
      leads_matrix = is_inside && row == 0;
    } else {
      leads_tile = line == 0;
      leads_matrix = leads_tile && row == 0 && column == 0;
    }
  }
};

// The first pass for scales that span tiles. A maximum does not depend on the order of its atomics.
template <class T>
struct FindMaxima {
  static constexpr int kMostThreads = kTileThreads;
  static constexpr int kBlocksPerSm = 8 / sizeof(T);

  struct Shared {
    LineMaxima maxima[2];
  };

  TileWalk walk;

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    const TilePlace tile = walk.locate(block);
    const Seat seat(thread);
    Patch<T> patch;
    patch.template load<false>(walk.args.source, tile, seat);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (walk.result(i).maxima) shared.maxima[i].add(patch.rows, seat, walk.result(i).sharing);
    }
    __syncthreads();
    const unsigned index = thread / kTileEdge;
    const TcQuantized& result = walk.result(index);
    const Line line(tile, thread % kTileEdge, result.sharing);
    if (result.maxima && line.leads_tile) {
      const Magnitude maximum = shared.maxima[index].of_line(thread % kTileEdge);
      atomicMax(static_cast<Magnitude*>(result.maxima) + line.word, maximum);
    }
  }
};

}  // namespace tc
