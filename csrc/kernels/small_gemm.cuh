// Products that move more than they multiply: out = alpha * a @ b + beta * c, for batches of small
// matrices, and for tall ones with a small weight. Any strides will do.
//
// A block takes several whole matrices, or a run of one's rows. It loads their operands, multiplies
// them into shared memory, and stores the results from there. Nothing overlaps within a block: the
// others on its SM hide its waits. Only a K that does not fit is loaded in several rounds.
//
// Each warp takes patches of the result in turn, or where a patch would be mostly empty, each
// thread takes elements. Where a long K has few patches, several warps take turns along it for
// each. The sizes alone decide all this, and so the result's bits.
//
// 16-bit patches run on the tensor cores. FP32 ones take scalar arithmetic, in the same layout.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "kernels/cutlass_common.cuh"
#include "kernels/fragment_reader.cuh"
#include "kernels/staged_tile.cuh"

namespace tc {

template <class Operand, class Result>
struct SmallProducts {
  static constexpr int kMostThreads = 256, kWarps = kMostThreads / kWarp;
  // An A100 has shared memory for only three, and its code spills with the registers of four.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
  static constexpr int kBlocksPerSm = 3;
#else
  static constexpr int kBlocksPerSm = 4;
#endif
  // A fragment's side, which is also a patch's rows and a step of K.
  static constexpr int kSide = 16, kPatchColumns = 2 * kSide;

  static constexpr bool kIsFp32 = std::is_same_v<Operand, float>;

  struct Shared {
    alignas(uint4) char bytes[48 << 10];
  };

  using OperandTile = StagedTile<Operand, kMostThreads>;
  using ResultTile = StagedTile<Result, kMostThreads>;
  // For each eight columns of a patch.
  using Sums = float[kPatchColumns / 8][4];

  // `b` is transposed, so that the columns of both are K.
  OperandTile a, b;
  ResultTile out;
  TcMatrix c;
  // Of the result, and of a block's tile of it.
  Triple sizes, shape;
  // K, the part of it that one round loads, and the warps that share it for each patch.
  int k, depth, slices;
  uint32_t row_tiles, column_tiles;
  // Along a tile's rows and columns: its patches, or if `is_scalar` its elements.
  Divisor down, across;
  bool is_scalar;
  // Whether K has several rounds or slices. Each warp then has at most one patch.
  bool is_long;
  float alpha, beta;

  __device__ void operator()(int64_t block, unsigned thread, Shared& shared) const {
    const Tile tile = locate(block);
    const auto results = out.part(tile.start, tile.sizes, shared.bytes);
    Sums sums = {};
#pragma unroll 1
    for (int left = k; left > 0; left -= depth) {
      const Operands operands = load(tile, k - left, std::min(left, depth), thread, shared);
      if (is_scalar) {
        by_elements(tile, operands, thread, results.shared);
      } else if constexpr (kIsFp32) {
        by_patches<0, 0>(sums, tile, operands, thread, results.shared);
      } else {
        with_line_axis(a, [&](auto of_a) {
          with_line_axis(b, [&](auto of_b) {
            by_patches<of_a.value, of_b.value>(sums, tile, operands, thread, results.shared);
          });
        });
      }
      __syncthreads();
    }
    if (is_long) {
      const Patch patch = patch_of(tile, thread / kWarp);
      if (slices > 1) add_slices(sums, patch.slice, thread, shared);
      if (patch.is_inside && patch.slice == 0) finish(sums, tile, patch.at, thread, results.shared);
      __syncthreads();
    }
    out.template move_runs<false>(results, thread);
    out.template move_elements<false>(results, thread, 0);
  }

 private:
  struct Tile {
    Triple start, sizes;
  };

  // One round's, in shared memory.
  struct Operands {
    const Operand *a, *b;
    int k;
  };

  struct Patch {
    Triple at;
    int slice;
    bool is_inside;
  };

  using Pair = PairBits<Result>;
  using Reader = FragmentReader<Operand>;

  template <class Visit>
  static __device__ __forceinline__ void with_line_axis(const OperandTile& of, Visit visit) {
    if (of.line_axis == 0) return visit(std::integral_constant<int, 0>());
    if (of.line_axis == 1) return visit(std::integral_constant<int, 1>());
    visit(std::integral_constant<int, 2>());
  }

  __device__ __forceinline__ Tile locate(uint32_t block) const {
    uint32_t indices[] = {block, 0, 0};
    if (column_tiles > 1) indices[2] = indices[0] % column_tiles, indices[0] /= column_tiles;
    if (row_tiles > 1) indices[1] = indices[0] % row_tiles, indices[0] /= row_tiles;
    Tile tile;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      tile.start.values[i] = indices[i] * shape[i];
      tile.sizes.values[i] = std::min(shape[i], sizes[i] - tile.start[i]);
    }
    return tile;
  }

  __device__ __forceinline__ int items(const Tile& tile) const {
    return tile.sizes[0] * slices * down.size * across.size;
  }

  __device__ __forceinline__ Triple item(int index) const {
    const int column = across.peel(index), row = down.peel(index);
    return {index, row, column};
  }

  // A tile with slices has one matrix, and they take the place of its batch.
  __device__ __forceinline__ Patch patch_of(const Tile& tile, int index) const {
    const Triple found = item(index);
    const int slice = slices > 1 ? found[0] : 0;
    const Triple at{found[0] - slice, found[1] * kSide, found[2] * kPatchColumns};
    return {at, slice, index < items(tile) && at[1] < tile.sizes[1] && at[2] < tile.sizes[2]};
  }

  __device__ __forceinline__ Operands load(const Tile& tile, int first_k, int count,
                                           unsigned thread, Shared& shared) const {
    const auto part = [&](const OperandTile& of, int axis) {
      return of.part({tile.start[0], tile.start[axis], first_k},
                     {tile.sizes[0], tile.sizes[axis], count}, shared.bytes);
    };
    const auto left = part(a, 1), right = part(b, 2);
    a.template move_runs<true>(left, thread);
    b.template move_runs<true>(right, thread);
    a.template move_elements<true>(left, thread, 0);
    b.template move_elements<true>(right, thread, 1);
    wait_for_own_copies();
    __syncthreads();
    return {left.shared, right.shared, count};
  }

  __device__ __forceinline__ const Result* addend(const Tile& tile, Triple at) const {
    const auto index = [&](int axis) { return uint32_t(tile.start[axis] + at[axis]); };
    return static_cast<const Result*>(c.data) + index(0) * c.batch_stride +
           index(1) * c.row_stride + index(2) * c.column_stride;
  }

  __device__ __forceinline__ void by_elements(const Tile& tile, const Operands& operands,
                                              int thread, Result* results) const {
#pragma unroll 1
    for (int index = thread; index < items(tile); index += kMostThreads) {
      const Triple at = item(index);
      if (at[1] >= tile.sizes[1] || at[2] >= tile.sizes[2]) continue;
      const Operand* x = operands.a + a.steps.dot({at[0], at[1], 0});
      const Operand* y = operands.b + b.steps.dot({at[0], at[2], 0});
      float sum = 0;
#pragma unroll 4
      for (int i = 0; i < k; ++i) sum += float(x[i * a.steps[2]]) * float(y[i * b.steps[2]]);
      sum *= alpha;
      if (c.data) sum += beta * float(*addend(tile, at));
      results[out.steps.dot(at)] = Result(sum);
    }
  }

  template <int kLineAxisA, int kLineAxisB>
  __device__ __forceinline__ void by_patches(Sums& sums, const Tile& tile, const Operands& operands,
                                             unsigned thread, Result* results) const {
#pragma unroll 1
    for (int index = thread / kWarp; index < items(tile); index += kWarps) {
      const Patch patch = patch_of(tile, index);
      if (!patch.is_inside) continue;
      const Triple at = patch.at;
      const auto reader = [&](const OperandTile& of, const Operand* first, int axis) {
        return Reader{first + at[0] * of.steps[0], of.steps[1], of.steps[2],
                      tile.sizes[axis], operands.k, thread % kWarp};
      };
      const auto left = reader(a, operands.a, 1), right = reader(b, operands.b, 2);
      const auto step = [&](int done, auto is_partial) {
        if constexpr (kIsFp32) {
          scalar_step(sums, left, right, at, done);
        } else {
          mma_step<kLineAxisA, kLineAxisB, is_partial.value>(sums, left, right, at, done);
        }
      };
      int done = patch.slice * kSide;
#pragma unroll 1
      for (; done <= operands.k - kSide; done += slices * kSide) step(done, std::false_type());
      if (done < operands.k) step(done, std::true_type());
      if (is_long) return;
      finish(sums, tile, at, thread, results);
      for_each_pair(sums, [](float& x, float& y, int, int) { x = y = 0; });
    }
  }

  template <int kLineAxisA, int kLineAxisB, bool kIsPartial>
  static __device__ __forceinline__ void mma_step(Sums& sums, const Reader& left,
                                                  const Reader& right, Triple at, int done) {
    Fragment x, y;
    left.template read<kLineAxisA, kIsPartial>(x, at[1], done);
#pragma unroll
    for (int i = 0; i < kPatchColumns / kSide; ++i) {
      if (i > 0 && at[2] + i * kSide >= right.rows) break;
      right.template read<kLineAxisB, kIsPartial>(y, at[2] + i * kSide, done);
      multiply_add<Operand>(sums[2 * i], x, y, 0);
      multiply_add<Operand>(sums[2 * i + 1], x, y, 1);
    }
  }

  static __device__ __forceinline__ void scalar_step(Sums& sums, const Reader& left,
                                                     const Reader& right, Triple at, int done) {
    const int row = at[1] + left.lane / 4, column = at[2] + left.lane % 4 * 2;
#pragma unroll 1
    for (int i = done; i < std::min(done + kSide, left.columns); ++i) {
      for_each_pair(sums, [&](float& x, float& y, int down, int across) {
        x += left.element(row + down, i) * right.element(column + across, i);
        y += left.element(row + down, i) * right.element(column + across + 1, i);
      });
    }
  }

  // Through the end of shared memory, which the results do not reach. The first slice gets the sum.
  __device__ __forceinline__ void add_slices(Sums& sums, int slice, int thread,
                                             Shared& shared) const {
    constexpr int kSums = sizeof(Sums) / sizeof(float);
    float* own = reinterpret_cast<float*>(&shared + 1) - kSums * kMostThreads + thread;
#pragma unroll
    for (int i = 0; i < kSums; ++i) own[i * kMostThreads] = sums[i / 4][i % 4];
    __syncthreads();
    if (slice != 0) return;
#pragma unroll 1
    for (int other = 1; other < slices; ++other) {
      own += down.size * across.size * kWarp;
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i / 4][i % 4] += own[i * kMostThreads];
    }
  }

  // Two neighbours in a row, and how many rows and columns they lie past the lane's first sum.
  template <class Visit>
  static __device__ __forceinline__ void for_each_pair(Sums& sums, Visit visit) {
#pragma unroll
    for (int i = 0; i < kPatchColumns / 8; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) visit(sums[i][2 * j], sums[i][2 * j + 1], 8 * j, 8 * i);
    }
  }

  __device__ __forceinline__ void finish(Sums& sums, const Tile& tile, Triple patch,
                                         unsigned thread, Result* results) const {
    const Triple at{patch[0], patch[1] + int(thread % kWarp / 4), patch[2] + int(thread % 4 * 2)};
    const int rows = tile.sizes[1] - at[1], columns = tile.sizes[2] - at[2];
    for_each_pair(sums, [&](float& x, float& y, int, int) { x *= alpha, y *= alpha; });
    if (c.data) {
      const Result* first = addend(tile, at);
      for_each_pair(sums, [&](float& x, float& y, int row, int column) {
        const Result* own = first + row * c.row_stride + column * c.column_stride;
        x += beta * float(row < rows && column < columns ? own[0] : Result());
        y += beta * float(row < rows && column + 1 < columns ? own[c.column_stride] : Result());
      });
    }
    Result* first = results + out.steps.dot(at);
    if (out.line_axis == 2) {
      for_each_pair(sums, [&](float x, float y, int row, int column) {
        const Pair bits = rounded_pair<Result>(x, y);
        void* own = first + row * out.steps[1] + column;
        if (row < rows && column < columns) *static_cast<Pair*>(own) = bits;
      });
      return;
    }
    for_each_pair(sums, [&](float x, float y, int row, int column) {
      Result pair[2];
      const Pair bits = rounded_pair<Result>(x, y);
      memcpy(static_cast<void*>(pair), &bits, sizeof pair);
      Result* own = first + row * out.steps[1] + column * out.steps[2];
      if (row < rows && column < columns) own[0] = pair[0];
      if (row < rows && column + 1 < columns) own[out.steps[2]] = pair[1];
    });
  }
};

// torch_cutlass/planner/cost/small.py follows these choices.
template <class Operand, class Result>
struct SmallGemm {
  using Kernel = SmallProducts<Operand, Result>;

  static constexpr int kSide = Kernel::kSide, kPatchColumns = Kernel::kPatchColumns;
  static constexpr int kRoom = sizeof(typename Kernel::Shared);
  static constexpr int kMostColumns = 128, kMostScalarK = 128;
  // Operands of so many elements are worth a block of their own.
  static constexpr int kSlicedElements = 8192;
  // The blocks that an H100 runs at once.
  static constexpr int kWave = 132 * Kernel::kBlocksPerSm;

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    const int batch = args.batch, m = args.m, n = args.n, k = args.k;
    NamedKernel work{};
    work.sizes = {batch, m, n};
    work.k = k;
    work.a = Kernel::OperandTile::of(args.a, {batch, m, k});
    work.b = Kernel::OperandTile::of(swapped(args.b), {batch, n, k});
    work.out = Kernel::ResultTile::of(args.epilogue.out, work.sizes);
    work.c = args.epilogue.c;
    work.alpha = args.epilogue.alpha;
    work.beta = args.epilogue.beta;
    work.slices = slices(m, n, k);
    choose_tile(work);
    work.is_long = work.depth < k || work.slices > 1;
    work.is_scalar = !work.is_long && is_scalar(m, n, k);
    // A patch that lies across the result's rows takes about a third longer to store.
    if (!work.is_long && !work.is_scalar && 4 * patches(n, m) < 3 * patches(m, n)) {
      transpose(work, args.epilogue.out);
    }

    const auto [group, rows, columns] = work.shape.values;
    const int end_of_out = work.out.place(0, work.shape);
    work.b.place(work.a.place(end_of_out, {group, rows, work.depth}), {group, columns, work.depth});
    work.down = Divisor::of(work.is_scalar ? rows : ceil_div(rows, kSide));
    work.across = Divisor::of(work.is_scalar ? columns : ceil_div(columns, kPatchColumns));
    work.row_tiles = ceil_div(work.sizes[1], rows);
    work.column_tiles = ceil_div(work.sizes[2], columns);
    const int64_t blocks = ceil_div(batch, group) * work.row_tiles * work.column_tiles;
    return launch_blocks(args.header, work, blocks);
  }

  static TcMatrix swapped(TcMatrix matrix) {
    std::swap(matrix.row_stride, matrix.column_stride);
    return matrix;
  }

  static void transpose(Kernel& work, const TcMatrix& out) {
    std::swap(work.a, work.b);
    std::swap(work.sizes.values[1], work.sizes.values[2]);
    std::swap(work.shape.values[1], work.shape.values[2]);
    work.out = Kernel::ResultTile::of(swapped(out), work.sizes);
    work.c = swapped(work.c);
  }

  static int64_t patches(int m, int n) { return ceil_div(m, kSide) * ceil_div(n, kPatchColumns); }

  // By the instructions that one patch takes either way.
  static bool is_scalar(int m, int n, int k) {
    const int64_t elements = std::min(m, +kSide) * std::min(n, +kPatchColumns);
    const int64_t steps = Kernel::kIsFp32 ? k : ceil_div(k, kSide);
    return k <= kMostScalarK && elements * (10 * k + 40) < kWarp * (120 + 40 * steps);
  }

  static int slices(int64_t m, int64_t n, int k) {
    const bool is_long = k > kMostScalarK && (m + n) * k >= kSlicedElements;
    return is_long ? std::max<int>(1, Kernel::kWarps / patches(m, n)) : 1;
  }

  // Starts from a patch for each warp. Then K shrinks until it fits, or else the rows and after
  // them the batch grow, as far as leaves whole waves of blocks.
  static void choose_tile(Kernel& work) {
    const int batch = work.sizes[0], m = work.sizes[1], n = work.sizes[2], k = work.k;
    const int columns = std::min(n, +kMostColumns);
    const int fewest = std::min<int>(m, Kernel::kWarps / ceil_div(columns, kPatchColumns) * kSide);
    const auto fits = [&](int group, int rows, int depth) {
      return work.a.bytes({group, rows, depth}) + work.b.bytes({group, columns, depth}) +
                 work.out.bytes({group, rows, columns}) <= kRoom;
    };
    int group = 1, rows = fewest;
    work.depth = k;
    if (!fits(1, rows, k)) {
      const int step = work.slices * kSide;
      work.depth = step * largest(k / step, [&](int x) { return fits(1, rows, x * step); });
    } else if (work.slices == 1) {
      const int strips = ceil_div(m, kSide);
      const auto rows_of = [&](int x) { return std::min(m, x * kSide); };
      const int most = largest(strips, [&](int x) { return fits(1, rows_of(x), k); });
      rows = std::max(fewest, rows_of(evened(strips, most, batch)));
      if (rows == m) group = evened(batch, largest(batch, [&](int x) { return fits(x, m, k); }), 1);
    }
    work.shape = {group, rows, columns};
  }

  // From 1 up to `limit`.
  template <class Fits>
  static int largest(int limit, Fits fits) {
    int low = 1, high = std::min(limit, +kRoom);
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (fits(middle)) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // The length, up to `most`, whose pieces of so many `copies` of an axis fill their last wave.
  static int evened(int size, int most, int64_t copies) {
    const int64_t waves = ceil_div(copies * ceil_div(size, most), kWave);
    return ceil_div(size, waves * kWave / copies);
  }
};

}  // namespace tc
