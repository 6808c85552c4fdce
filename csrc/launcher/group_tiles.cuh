// Tiles of 128 x 128 that never span two groups of rows, and how a block quantizes one.
#pragma once

#include "launcher/quantize_tiles.cuh"
#include "launcher/rows.cuh"

namespace tc {

// An address in global memory, which the compiler would else work out anew for each access.
template <class T>
__device__ __forceinline__ T* pinned(T* address) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

// The bits of the lane whose number differs by these.
__device__ __forceinline__ uint32_t exchanged(uint32_t bits, int distance) {
  return bit_cast<uint32_t>(__shfl_xor_sync(~0u, bit_cast<float>(bits), distance));
}

// A strip of each of eight rows from `top` on. Those past the first `count` are zeros.
template <class T>
__device__ __forceinline__ void load_patch(Strip<T> (&patch)[kStripLength],
                                           const TcQuantizeGroupsArgs& args, bool is_packed,
                                           unsigned group, int top, int column, int count) {
  const TcMatrix& source = args.source;
  const T* first = pinned(Place{group, 0, column}.in<const T>(source));
  // All indices are asked for before the first is needed. As unsigned, a bad one is too large.
  unsigned rows[kStripLength];
#pragma unroll
  for (int i = 0; i < kStripLength; ++i) rows[i] = i < count ? top + i : ~0u;
  if (args.index.data) {
    const unsigned* index = &element<unsigned>(args.index, top);
#pragma unroll
    for (int i = 0; i < kStripLength; ++i, index += args.index.column_stride) {
      index = pinned(index);
      if (i < count) rows[i] = *index;
    }
  }
  const auto for_each_row = [&](auto read) {
#pragma unroll
    for (int i = 0; i < kStripLength; ++i) {
      patch[i] = {};
      if (rows[i] < unsigned(args.source_rows)) patch[i] = read(rows[i]);
    }
  };
  if (is_packed) {
    const unsigned stride = source.row_stride;
    for_each_row([&](unsigned row) { return load_whole<false>(first + uint64_t{row} * stride); });
  } else {
    for_each_row([&](unsigned row) {
      return gather_strip(first + row * source.row_stride, source.column_stride, kStripLength);
    });
  }
}

// The first `count` strips, which are whole and aligned.
__device__ __forceinline__ void store_bytes(const uint2 (&strips)[kStripLength], uint8_t* first,
                                            int64_t step, int count) {
#pragma unroll
  for (int i = 0; i < kStripLength; ++i, first += step) {
    first = pinned(first);
    if (i < count) store_aligned(first, strips[i]);
  }
}

__host__ __device__ inline bool has_whole_lines(const TcQuantizeGroupsArgs& args) {
  return args.straight.sharing == TC_WHOLE_ROW || args.transposed.sharing == TC_WHOLE_COLUMN;
}

// Cuts the groups into blocks of rows, and zeroes the maxima. Each CUDA block scans `offs` for
// itself, a thread to each group, so none waits for another.
// An entry has a block's group, its rows, and the group's first block. For whole lines it is a
// group's, and starts with the number of its blocks. Spare blocks form one more group.
struct ListBlocks {
  static constexpr int kMostThreads = 1024, kBlocksPerSm = 1;
  static constexpr int kMostBlocks = 64;

  struct Shared {
    // Where each group ends: in rows, and in blocks.
    uint32_t rows[kMostThreads], blocks[kMostThreads];
    uint32_t of_warps[kWarp];
  };

  TcQuantizeGroupsArgs args;
  int workers;

  static int launch(const TcQuantizeGroupsArgs& args) {
    const int64_t items = std::max(args.offs.data ? args.blocks : 0, args.maxima_words);
    const int blocks = std::min<int64_t>(ceil_div(items, kMostThreads), kMostBlocks);
    return launch_blocks(args.header, ListBlocks{args, blocks * kMostThreads}, blocks);
  }

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    const unsigned worker = block * kMostThreads + thread, groups = args.groups, m = args.m;
    for (int64_t i = worker; i < args.maxima_words; i += workers) {
      static_cast<Magnitude*>(args.maxima)[i] = 0;
    }
    if (args.offs.data == nullptr) return;
    const auto before = [](const uint32_t* ends, unsigned group) {
      return group ? ends[group - 1] : 0;
    };
    const int32_t given = thread < groups ? element<int32_t>(args.offs, thread) : 0;
    block_scan<Largest>(given < 0 ? 0 : smaller(given, m), thread, shared.rows, shared.of_warps);
    const uint32_t length = shared.rows[thread] - before(shared.rows, thread);
    block_scan<Sum>(ceil_div(length, kTileEdge), thread, shared.blocks, shared.of_warps);
    if (worker < groups) element<int32_t>(args.ends, worker) = shared.blocks[worker];

    if (has_whole_lines(args)) {
      for (unsigned group = worker; group <= groups; group += workers) {
        const uint32_t start = before(shared.rows, group), first = before(shared.blocks, group);
        const uint32_t count = (group < groups ? shared.blocks[group] : args.blocks) - first;
        const uint32_t end = group < groups ? shared.rows[group] : start;
        store_aligned(args.table + group, uint4{count, start, end, first});
      }
      return;
    }
    for (unsigned number = worker; number < args.blocks; number += workers) {
      // The first group that ends after it, or else one past the last.
      unsigned group = 0;
      for (unsigned high = groups; group < high;) {
        const unsigned middle = (group + high) / 2;
        if (shared.blocks[middle] > number) {
          high = middle;
        } else {
          group = middle + 1;
        }
      }
      const uint32_t first = before(shared.blocks, group);
      const uint32_t stop = group < groups ? shared.rows[group] : m;
      const uint32_t skipped = (number - first) * kTileEdge;
      const uint32_t start = smaller(before(shared.rows, group) + skipped, stop);
      store_aligned(args.table + number,
                    uint4{group, start, smaller(start + kTileEdge, stop), first});
    }
  }

  static __device__ uint32_t smaller(uint32_t x, uint32_t y) { return x < y ? x : y; }
};

struct GroupTile {
  // Of its block, counted through all groups.
  unsigned number;
  unsigned group, across;
  // Its first row, and how many it has. A transposed result has them from `turned_row` on.
  int row, rows, turned_row, turned_rows;
  int columns;
  // If not, it lies past the last group, and stands for zeros.
  bool is_in_group;

  __device__ __forceinline__ GroupTile(const TcQuantizeGroupsArgs& args, unsigned index) {
    const auto inside = [](int left) { return left < kTileEdge ? left : kTileEdge; };
    const unsigned tiles_across = ceil_div(args.n, kTileEdge);
    const unsigned band = args.band, in_band = band * unsigned(args.blocks);
    const unsigned left = index / in_band * band, within = index % in_band;
    const unsigned width = tiles_across - left < band ? tiles_across - left : band;
    number = within / width, across = left + within % width;
    columns = inside(args.n - column());
    if (args.offs.data) {
      const uint4 entry = *reinterpret_cast<const uint4*>(args.table + number);
      group = entry.x, row = entry.y, rows = entry.z - entry.y;
      turned_row = number * kTileEdge, turned_rows = kTileEdge;
    } else {
      const unsigned in_group = ceil_div(args.m, kTileEdge);
      group = number / in_group, row = turned_row = number % in_group * kTileEdge;
      rows = turned_rows = inside(args.m - row);
    }
    is_in_group = group < args.groups;
  }

  __device__ __forceinline__ int column() const { return across * kTileEdge; }

  // A thread's strips below this number hold values of the source. Widths are whole strips.
  __device__ __forceinline__ int strips(Seat seat) const {
    const bool is_inside = is_in_group && seat.across * kStripLength < columns;
    return is_inside ? rows - int(seat.down) * kStripLength : 0;
  }
};

// What a block does with its patches of one tile. They lie `shift` columns further in the results.
// Threads 0 to 127 look after the scales of `straight`, and the others after those of `transposed`.
template <class T>
struct TileForms {
  const Strip<T> (&patch)[kStripLength];
  const GroupTile& tile;
  const TcQuantized &straight, &transposed;
  int shift;
  unsigned thread;

  // The first pass for scales that span tiles. A maximum does not depend on the order of atomics.
  __device__ __forceinline__ void raise_maxima(LineMaxima (&maxima)[2]) const {
    if (straight.maxima) maxima[0].add(patch, Seat(thread), TC_TILE_ROW);
    if (transposed.maxima) maxima[1].add(patch, Seat(thread), TC_TILE_COLUMN);
    __syncthreads();
    if (own().maxima && is_inside()) {
      atomicMax(static_cast<Magnitude*>(own().maxima) + scale_index(tile.group),
                maxima[is_second()].of_line(line()));
    }
  }

  // A block may go straight on to its next patches: each part is free again by the time it is due.
  struct Shared {
    // The reciprocal of each line's scale.
    alignas(uint4) float factors[2][kTileEdge];
    LineMaxima maxima[2];
    TurnedTile turned;
  };

  __device__ __forceinline__ void write(unsigned groups, Shared& shared) const {
    const Seat seat(thread);
    if (straight.scales.data && !straight.maxima) {
      shared.maxima[0].add(patch, seat, straight.sharing);
    }
    if (transposed.scales.data && !transposed.maxima) {
      shared.maxima[1].add(patch, seat, transposed.sharing);
    }
    __syncthreads();
    if (own().scales.data) shared.factors[is_second()][line()] = 1 / find_scale(groups, shared);
    __syncthreads();

    float factors[kStripLength];
    const auto read_factors = [&](int form, unsigned first_patch) {
      const float* first = &shared.factors[form][first_patch * kStripLength];
      memcpy(factors, __builtin_assume_aligned(first, sizeof(uint4)), sizeof factors);
    };
    const int64_t column = shift + tile.column();
    const int down = seat.down * kStripLength, across = seat.across * kStripLength;
    uint2 strips[kStripLength];
    if (transposed.scales.data) {
      read_factors(1, seat.across);
      round_strips<TC_E4M3>(strips, [&](int i, int j) { return patch[j][i] * factors[i]; });
      shared.turned.put(strips, seat);
    }
    if (straight.scales.data && across < tile.columns) {
      read_factors(0, seat.down);
      round_strips<TC_E4M3>(strips, [&](int i, int j) { return patch[i][j] * factors[i]; });
      const Place place{tile.group, tile.row + down, column + across};
      store_bytes(strips, place.in<uint8_t>(straight.values), straight.values.row_stride,
                  tile.rows - down);
    }
    if (transposed.scales.data == nullptr) return;
    __syncthreads();
    if (across >= tile.turned_rows) return;
    shared.turned.get(strips, seat);
    const Place place{tile.group, tile.turned_row + across, column + down};
    store_bytes(strips, place.in<uint8_t>(transposed.values), transposed.values.column_stride,
                tile.columns - down);
  }

  __device__ __forceinline__ bool is_second() const { return thread >= kTileEdge; }
  __device__ __forceinline__ int line() const { return thread % kTileEdge; }
  __device__ __forceinline__ const TcQuantized& own() const {
    return is_second() ? transposed : straight;
  }
  __device__ __forceinline__ bool is_inside() const {
    return line() < (own().sharing == TC_TILE ? 1 : is_second() ? tile.columns : tile.rows);
  }

  // Of this thread's line, in the scales and in the maxima.
  __device__ __forceinline__ int64_t scale_index(unsigned group) const {
    const int sharing = own().sharing, column = shift + tile.column();
    const TcMatrix& scales = own().scales;
    const int down = sharing == TC_TILE_ROW ? tile.row + line() : tile.turned_row / kTileEdge;
    const int across = sharing == TC_TILE_COLUMN ? column + line() : column / kTileEdge;
    return group * scales.batch_stride + down * scales.row_stride + across * scales.column_stride;
  }

  __device__ __forceinline__ float find_scale(unsigned groups, const Shared& shared) const {
    const auto* maxima = static_cast<const Magnitude*>(own().maxima);
    auto* scales = static_cast<float*>(own().scales.data);
    const int64_t index = scale_index(tile.group);
    if (maxima == nullptr) {
      const float scale = scale_for(TC_E4M3, shared.maxima[is_second()].of_line(line()));
      if (is_inside()) scales[index] = scale;
      return scale;
    }
    if (!is_inside()) return 1;
    const float scale = scale_for(TC_E4M3, tile.is_in_group ? maxima[index] : 0);
    if (!is_second() && shift + tile.column() == 0) scales[index] = scale;
    // An empty group has no block, so the scales of group g are left to block g.
    if (is_second() && tile.number < groups) {
      const int64_t other = scale_index(tile.number);
      scales[other] = scale_for(TC_E4M3, maxima[other]);
    }
    return scale;
  }
};

}  // namespace tc
