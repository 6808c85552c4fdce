// CUTLASS's builders for Hopper.
#pragma once

#include "kernels/tma_common.cuh"

namespace tc {

struct Cooperative {
  using Mainloop = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
  using FastMainloop = cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8FastAccum;
  using BlockwiseMainloop = cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise;
  using Epilogue = cutlass::epilogue::TmaWarpSpecializedCooperative;
};

struct Pingpong {
  using Mainloop = cutlass::gemm::KernelTmaWarpSpecializedPingpong;
  using FastMainloop = cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum;
  using BlockwiseMainloop = cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8Blockwise;
  using Epilogue = cutlass::epilogue::TmaWarpSpecialized;
};

template <class Tile, class Cluster, class Schedule, int Stages,
          class Mainloop = typename Schedule::Mainloop>
struct Sm90Builder {
  using Arch = cutlass::arch::Sm90;
  using TensorOp = cutlass::arch::OpClassTensorOp;
  using BlockTile = Tile;
  static constexpr int kBlocks = cute::size(Cluster{});

  // `Source` is the type of `c`, or void.
  template <class Accumulator, class Compute, class Source, class Result, class Layout,
            class Fusion>
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, TensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, Accumulator,
      Compute, Source, Layout, kTmaAlignment<Result>, Result, Layout, kTmaAlignment<Result>,
      typename Schedule::Epilogue, Fusion>::CollectiveOp;

  template <class A, class LayoutA, class B, class LayoutB, class Accumulator, class Finish,
            class Problem = BatchedShape>
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      Problem,
      typename cutlass::gemm::collective::CollectiveBuilder<
          Arch, TensorOp, A, LayoutA, kTmaAlignment<A>, B, LayoutB, kTmaAlignment<B>, Accumulator,
          Tile, Cluster, StageCount<Stages, sizeof(typename Finish::SharedStorage)>,
          Mainloop>::CollectiveOp,
      Finish>;

  template <class NamedKernel>
  static int run(const typename NamedKernel::Arguments& arguments, const TcGemmArgs& args) {
    static_assert(NamedKernel::SharedStorageSize <=
                  cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);
    using Gemm = cutlass::gemm::device::GemmUniversalAdapter<NamedKernel>;
    const auto stream = static_cast<cudaStream_t>(args.header.stream);
    return entry_status(Gemm{}.run(arguments, args.groups.workspace, stream));
  }
};

}  // namespace tc
