// A persistent implicit GEMM for Hopper. One thread loads with TMA's im2col mode, and two warp
// groups multiply: each its own tiles by turns (pingpong), or both the same (cooperative).
#pragma once

#include "cute/tensor.hpp"
#include "cutlass/arch/barrier.h"
#include "cutlass/arch/reg_reconfig.h"
#include "kernels/conv/launch.cuh"
#include "kernels/conv/parts.cuh"
#include "kernels/conv/sm90_loads.cuh"
#include "kernels/conv/sm90_stores.cuh"

namespace tc::conv {

constexpr int kGroupThreads = 128, kSm90Threads = 3 * kGroupThreads;

template <int kRank>
struct Sm90Launch {
  CUtensorMap a, b;
  Geometry<kRank> problem;
  int across, down, tiles;
  int steps;  // The K steps of each tile.
};

template <class Kernel, class Launch>
__global__ void __launch_bounds__(kSm90Threads, 1)
    sm90_kernel(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) char sm90_memory[];
  Kernel::run(launch, *reinterpret_cast<typename Kernel::Shared*>(sm90_memory));
}

template <class Element, int kRank, Pass kPass, int kM, int kN, bool kPingpong, int kStages>
struct Sm90Conv {
  using Geometry = conv::Geometry<kRank>;
  using Launch = Sm90Launch<kRank>;
  using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
  using Barrier = cutlass::arch::ClusterBarrier;
  // Warp groups that share a tile.
  static constexpr int kSharers = kPingpong ? 1 : 2;

  static constexpr auto kMajorA = kPass == kWgrad ? cute::GMMA::Major::MN : cute::GMMA::Major::K;
  static constexpr auto kMajorB = kPass == kFprop ? cute::GMMA::Major::K : cute::GMMA::Major::MN;
  using Mma = decltype(cute::make_tiled_mma(
      cute::GMMA::ss_op_selector<Element, Element, float,
                                 cute::Shape<cute::_64, cute::Int<kN>, cute::_64>, kMajorA,
                                 kMajorB>(),
      cute::Layout<cute::Shape<cute::Int<kSharers>, cute::_1, cute::_1>>{}));

  // Either way, each 64 of M or N are one box.
  template <int kSize, cute::GMMA::Major kMajor>
  using Stages = decltype(cute::tile_to_shape(
      cute::GMMA::Layout_SW128_Atom<Element, kMajor>{},
      cute::Shape<cute::Int<kSize>, cute::_64, cute::Int<kStages>>{},
      cute::Step<cute::_2, cute::_1, cute::_3>{}));

  struct Tile {
    int row, column, split;

    __device__ Tile(const Launch& launch, int index)
        : row(index / launch.across % launch.down * kM),
          column(index % launch.across * kN),
          split(index / launch.across / launch.down) {}
  };

  struct Kernel {
    struct Shared {
      char a[kStages][kM / kBox][kBoxBytes], b[kStages][kN / kBox][kBoxBytes];
      Staging staging[8];
      uint64_t full[kStages], empty[kStages], turn[2];
    };

    __device__ __forceinline__ static void run(const Launch& launch, Shared& shared) {
      if (threadIdx.x == 0) {
        for (uint64_t& barrier : shared.full) Barrier::init(&barrier, 1);
        for (uint64_t& barrier : shared.empty) Barrier::init(&barrier, 4 * kSharers);
        for (uint64_t& barrier : shared.turn) Barrier::init(&barrier, 4);
        cutlass::arch::fence_barrier_init();
        cutlass::arch::fence_view_async_shared();
      }
      __syncthreads();
      tc::detail::wait_for_previous_kernel();
      const int warp = cutlass::canonical_warp_idx_sync();
      if (warp < 4) {
        cutlass::arch::warpgroup_reg_dealloc<56>();
        if (warp == 0 && cute::elect_one_sync()) produce(launch, shared);
      } else {
        cutlass::arch::warpgroup_reg_alloc<224>();
        consume(launch, shared, warp - 4);
      }
    }

    __device__ __forceinline__ static void produce(const Launch& launch, Shared& shared) {
      const Geometry& problem = launch.problem;
      unsigned position = 0;
      for (int index = blockIdx.x; index < launch.tiles; index += gridDim.x) {
        const Tile tile(launch, index);
        const Point corner = problem.corner(problem.pixel(tile.row));
        // wgrad's boxes past the last repeat it, and are not stored.
        Point taps[kN / kBox];
#pragma unroll
        for (int i = 0; i < kN / kBox; ++i) {
          const int column = min(tile.column + i * kBox, problem.depth - kBox);
          taps[i] = problem.in_window(problem.tap(column));
        }
#pragma unroll 1
        for (int step = 0; step < launch.steps; ++step, ++position) {
          const unsigned stage = position % kStages;
          uint64_t* full = &shared.full[stage];
          const Point at = kPass == kWgrad
                               ? problem.pixel((tile.split * launch.steps + step) * kBox)
                               : problem.tap(step * kBox);
          Barrier::wait(&shared.empty[stage], (position / kStages & 1) ^ 1);
          FullBarrier::arrive_and_expect_tx(full, (kM + kN) / kBox * kBoxBytes);
          if constexpr (kPass == kWgrad) {
#pragma unroll
            for (int i = 0; i < kM / kBox; ++i) {
              const Point filters{tile.row + i * kBox, {}};
              load_windows<kRank>(launch.a, full, shared.a[stage][i], at, filters);
            }
#pragma unroll
            for (int i = 0; i < kN / kBox; ++i) {
              load_windows<kRank>(launch.b, full, shared.b[stage][i], problem.corner(at), taps[i]);
            }
          } else {
            load_windows<kRank>(launch.a, full, shared.a[stage], corner, problem.in_window(at));
            const Point tap = problem.in_weight(at);
            if constexpr (kPass == kFprop) {
              load_weight(launch.b, full, shared.b[stage], tap, tap.other, tile.column);
            } else {
#pragma unroll
              for (int i = 0; i < kN / kBox; ++i) {
                const int filter = tile.column + i * kBox;
                load_weight(launch.b, full, shared.b[stage][i], tap, filter, tap.other);
              }
            }
          }
        }
      }
    }

    __device__ __forceinline__ static void consume(const Launch& launch, Shared& shared,
                                                   int warp) {
      using namespace cute;
      const int group = warp / 4, share = kPingpong ? 0 : group;
      const bool leads = threadIdx.x % 32 == 0;
      Mma mma;
      const auto own = mma.get_slice(share * kGroupThreads);
      const auto a = own.make_fragment_A(own.partition_A(make_tensor(
          make_smem_ptr(reinterpret_cast<Element*>(shared.a)), Stages<kM, kMajorA>{})));
      const auto b = own.make_fragment_B(own.partition_B(make_tensor(
          make_smem_ptr(reinterpret_cast<Element*>(shared.b)), Stages<kN, kMajorB>{})));
      auto sums = partition_fragment_C(mma, Shape<Int<kM>, Int<kN>>{});

      // `round` counts the block's tiles.
      for (int round = kPingpong ? group : 0; blockIdx.x + round * gridDim.x < launch.tiles;
           round += 2 / kSharers) {
        // Taking turns also keeps a warp group from mistaking an earlier phase of a stage for its
        // own.
        if constexpr (kPingpong) Barrier::wait(&shared.turn[group], (round / 2 & 1) ^ group ^ 1);
        clear(sums);
        unsigned position = unsigned(round) * launch.steps;
        warpgroup_fence_operand(sums);
#pragma unroll 1
        for (int step = 0; step < launch.steps; ++step, ++position) {
          const int stage = position % kStages;
          Barrier::wait(&shared.full[stage], position / kStages & 1);
          warpgroup_arrive();
#pragma unroll
          for (int k = 0; k < size<2>(a); ++k) {
            cute::gemm(mma, a(_, _, k, stage), b(_, _, k, stage), sums);
          }
          warpgroup_commit_batch();
          warpgroup_wait<1>();
          if (step > 0 && leads) Barrier::arrive(&shared.empty[(position - 1) % kStages]);
        }
        if (kPingpong && leads) Barrier::arrive(&shared.turn[group ^ 1]);
        warpgroup_wait<0>();
        warpgroup_fence_operand(sums);
        if (launch.steps > 0 && leads) Barrier::arrive(&shared.empty[(position - 1) % kStages]);

        const Tile tile(launch, blockIdx.x + round * gridDim.x);
#pragma unroll
        for (int m = 0; m < size<1>(sums); ++m) {
          const int row = tile.row + (m * kSharers + share) * 64 + warp % 4 * 16;
          if constexpr (kPass == kWgrad) {
            store_part<kN>(launch.problem, sums(_, m, 0), tile.split, row, tile.column);
          } else {
            store_rows<Element, kN>(launch.problem, sums(_, m, 0), row, tile.column,
                                    shared.staging[warp]);
          }
        }
      }
    }
  };

  template <class NamedKernel>
  static int launch(const TcConvArgs& args) {
    const Geometry problem(args, kBox);
    const int across = tiles_in(problem.columns(kPass), kN);
    const int down = tiles_in(problem.rows(kPass), kM);
    const int steps = kPass == kWgrad ? args.split_steps : problem.depth / kBox;
    const int64_t tiles = int64_t{across} * down * args.splits;
    if (args.groups != 1 || tiles > INT32_MAX / 2) return TC_REFUSED;
    Launch launch{{}, {}, problem, across, down, int(tiles), steps};
    if (steps > 0) {
      const bool has_maps =
          kPass == kWgrad ? map_windows(launch.a, args, kRank, true, kBox) &&
                                map_windows(launch.b, args, kRank, false, kBox)
                          : map_windows(launch.a, args, kRank, false, kM) &&
                                map_weight(launch.b, args, kPass, kPass == kFprop ? kN : kBox);
      if (!has_maps) return TC_REFUSED;
    }
    static_assert(sizeof(typename Kernel::Shared) <= 227 * 1024);
    const int error =
        launch_with_memory(sm90_kernel<NamedKernel, Launch>, launch, args.header,
                           std::min(launch.tiles, args.workers), kSm90Threads,
                           sizeof(typename Kernel::Shared), args.header.dependent_launch);
    if constexpr (kPass == kWgrad) {
      if (!error) return add_parts<NamedKernel, float, Element>(problem);
    }
    return error;
  }
};

}  // namespace tc::conv
