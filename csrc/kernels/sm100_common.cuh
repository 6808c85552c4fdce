// CUTLASS's builders for Blackwell. These kernels are compiled, never run.
#pragma once

#include "kernels/sm100_tensor_maps.cuh"
#include "kernels/stream_k.cuh"
#include "kernels/tma_common.cuh"

namespace tc {

using Static = cutlass::gemm::StaticPersistentScheduler;
using Dynamic = cutlass::gemm::DynamicPersistentScheduler;
using StreamK = cutlass::gemm::StreamKScheduler;

// `MmaBlocks` compute a tile together. With `DynamicCluster`, SMs that cannot form the whole
// cluster form clusters of just those blocks.
template <int MmaBlocks, class SchedulerTag, bool DynamicCluster>
struct Sm100Schedule {
  static constexpr int kMmaBlocks = MmaBlocks;
  static constexpr bool kDynamicCluster = DynamicCluster;
  using Scheduler = SchedulerTag;

  template <class OneSm, class TwoSms>
  using Either = std::conditional_t<MmaBlocks == 1, OneSm, TwoSms>;
};

// What a main loop asks of the builder, beside its tags for one SM and for two.
template <class OneSmTag, class TwoSmTag>
struct Sm100Loop {
  using OneSm = OneSmTag;
  using TwoSms = TwoSmTag;
  using OpClass = cutlass::arch::OpClassTensorOp;
  static constexpr bool kIsGrouped = false;
};

using PlainLoop = Sm100Loop<cutlass::gemm::KernelTmaWarpSpecialized1SmSm100,
                            cutlass::gemm::KernelTmaWarpSpecialized2SmSm100>;

template <class Tile, class Cluster, class Schedule, int Stages, class Loop = PlainLoop>
struct Sm100Builder {
  using Arch = cutlass::arch::Sm100;
  using OpClass = typename Loop::OpClass;
  // Groups have a scheduler of their own, which is a static one.
  using Scheduler = std::conditional_t<Loop::kIsGrouped, void, typename Schedule::Scheduler>;
  using ClusterType =
      std::conditional_t<Schedule::kDynamicCluster, cute::Shape<int, int, cute::_1>, Cluster>;
  using BlockTile = decltype(cute::shape_div(Tile{}, Shape<Schedule::kMmaBlocks, 1, 1>{}));
  static constexpr int kBlocks = cute::size(Cluster{});
  static constexpr bool kIsMicroscaled =
      std::is_same_v<OpClass, cutlass::arch::OpClassBlockScaledTensorOp>;

  using Mainloop = typename Schedule::template Either<typename Loop::OneSm, typename Loop::TwoSms>;
  using Stores = std::conditional_t<
      Loop::kIsGrouped,
      typename Schedule::template Either<cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm,
                                         cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm>,
      typename Schedule::template Either<cutlass::epilogue::TmaWarpSpecialized1Sm,
                                         cutlass::epilogue::TmaWarpSpecialized2Sm>>;

  // At this width CUTLASS would finish 128 columns at a time, which spill beside their bias. The
  // two buffers of sums overlap by this many columns, which leaves room for the scales' 48.
  using EpilogueTile = std::conditional_t<kIsMicroscaled && cute::size<1>(Tile{}) == 256,
                                          Shape<128, 64>,
                                          cutlass::epilogue::collective::EpilogueTileAuto>;

  // `Source` is the type of `c`, or void.
  template <class Accumulator, class Compute, class Source, class Result, class Layout,
            class Fusion>
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, OpClass, Tile, ClusterType, EpilogueTile, Accumulator, Compute, Source, Layout,
      kTmaAlignment<Result>, Result, Layout, kTmaAlignment<Result>, Stores, Fusion>::CollectiveOp;

  // CUTLASS counts its stages without the padding that aligns the parts of shared memory.
  static constexpr int kPaddingBytes = 1024;

  template <class A, class LayoutA, class B, class LayoutB, class Accumulator, class Finish,
            class Problem = BatchedShape>
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      Problem,
      typename cutlass::gemm::collective::CollectiveBuilder<
          Arch, OpClass, A, LayoutA, kTmaAlignment<A>, B, LayoutB, kTmaAlignment<B>, Accumulator,
          Tile, ClusterType,
          StageCount<Stages, sizeof(typename Finish::SharedStorage) + kPaddingBytes>,
          Mainloop>::CollectiveOp,
      Finish, Scheduler>;

  template <class NamedKernel>
  static int run(typename NamedKernel::Arguments arguments, const TcGemmArgs& args) {
    static_assert(NamedKernel::SharedStorageSize <= cutlass::arch::sm100_smem_capacity_bytes);
    if constexpr (Schedule::kDynamicCluster) {
      arguments.hw_info.cluster_shape = dim3(kClusterM, kClusterN, 1);
      arguments.hw_info.cluster_shape_fallback = dim3(Schedule::kMmaBlocks, 1, 1);
    }
    void* workspace = args.groups.workspace;
    if constexpr (std::is_same_v<Scheduler, Dynamic>) {
      // The grid has a block for each tile. Going along N puts M on its second, short axis.
      const int64_t clusters_m = cute::ceil_div(args.m, int64_t{kBlockRows * kClusterM});
      if (clusters_m * kClusterN > kMaxGridExtent) {
        arguments.scheduler.raster_order = decltype(arguments.scheduler.raster_order)::AlongM;
      }
    } else if constexpr (std::is_same_v<Scheduler, StreamK>) {
      // A swizzle would pad the grid with empty tiles, and split those too.
      arguments.scheduler.max_swizzle_size = 1;
      workspace = args.schedule.partials;
      const size_t room = stream_k_bytes(args, kBlocks, kBlockRows * cute::size<1>(Tile{}));
      if (!workspace || NamedKernel::get_workspace_size(arguments) > room) return TC_REFUSED;
    }

    using Gemm = cutlass::gemm::device::GemmUniversalAdapter<NamedKernel>;
    const auto stream = static_cast<cudaStream_t>(args.header.stream);
    Gemm gemm;
    if (const int error = entry_status(gemm.initialize(arguments, workspace, stream))) return error;
    typename NamedKernel::Params params = gemm.params();
    const dim3 grid = Gemm::get_grid_shape(params);
    if (grid.y > kMaxGridExtent || grid.z > kMaxGridExtent) return TC_REFUSED;
    mend_operand_maps<NamedKernel>(params, arguments);
    if constexpr (kIsMicroscaled) mend_microscale_maps(params.mainloop);
    return entry_status(Gemm::run(params, stream));
  }

 private:
  static constexpr int kBlockRows = cute::size<0>(BlockTile{});
  static constexpr int kClusterM = cute::size<0>(Cluster{});
  static constexpr int kClusterN = cute::size<1>(Cluster{});
  static constexpr int kMaxGridExtent = 65535;
};

}  // namespace tc
