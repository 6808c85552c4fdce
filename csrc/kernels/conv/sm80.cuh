// Implicit GEMM on CUTLASS's SM80-style main loop, with tensor cores or SIMT. A block has one tile.
#pragma once

#include "kernels/conv/gather.cuh"
#include "kernels/conv/launch.cuh"
#include "kernels/conv/parts.cuh"
#include "kernels/conv/results.cuh"
#include "kernels/staged_sums.cuh"
// clang-format off: CUTLASS's headers need this order.
#include "cutlass/gemm/threadblock/default_mma.h"
#include "cutlass/conv/threadblock/implicit_gemm_multistage.h"
// clang-format on

namespace tc::conv {

using TensorOp = cutlass::arch::OpClassTensorOp;
using Simt = cutlass::arch::OpClassSimt;
template <int M, int N, int K>
using Sizes = cutlass::gemm::GemmShape<M, N, K>;

template <class Kernel, class Geometry>
__global__ void __launch_bounds__(Kernel::kThreads)
    sm80_kernel(const __grid_constant__ Geometry problem) {
  extern __shared__ __align__(128) char sm80_memory[];
  Kernel::run(problem, *reinterpret_cast<typename Kernel::Shared*>(sm80_memory));
}

template <class Element, int kRank, Pass kPass, class Sum, class Tile, class WarpTile,
          class Instruction, class OpClass, int kStages, int kRun>
struct Sm80Conv {
  using Geometry = conv::Geometry<kRank>;
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  using Core = cutlass::gemm::threadblock::DefaultMmaCore<
      Tile, WarpTile, Instruction, Element,
      std::conditional_t<kPass == kWgrad, ColumnMajor, RowMajor>, Element,
      std::conditional_t<kPass == kFprop, ColumnMajor, RowMajor>, Sum, RowMajor, OpClass, kStages,
      std::conditional_t<std::is_integral_v<Sum>, cutlass::arch::OpMultiplyAddSaturate,
                         cutlass::arch::OpMultiplyAdd>>;
  using MapA = typename Core::IteratorThreadMapA;
  using MapB = typename Core::IteratorThreadMapB;
  template <class Map, class Fixed, class Moving, bool kIsKMajor, bool kIsWindow>
  using Operand = Gather<Geometry, Element, Map, Fixed, Moving, kIsKMajor, kIsWindow, Tile::kK>;
  using A =
      std::conditional_t<kPass == kWgrad, Operand<MapA, Filters<false>, PixelsOfY, false, false>,
                         Operand<MapA, PixelsOfX, Taps<kRun, false>, true, true>>;
  using B =
      std::conditional_t<kPass == kWgrad, Operand<MapB, Taps<1, false>, PixelsOfX, false, true>,
                         Operand<MapB, Filters<true>, Taps<kRun, true>, kPass == kFprop, false>>;
  static constexpr int kVector = MapA::kElementsPerAccess;
  static_assert(kVector == MapB::kElementsPerAccess);
  static_assert(kVector == (sizeof(Element) > 2 ? 1 : 128 / cutlass::sizeof_bits<Element>::value));
  // Neighbouring windows overlap, which the L1 cache can serve.
  static constexpr auto kCached = cutlass::arch::CacheOperation::Always;
  using Mainloop = cutlass::conv::threadblock::ImplicitGemmMultistage<
      Tile, A, typename Core::SmemIteratorA, kCached, B, typename Core::SmemIteratorB, kCached,
      typename Core::MmaPolicy, kStages>;

  struct Kernel {
    using Warps = typename Mainloop::WarpCount;
    static constexpr int kThreads = 32 * Warps::kCount;
    static constexpr int kPitch = Tile::kN + 4;

    // A third level of FP32 sums, where registers allow: cuDNN splits K if pixels are few.
    static constexpr bool kAddsInRuns = std::is_same_v<Element, float> && WarpTile::kMN <= 32 * 32;
    static constexpr int kRunSteps = 24;

    struct Sums {
      Sum values[Tile::kM][kPitch];
      int64_t row_offsets[Tile::kM];
    };
    union Shared {
      typename Mainloop::SharedStorage stages;
      Sums sums;
    };

    __device__ __forceinline__ static void run(const Geometry& problem, Shared& shared) {
      const int across = tiles_in(problem.columns(kPass), Tile::kN);
      const int down = tiles_in(problem.rows(kPass), Tile::kM);
      // Neighbouring blocks take neighbouring groups, whose channels share cache lines.
      const int group = blockIdx.x % problem.groups, tile = blockIdx.x / problem.groups;
      const int column = tile % across * Tile::kN, row = tile / across % down * Tile::kM;
      const int split = tile / across / down;
      const int steps = kPass == kWgrad ? problem.split_steps : tiles_in(problem.depth, Tile::kK);
      const int first_k = split * steps * Tile::kK;

      const int warp = cutlass::canonical_warp_idx_sync(), lane = threadIdx.x % 32;
      const auto multiply = [&](int first_step, int count) {
        const int k = first_k + first_step * Tile::kK;
        const A a(problem, kPass == kWgrad ? problem.y : problem.x, group, row, k);
        const B b(problem, kPass == kWgrad ? problem.x : problem.weight, group, column, k);
        typename Mainloop::FragmentC part;
        part.clear();
        Mainloop(shared.stages, threadIdx.x, warp, lane)(count, part, a, b, part);
        return part;
      };
      auto sums = multiply(0, kAddsInRuns ? min(steps, kRunSteps) : steps);
      if constexpr (kAddsInRuns) {
        for (int step = kRunSteps; step < steps; step += kRunSteps) {
          sums = sums + multiply(step, min(steps - step, kRunSteps));
        }
      }

      typename Mainloop::Operator::IteratorC own({shared.sums.values[0], RowMajor(kPitch)}, lane);
      own.add_tile_offset({warp % Warps::kM, warp / Warps::kM});
      own.store(sums);
      if constexpr (kPass != kWgrad) {
        for (int i = threadIdx.x; i < Tile::kM; i += kThreads) {
          shared.sums.row_offsets[i] = group * problem.y.group + problem.y_offset(row + i);
        }
      }
      __syncthreads();
      store(problem, shared.sums, split, group, row, column);
    }

    __device__ __forceinline__ static void store(const Geometry& problem, const Sums& sums,
                                                 int split, int64_t group, int row, int column) {
      // Lanes run along whichever axis is contiguous.
      const bool along_rows = kPass != kWgrad && problem.y.channel != 1;
#pragma unroll 2
      for (unsigned index = threadIdx.x; index < Tile::kMN; index += kThreads) {
        const int i = along_rows ? index % Tile::kM : index / Tile::kN;
        const int j = along_rows ? index / Tile::kM : index % Tile::kN;
        if (row + i >= problem.rows(kPass) || column + j >= problem.columns(kPass)) continue;
        if constexpr (kPass == kWgrad) {
          const int64_t part = (problem.first_part + split) * problem.part_size();
          const int64_t offset = (group * problem.filters + row + i) * problem.depth + column + j;
          static_cast<Sum*>(problem.parts)[part + offset] = sums.values[i][j];
        } else {
          store_result<Element>(problem, sums.row_offsets[i] + (column + j) * problem.y.channel,
                                group * problem.filters + column + j, sums.values[i][j]);
        }
      }
    }
  };

  template <class NamedKernel>
  static int launch(const TcConvArgs& args) {
    const Geometry problem(args, kVector);
    const int64_t blocks = int64_t{tiles_in(problem.rows(kPass), Tile::kM)} *
                           tiles_in(problem.columns(kPass), Tile::kN) * args.groups * args.splits;
    if (blocks > INT32_MAX) return TC_REFUSED;
    const int error =
        launch_with_memory(sm80_kernel<NamedKernel, Geometry>, problem, args.header, blocks,
                           Kernel::kThreads, sizeof(typename Kernel::Shared), false);
    if constexpr (kPass == kWgrad) {
      if (!error) return add_parts<NamedKernel, Sum, Element>(problem);
    }
    return error;
  }
};

}  // namespace tc::conv
