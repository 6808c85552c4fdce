// Batched matrix-vector products: out = alpha * a @ b + beta * c, reading the matrix once.
//
// The operand with the longer side is the matrix, and each row or column of the other a vector.
// An item is one output, or if the matrix runs across K, the outputs of one 16-byte load. Threads
// take turns along an item's K, and then add up their sums in an order that only the sizes set.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/cutlass_common.cuh"
#include "launcher/indexing.cuh"
#include "launcher/warps.cuh"

namespace tc {

// The threads of an SM. Blackwell's code spills with the 64 registers that 1024 leave to each.
#if __CUDA_ARCH__ >= 1000
constexpr int kFullSm = 768;
#else
constexpr int kFullSm = 1024;
#endif

inline TcMatrix transposed(TcMatrix matrix) {
  std::swap(matrix.row_stride, matrix.column_stride);
  return matrix;
}

template <class Operand, class Result, class Sum, bool kAlongK, int kThreads, int kInFlight>
struct MatrixVectorProduct {
  static constexpr int kMostThreads = kThreads;
  // Leaves each thread 16 registers for each of its loads in flight, and at least 64.
  static constexpr int kBlocksPerSm = std::max(1, (kInFlight <= 4 ? kFullSm : 512) / kThreads);
  static constexpr int kRun = sizeof(uint4) / sizeof(Operand);
  static constexpr int kOutputs = kAlongK ? 1 : kRun;
  static constexpr int kDepth = kAlongK ? kRun : 1;

  struct Shared {
    Sum sums[kOutputs][kThreads];
  };

  struct alignas(uint4) Run {
    Operand values[kRun];
  };

  // (length, k), (k, count), and twice (length, count).
  TcMatrix matrix, vectors, c, out;
  int64_t length, count, k, items;
  Sum alpha, beta;
  // A team of threads has 2^lane_bits neighbouring items, and 2^slice_bits threads for each.
  int lane_bits, slice_bits;

  __device__ void operator()(int64_t block, unsigned thread, Shared& shared) const {
    const int lanes = 1 << lane_bits, slice = thread >> lane_bits & ((1 << slice_bits) - 1);
    const int64_t team = (block * kThreads + thread) >> (lane_bits + slice_bits);
    int64_t rest = team * lanes + (thread & (lanes - 1));
    const bool has_item = rest < items;
    const int64_t row = peel(rest, ceil_div(length, kOutputs)) * kOutputs;
    const int64_t column = count == 1 ? 0 : peel(rest, count), batch = rest;

    Sum sums[kOutputs] = {};
    if (has_item) {
      const auto* first = at<const Operand>(matrix, batch, row, 0);
      const auto* vector = at<const Operand>(vectors, batch, 0, column);
      multiply(sums, first, vector, slice, length - row);
    }
    add_slices(sums, thread, shared);
    if (!has_item || slice != 0) return;
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      if (row + i >= length) break;
      Sum value = alpha * sums[i];
      if (c.data) value += beta * Sum(*at<const Result>(c, batch, row + i, column));
      *at<Result>(out, batch, row + i, column) = Result(value);
    }
  }

 private:
  template <class T>
  static __device__ __forceinline__ T* at(const TcMatrix& of, int64_t batch, int64_t row,
                                          int64_t column) {
    return static_cast<T*>(of.data) + batch * of.batch_stride + row * of.row_stride +
           column * of.column_stride;
  }

  // Of elements that lie `gap` apart. Zeros stand for those from `left` on.
  template <bool kIsWhole>
  static __device__ __forceinline__ Run load(const Operand* first, int64_t left, int gap = 1) {
    Run run;
    if constexpr (kIsWhole) {
      const uint4 bits = left > 0 ? *reinterpret_cast<const uint4*>(first) : uint4{};
      memcpy(static_cast<void*>(&run), &bits, sizeof run);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) run.values[i] = i * gap < left ? first[i * gap] : Operand(0);
    }
    return run;
  }

  __device__ __forceinline__ void multiply(Sum (&sums)[kOutputs], const Operand* first,
                                           const Operand* vector, int slice,
                                           int64_t rows_left) const {
    const bool is_whole = kAlongK ? k % kRun == 0 && misalignment(vector) == 0
                                  : matrix.column_stride % kRun == 0 && rows_left >= kRun;
    if (is_whole && misalignment(first) == 0) {
      walk<true>(sums, first, vector, slice, rows_left);
    } else {
      walk<false>(sums, first, vector, slice, rows_left);
    }
  }

  template <bool kIsWhole>
  __device__ __forceinline__ void walk(Sum (&sums)[kOutputs], const Operand* first,
                                       const Operand* vector, int slice,
                                       int64_t rows_left) const {
    constexpr int kLoads = kIsWhole ? kInFlight : kInFlight / 2;
    const int step = kDepth << slice_bits;
    // A K that ends within a run is shared among the threads element by element, so that the loads
    // coalesce.
    const bool is_dealt = !kIsWhole && kAlongK && k % kRun != 0;
    const int gap = is_dealt ? 1 << slice_bits : 1;
#pragma unroll 1
    for (int64_t start = is_dealt ? slice : slice * kDepth; start < k; start += kLoads * step) {
      Run runs[kLoads], factors[kLoads];
#pragma unroll
      for (int turn = 0; turn < kLoads; ++turn) {
        const int64_t depth = start + turn * step;
        if constexpr (kAlongK) {
          runs[turn] = load<kIsWhole>(first + depth, k - depth, gap);
          factors[turn] = load<kIsWhole>(vector + depth, k - depth, gap);
        } else {
          const bool is_inside = depth < k;
          runs[turn] = load<kIsWhole>(first + depth * matrix.column_stride, is_inside * rows_left);
          factors[turn].values[0] = is_inside ? vector[depth * vectors.row_stride] : Operand(0);
        }
      }
#pragma unroll
      for (int turn = 0; turn < kLoads; ++turn) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          sums[i % kOutputs] += Sum(runs[turn].values[i]) * Sum(factors[turn].values[i % kDepth]);
        }
      }
    }
  }

  __device__ __forceinline__ void add_slices(Sum (&sums)[kOutputs], unsigned thread,
                                             Shared& shared) const {
    for (int bit = lane_bits + slice_bits - 1; bit >= lane_bits; --bit) {
      const int distance = 1 << bit;
      if (distance < kWarp) {
#pragma unroll
        for (Sum& sum : sums) sum += __shfl_xor_sync(~0u, sum, distance);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) shared.sums[i][thread] = sums[i];
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) sums[i] += shared.sums[i][thread ^ distance];
      __syncthreads();
    }
  }
};

template <class Operand, class Result, class Sum, bool kAlongK, int kThreads, int kInFlight>
struct Gemv {
  using Kernel = MatrixVectorProduct<Operand, Result, Sum, kAlongK, kThreads, kInFlight>;

  // Threads that keep the memory of the largest GPU busy.
  static constexpr int64_t kEnoughThreads = 1 << 17;
  // Eight loads of 16 bytes fill a line of the caches.
  static constexpr int kLineBits = 3, kWarpBits = 5;

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    const TcEpilogue& epilogue = args.epilogue;
    const bool is_tall = args.m >= args.n;
    NamedKernel work{};
    work.matrix = is_tall ? args.a : transposed(args.b);
    work.vectors = is_tall ? args.b : transposed(args.a);
    work.c = is_tall ? epilogue.c : transposed(epilogue.c);
    work.out = is_tall ? epilogue.out : transposed(epilogue.out);
    work.length = std::max(args.m, args.n);
    work.count = std::min(args.m, args.n);
    work.k = args.k;
    work.items = args.batch * work.count * ceil_div(work.length, Kernel::kOutputs);
    work.alpha = epilogue.alpha;
    work.beta = epilogue.beta;
    form_teams(work);
    return launch_blocks(args.header, work, ceil_div(work.items, kThreads >> work.slice_bits));
  }

  // K gets as many threads as it takes to read whole cache lines, or to fill the GPU.
  static void form_teams(Kernel& work) {
    const int64_t loads = ceil_div(work.k, Kernel::kDepth);
    const int64_t across = ceil_div(work.length, Kernel::kOutputs);
    int lanes = 0, slices = 0;
    while (!kAlongK && lanes < kLineBits && 1 << lanes < across) ++lanes;
    while (lanes + slices < kLineBits && 1 << slices < loads) ++slices;
    const auto is_wanted = [&] {
      return (kAlongK && slices < kWarpBits) || work.items << slices < kEnoughThreads;
    };
    while (1 << (lanes + slices) < kThreads && kInFlight << slices < loads && is_wanted()) ++slices;
    while (!kAlongK && lanes < kWarpBits && 1 << lanes < across &&
           1 << (lanes + slices) < kThreads) {
      ++lanes;
    }
    work.lane_bits = lanes;
    work.slice_bits = slices;
  }
};

}  // namespace tc
