// Makes the routing table of a grouped product, and zeroes what none of its tiles will write.
// Each block scans `offs` for itself, a thread to each group, so no block waits for another.
#include <algorithm>

#include "launcher/indexing.cuh"
#include "launcher/support_abi.h"
#include "launcher/warps.cuh"

namespace tc {

// What a warp zeroes between two look-ups.
constexpr int64_t kPieceBytes = 8192;

// By one warp.
__device__ __forceinline__ void zero_bytes(uint8_t* first, int bytes, int lane) {
  constexpr int kVector = sizeof(uint4);
  const int to_boundary = (kVector - misalignment(first)) % kVector;
  const int head = to_boundary < bytes ? to_boundary : bytes;
  const int tail = head + (bytes - head) / kVector * kVector;
  if (lane < head) first[lane] = 0;
  for (int at = head + lane * kVector; at < tail; at += kWarp * kVector) {
    store_aligned(first + at, uint4{});
  }
  if (tail + lane < bytes) first[tail + lane] = 0;
}

struct Route {
  static constexpr int kMostThreads = 1024;
  static constexpr int kBlocksPerSm = 1;
  // One wave of this many blocks and threads is enough to fill the memory's bandwidth with stores.
  static constexpr int kMostBlocks = 128, kLeastThreads = 256;

  struct Shared {
    uint32_t ends[kMostThreads];
    // Inclusive prefix sums over the groups: of the tiles of a ragged M, or the empty groups of a
    // ragged K.
    uint32_t counts[kMostThreads];
    uint32_t of_warps[kWarp];

    __device__ uint32_t start(int group) const { return group ? ends[group - 1] : 0; }
    __device__ uint32_t length(int group) const { return ends[group] - start(group); }
    __device__ uint32_t count_before(int group) const { return group ? counts[group - 1] : 0; }
  };

  TcRouteArgs args;
  int groups, parts, blocks, threads;

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    const auto* offs = static_cast<const int32_t*>(args.offs.data);
    const int32_t given = thread < groups ? offs[thread / parts * args.offs.column_stride] : 0;
    const int32_t end = given < 0 ? 0 : given < args.extent ? given : args.extent;
    block_scan<Largest>(end, thread, shared.ends, shared.of_warps);
    if (parts > 1) cut_into_parts(thread, shared);
    const uint32_t length = shared.length(thread), tile_rows = args.tile_rows;
    const uint32_t count = tile_rows ? (length + tile_rows - 1) / tile_rows : length == 0;
    block_scan<Sum>(count, thread, shared.counts, shared.of_warps);

    const uint32_t worker = block * threads + thread, total = shared.count_before(groups);
    if (worker == 0) write(0, tile_rows ? total : groups - total, 0, 0, 0);
    if (tile_rows) {
      list_tiles(worker, total, shared);
    } else {
      list_longest_first(worker, shared);
    }
    const int64_t first_row = tile_rows ? shared.start(groups) : 0;
    const int64_t matrices = tile_rows ? 1 : total;
    if (matrices == 0 || first_row >= args.m) return;
    for (const TcMatrix& output : args.zeroed) {
      if (output.data) zero(output, matrices, first_row, worker, shared);
    }
  }

  // All the parts of a group come with that group's end.
  __device__ void cut_into_parts(unsigned thread, Shared& shared) const {
    const uint32_t part = thread % parts, start = shared.start(thread - part);
    const uint32_t end = start + uint64_t{shared.ends[thread] - start} * (part + 1) / parts;
    __syncthreads();
    shared.ends[thread] = end;
    __syncthreads();
  }

  __device__ void write(uint32_t entry, uint32_t group, uint32_t start, uint32_t end,
                        uint32_t first) const {
    store_aligned(args.table + entry, uint4{group, start, end, first});
  }

  __device__ uint32_t warps() const { return blocks * threads / kWarp; }

  // The group that holds the tile, or the empty group, with this index in the prefix sums.
  __device__ int owner(uint32_t number, const Shared& shared) const {
    int low = 0, high = groups - 1;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (shared.counts[middle] > number) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  __device__ void list_tiles(uint32_t worker, uint32_t tiles, const Shared& shared) const {
    for (uint32_t tile = worker; tile < tiles; tile += blocks * threads) {
      const int group = owner(tile, shared);
      write(1 + tile, group, shared.start(group), shared.ends[group], shared.count_before(group));
    }
  }

  // A warp finds a group's place by counting those that go before it. Equal ones keep their order.
  __device__ void list_longest_first(uint32_t worker, const Shared& shared) const {
    const int lane = worker % kWarp;
    for (int group = worker / kWarp; group < groups; group += warps()) {
      const uint32_t length = shared.length(group);
      uint32_t ahead = 0;
      for (int other = lane; other < groups; other += kWarp) {
        ahead += shared.length(other) + (other < group) > length;
      }
      const uint32_t place = Sum::of_warp(ahead);
      if (lane == 0 && length) {
        write(1 + place, group, shared.start(group), shared.ends[group], place);
      }
    }
  }

  // The rows from `first_row` on, of the one matrix or of each empty group's.
  __device__ void zero(const TcMatrix& output, int64_t matrices, int64_t first_row, uint32_t worker,
                       const Shared& shared) const {
    const int size = element_bytes(output.dtype);
    const bool is_packed = output.row_stride == args.n;
    const int64_t rows = args.m - first_row, lines = is_packed ? 1 : rows;
    const int64_t line_bytes = (is_packed ? rows : 1) * args.n * size;
    const int64_t pieces = ceil_div(line_bytes, kPieceBytes);
    for (int64_t item = worker / kWarp; item < matrices * lines * pieces; item += warps()) {
      int64_t rest = item;
      const int64_t at = peel(rest, pieces) * kPieceBytes, row = first_row + peel(rest, lines);
      const int group = args.tile_rows ? 0 : owner(rest, shared);
      const int64_t line = group * output.batch_stride + row * output.row_stride;
      const int bytes = line_bytes - at < kPieceBytes ? line_bytes - at : kPieceBytes;
      zero_bytes(static_cast<uint8_t*>(output.data) + line * size + at, bytes, worker % kWarp);
    }
  }
};

static int route(const TcRouteArgs& args) {
  const auto is_within = [](int64_t x, int64_t most) { return 0 <= x && x <= most; };
  if (!is_within(args.groups, Route::kMostThreads) || !is_within(args.extent, INT32_MAX) ||
      !is_within(args.tile_rows, INT32_MAX) || !is_within(args.parts, Route::kMostThreads) ||
      args.offs.dtype != TC_S32) {
    return TC_REFUSED;
  }
  const int groups = args.groups, parts = std::max<int64_t>(args.parts, 1);
  const int threads = std::max<int>(Route::kLeastThreads, ceil_div(groups, kWarp) * kWarp);
  // The host cannot see `offs`, so the grid is one for the worst routing.
  int64_t warps = groups;
  if (args.tile_rows) warps = ceil_div(args.extent / args.tile_rows + groups, kWarp);
  for (const TcMatrix& output : args.zeroed) {
    if (output.data == nullptr) continue;
    if (output.column_stride != 1) return TC_REFUSED;
    const int64_t elements = (args.tile_rows ? 1 : groups) * args.m * args.n;
    warps = std::max(warps, ceil_div(elements * element_bytes(output.dtype), kPieceBytes));
  }
  const int blocks = std::clamp<int64_t>(ceil_div(warps * kWarp, threads), 1, Route::kMostBlocks);
  const Route work{args, groups, parts, blocks, threads};
  return launch_blocks(args.header, work, blocks, threads);
}

}  // namespace tc

TC_DEFINE_ENTRY(route, tc::route)
