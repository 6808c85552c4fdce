// CUTLASS's 2:4-sparse GEMM on Hopper.
#pragma once

// Without these a tile of, say, 208 columns would take 13 instructions of 16.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <algorithm>

#include "kernels/sm90_common.cuh"
#include "kernels/sparse_abi.h"

namespace tc {

// One warp group, and a block for each tile.
struct SparsePlain {
  using Mainloop = cutlass::gemm::KernelTmaWarpSpecialized;
  using FastMainloop = cutlass::gemm::KernelTmaWarpSpecializedFP8FastAccum;
  using Epilogue = cutlass::epilogue::TmaWarpSpecialized;
};

// CUTLASS's own count sets room for barriers aside twice, which costs the largest tiles a stage.
template <class Epilogue>
constexpr int sparse_stages(int stage_bytes) {
  using Staging = typename Epilogue::TensorStorage;
  constexpr int kMostStages = 16, kBarrierBytes = std::max<int>(512, alignof(Staging));
  constexpr int room = cutlass::gemm::collective::detail::sm90_smem_capacity_bytes -
                       int{sizeof(Staging)} - kBarrierBytes;
  return std::min(kMostStages, room / stage_bytes);
}

// `Stages` of 0 fills the shared memory. `BlockK` is the K of a block of the stored metadata.
template <class A, class LayoutA, class B, class LayoutB, class Result, class Accumulator,
          bool FastAccum, int BlockK, class Tile, class Cluster, class Schedule, int Stages>
struct Sm90SparseGemm {
  static constexpr int kTileM = cute::size<0>(Tile{}), kTileN = cute::size<1>(Tile{}),
                       kTileK = cute::size<2>(Tile{});
  // The columns of `a` that one byte of metadata describes.
  static constexpr int kColumnsPerByte = sizeof(A) == 4 ? 4 : 8;
  static constexpr bool kPromotes = sizeof(A) == 1 && !std::is_integral_v<A> && !FastAccum;

  using Compute = std::conditional_t<std::is_integral_v<Accumulator>, Accumulator, float>;
  // An alignment of 1 keeps a partial tile from reading past the bias.
  using Bias = cutlass::epilogue::fusion::Sm90ColBroadcast<
      0, Tile, Result, Compute, cute::Stride<cute::_1, cute::_0, cute::_0>, /*Alignment=*/1>;
  using Fusion = cutlass::epilogue::fusion::Sm90EVT<
      cutlass::epilogue::fusion::Sm90Compute<cutlass::plus, Result, Compute,
                                             cutlass::FloatRoundStyle::round_to_nearest>,
      cutlass::epilogue::fusion::Sm90AccFetch, Bias>;
  using Epilogue = typename Sm90Builder<Tile, Cluster, Schedule, Stages>::template Epilogue<
      Accumulator, Compute, void, Result, RowMajor, Fusion>;

  static constexpr int kStageBytes =
      (kTileM / 2 + kTileN) * kTileK * sizeof(A) + kTileM * kTileK / kColumnsPerByte;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassSparseTensorOp, A, LayoutA, 2 * kTmaAlignment<A>,
      B, LayoutB, kTmaAlignment<B>, Accumulator, Tile, Cluster,
      cutlass::gemm::collective::StageCount<Stages ? Stages : sparse_stages<Epilogue>(kStageBytes)>,
      std::conditional_t<FastAccum, typename Schedule::FastMainloop,
                         typename Schedule::Mainloop>>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<BatchedShape, Mainloop, Epilogue>;

  using MetaBlock = typename Mainloop::SparseConfig::TensorEAtom;
  static_assert(cute::size<0>(MetaBlock{}) == 64 && cute::size<1>(MetaBlock{}) == BlockK,
                "This tile reads its metadata in another format than the stored one.");

  // CUTLASS's `fill_layoutA` and `fill_layoutE` allow no gaps, and multiply sizes in 32 bits.
  // The strides of both layouts count elements of the dense matrix.
  static typename Mainloop::LayoutA values_layout(const TcSparseArgs& args) {
    constexpr int kKept = sizeof(A) == 4 ? 1 : 2;
    const int columns = cutlass::ceil_div(int(args.k), 2 * kKept) * kKept;
    const auto shape = cute::make_shape(int(args.m), cute::make_shape(cute::_2{}, columns), 1);
    const int64_t leading = 2 * leading_stride<LayoutA>(args.values);
    if constexpr (std::is_same_v<LayoutA, RowMajor>) {
      return {shape, {leading, {}, 0}};
    } else {
      return {shape, {{}, {{}, leading}, 0}};
    }
  }

  static typename Mainloop::LayoutE meta_layout(const TcSparseArgs& args) {
    auto shape = typename Mainloop::LayoutE{}.shape();
    auto stride = typename Mainloop::LayoutE{}.stride();
    cute::get<0, 1>(shape) = cutlass::ceil_div(int(args.m), 64);
    cute::get<1, 1>(shape) = cutlass::ceil_div(int(args.k), BlockK);
    cute::get<2>(shape) = 1;
    cute::get<1, 1>(stride) = args.meta.row_stride * kColumnsPerByte;
    cute::get<2>(stride) = 0;
    return {shape, stride};
  }

  static typename Kernel::Arguments arguments_of(const TcSparseArgs& args) {
    typename Kernel::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {int(args.m), int(args.n), int(args.k), 1};

    auto& mainloop = arguments.mainloop;
    mainloop.ptr_A = static_cast<const A*>(args.values.data);
    mainloop.layout_a = values_layout(args);
    mainloop.ptr_E = static_cast<const typename Mainloop::ElementE*>(args.meta.data);
    mainloop.layout_e = meta_layout(args);
    set_matrix<LayoutB>(mainloop.ptr_B, mainloop.dB, args.b);
    // After each stage, whose instructions take 64 of K.
    if constexpr (kPromotes) mainloop.mma_promotion_interval = kTileK / 64;

    set_matrix<RowMajor>(arguments.epilogue.ptr_D, arguments.epilogue.dD, args.out);
    arguments.epilogue.thread = {{}, {static_cast<const Result*>(args.bias.data)}, {}};

    using Raster = decltype(arguments.scheduler.raster_order);
    arguments.scheduler.raster_order = args.schedule.along_m ? Raster::AlongM : Raster::AlongN;
    arguments.hw_info.device_id = args.header.device;
    arguments.hw_info.max_active_clusters = args.schedule.workers;
    arguments.hw_info.sm_count = args.schedule.workers * cute::size(Cluster{});
    return arguments;
  }

  template <class NamedKernel>
  static int launch(const TcSparseArgs& args) {
    static_assert(NamedKernel::SharedStorageSize <=
                  cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);
    using Gemm = cutlass::gemm::device::GemmUniversalAdapter<NamedKernel>;
    const auto stream = static_cast<cudaStream_t>(args.header.stream);
    Gemm gemm;
    if (const int status = entry_status(gemm.initialize(arguments_of(args), nullptr, stream))) {
      return status;
    }
    auto params = gemm.params();
    if constexpr (!std::is_same_v<Schedule, SparsePlain>) {
      // Given a swizzle, CUTLASS pads both axes of the grid to it, though it swizzles only one.
      auto& scheduler = params.scheduler;
      const uint32_t across =
          args.schedule.along_m ? scheduler.problem_tiles_n_ : scheduler.problem_tiles_m_;
      const int group = args.schedule.group;
      if (group < 1 || group & (group - 1) || across % group) return TC_REFUSED;
      scheduler.log_swizzle_size_ = __builtin_ctz(group);
    }
    return entry_status(Gemm::run(params, stream));
  }
};

}  // namespace tc
