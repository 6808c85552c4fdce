// CUTLASS's TMA warp-specialised GEMM: out = alpha * a @ b + beta * c + bias.
#pragma once

#include "kernels/cutlass_common.cuh"
// clang-format off: CUTLASS's headers need this order.
#include "cute/tensor.hpp"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/device/gemm_universal_adapter.h"
// clang-format on

namespace tc {

struct Cooperative {
  using Mainloop = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
  using Epilogue = cutlass::epilogue::TmaWarpSpecializedCooperative;
};

struct Pingpong {
  using Mainloop = cutlass::gemm::KernelTmaWarpSpecializedPingpong;
  using Epilogue = cutlass::epilogue::TmaWarpSpecialized;
};

template <int... Sizes>
using Shape = cute::Shape<cute::Int<Sizes>...>;

// `Stages` of 0 fills the shared memory.
template <class Operand, class LayoutA, class LayoutB, class Result, class Accumulator, class Tile,
          class Cluster, class Schedule, int Stages>
struct Sm90Gemm {
  using Arch = cutlass::arch::Sm90;
  using TensorOp = cutlass::arch::OpClassTensorOp;
  using RowMajor = cutlass::layout::RowMajor;
  static constexpr int kOperandAlignment = 16 / sizeof(Operand);
  static constexpr int kResultAlignment = 16 / sizeof(Result);

  using Fusion = cutlass::epilogue::fusion::LinCombPerColBias<Result, Accumulator, Result, Result,
                                                              Accumulator, /*AlignmentBias=*/1>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, TensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, Accumulator,
      Accumulator, Result, RowMajor, kResultAlignment, Result, RowMajor, kResultAlignment,
      typename Schedule::Epilogue, Fusion>::CollectiveOp;
  using StageCount = std::conditional_t<
      Stages == 0,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      cutlass::gemm::collective::StageCount<Stages>>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Arch, TensorOp, Operand, LayoutA, kOperandAlignment, Operand, LayoutB, kOperandAlignment,
      Accumulator, Tile, Cluster, StageCount, typename Schedule::Mainloop>::CollectiveOp;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;

  // Of a matrix stride, CUTLASS keeps the unit one in the type and the other two as values.
  template <class Layout, class Stride>
  static void set_stride(Stride& stride, const TcMatrix& matrix) {
    constexpr int dynamic = cute::is_static_v<decltype(cute::get<0>(Stride{}))> ? 1 : 0;
    cute::get<dynamic>(stride) = leading_stride<Layout>(matrix);
    cute::get<2>(stride) = matrix.batch_stride;
  }

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    using Gemm = cutlass::gemm::device::GemmUniversalAdapter<NamedKernel>;
    const TcEpilogue& epilogue = args.epilogue;
    // The descriptor of `c` must be valid even when a beta of zero keeps it from being read.
    const TcMatrix& c = epilogue.c.data ? epilogue.c : epilogue.out;

    typename Gemm::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {int(args.m), int(args.n), int(args.k), int(args.batch)};
    arguments.mainloop.ptr_A = static_cast<const Operand*>(args.a.data);
    arguments.mainloop.ptr_B = static_cast<const Operand*>(args.b.data);
    set_stride<LayoutA>(arguments.mainloop.dA, args.a);
    set_stride<LayoutB>(arguments.mainloop.dB, args.b);
    arguments.epilogue.ptr_C = static_cast<const Result*>(c.data);
    arguments.epilogue.ptr_D = static_cast<Result*>(epilogue.out.data);
    set_stride<RowMajor>(arguments.epilogue.dC, c);
    set_stride<RowMajor>(arguments.epilogue.dD, epilogue.out);
    arguments.epilogue.thread.alpha = Accumulator(epilogue.alpha);
    arguments.epilogue.thread.beta = Accumulator(epilogue.c.data ? epilogue.beta : 0);
    arguments.epilogue.thread.bias_ptr = static_cast<const Result*>(epilogue.bias.data);

    using Raster = decltype(arguments.scheduler.raster_order);
    arguments.scheduler.raster_order = args.schedule.along_m ? Raster::AlongM : Raster::AlongN;
    arguments.scheduler.max_swizzle_size = args.schedule.group;
    arguments.hw_info.device_id = args.header.device;
    arguments.hw_info.max_active_clusters = args.schedule.workers;
    arguments.hw_info.sm_count = args.schedule.workers * cute::size(Cluster{});
    const auto stream = static_cast<cudaStream_t>(args.header.stream);
    return entry_status(Gemm{}.run(arguments, /*workspace=*/nullptr, stream));
  }
};

}  // namespace tc
