// The rest of CUTLASS's Hopper space: other schedules, loads, epilogues, schedulers and types.
#pragma once

#include "kernels/sm90_scaled_gemm.cuh"
#include "kernels/stream_k.cuh"

namespace tc {

// One warp group multiplies, and a block computes one tile.
struct Plain {
  using Mainloop = cutlass::gemm::KernelTmaWarpSpecialized;
  using FastMainloop = cutlass::gemm::KernelTmaWarpSpecializedFP8FastAccum;
  using Epilogue = cutlass::epilogue::TmaWarpSpecialized;
};

template <class Style>
using AsyncMainloop = std::conditional_t<
    std::is_same_v<Style, Plain>, cutlass::gemm::KernelCpAsyncWarpSpecialized,
    std::conditional_t<std::is_same_v<Style, Pingpong>,
                       cutlass::gemm::KernelCpAsyncWarpSpecializedPingpong,
                       cutlass::gemm::KernelCpAsyncWarpSpecializedCooperative>>;

// These two store from registers, and have no bias.
using Direct = cutlass::epilogue::NoSmemWarpSpecialized;
using Turned = cutlass::gemm::EpilogueTransposed;

// `Stores` of void is the style's TMA epilogue. With an `Alignment`, cp.async loads the operands.
template <class Style, class Stores, int Alignment, bool StreamK>
struct Varied : Style {
  static constexpr bool kHasBias = std::is_void_v<Stores>;
  using Epilogue = std::conditional_t<kHasBias, typename Style::Epilogue, Stores>;
  using Mainloop = std::conditional_t<Alignment != 0, AsyncMainloop<Style>, typename Style::Mainloop>;
};

template <class Tile, class Cluster, class Style, class Stores, int Alignment, bool StreamK,
          int Stages, class Mainloop>
struct Sm90Builder<Tile, Cluster, Varied<Style, Stores, Alignment, StreamK>, Stages, Mainloop> {
  using Arch = cutlass::arch::Sm90;
  using TensorOp = cutlass::arch::OpClassTensorOp;
  using BlockTile = Tile;
  static constexpr int kBlocks = cute::size(Cluster{});

  template <class Element>
  static constexpr int kLoaded = Alignment ? Alignment : kTmaAlignment<Element>;
  template <class Source, class Result>
  static constexpr int kRead = kTmaAlignment<std::conditional_t<std::is_void_v<Source>, Result, Source>>;

  template <class Accumulator, class Compute, class Source, class Result, class Layout,
            class Fusion>
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, TensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, Accumulator,
      Compute, Source, Layout, kRead<Source, Result>, Result, Layout, kTmaAlignment<Result>,
      typename Varied<Style, Stores, Alignment, StreamK>::Epilogue, Fusion>::CollectiveOp;

  // CUTLASS counts its stages without the padding that aligns the parts of shared memory.
  static constexpr int kPaddingBytes = 1024;

  template <class A, class LayoutA, class B, class LayoutB, class Accumulator, class Finish>
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      BatchedShape,
      typename cutlass::gemm::collective::CollectiveBuilder<
          Arch, TensorOp, A, LayoutA, kLoaded<A>, B, LayoutB, kLoaded<B>, Accumulator, Tile, Cluster,
          StageCount<Stages, sizeof(typename Finish::SharedStorage) + kPaddingBytes>,
          Mainloop>::CollectiveOp,
      Finish, std::conditional_t<StreamK, cutlass::gemm::StreamKScheduler, void>>;

  template <class NamedKernel>
  static int run(typename NamedKernel::Arguments arguments, const TcGemmArgs& args) {
    static_assert(NamedKernel::SharedStorageSize <=
                  cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);
    // The planner's swizzle fits the tiles of the product, and not those of its transpose. It would
    // also pad a stream-K grid with empty tiles.
    if constexpr (StreamK || std::is_same_v<Stores, Turned>) {
      arguments.scheduler.max_swizzle_size = 1;
    }
    if constexpr (StreamK) {
      const size_t room = stream_k_bytes(args, kBlocks, cute::size<0>(Tile{}) * cute::size<1>(Tile{}));
      if (!args.schedule.partials || NamedKernel::get_workspace_size(arguments) > room) {
        return TC_REFUSED;
      }
    }
    using Gemm = cutlass::gemm::device::GemmUniversalAdapter<NamedKernel>;
    const auto stream = static_cast<cudaStream_t>(args.header.stream);
    return entry_status(Gemm{}.run(arguments, args.schedule.partials, stream));
  }
};

// out = alpha * a @ b + beta * c + bias, where `c` and the bias are of type `Addend`.
template <class Operand, class LayoutA, class LayoutB, class Result, class Accumulator,
          class Addend, bool HasSource, class Tile, class Cluster, class Schedule, int Stages>
struct Sm90VariedGemm {
  using Builder = Sm90Builder<Tile, Cluster, Schedule, Stages>;
  using Compute = std::conditional_t<std::is_integral_v<Accumulator>, Accumulator, float>;
  using Source = std::conditional_t<HasSource, Addend, void>;
  using Fusion = std::conditional_t<
      Schedule::kHasBias,
      cutlass::epilogue::fusion::LinCombPerColBias<Result, Compute, Addend, Source, Compute, 1>,
      cutlass::epilogue::fusion::LinearCombination<Result, Compute, Source, Compute>>;
  using Epilogue =
      typename Builder::template Epilogue<Accumulator, Compute, Source, Result, RowMajor, Fusion>;
  using Kernel =
      typename Builder::template Kernel<Operand, LayoutA, Operand, LayoutB, Accumulator, Epilogue>;

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    const TcEpilogue& epilogue = args.epilogue;
    if ((epilogue.c.data && !HasSource) || (epilogue.bias.data && !Schedule::kHasBias)) {
      return TC_REFUSED;
    }
    auto arguments = dense_arguments<Builder, Kernel, LayoutA, LayoutB>(args);
    if constexpr (HasSource) {
      // The descriptor of `c` must be valid even when a beta of zero keeps it from being read.
      TcMatrix unread{};
      unread.data = epilogue.out.data;
      set_matrix<RowMajor>(arguments.epilogue.ptr_C, arguments.epilogue.dC,
                           epilogue.c.data ? epilogue.c : unread);
    }
    arguments.epilogue.thread.alpha = Compute(epilogue.alpha);
    arguments.epilogue.thread.beta = Compute(epilogue.c.data ? epilogue.beta : 0);
    if constexpr (Schedule::kHasBias) {
      arguments.epilogue.thread.bias_ptr = static_cast<const Addend*>(epilogue.bias.data);
    }
    return Builder::template run<NamedKernel>(arguments, args);
  }
};

}  // namespace tc
