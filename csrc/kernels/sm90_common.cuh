// The parts of CUTLASS's TMA warp-specialised kernels that every operation shares.
#pragma once

#include "kernels/cutlass_common.cuh"
// clang-format off: CUTLASS's headers need this order.
#include "cute/tensor.hpp"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/device/gemm_universal_adapter.h"
// clang-format on

namespace tc {

using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

template <int... Sizes>
using Shape = cute::Shape<cute::Int<Sizes>...>;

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

// Elements in 16 bytes. CUTLASS names an operand that has scales by a tuple, its own type first.
template <class Element>
constexpr int kTmaAlignment = 128 / cutlass::sizeof_bits<Element>::value;
template <class Element, class Scale>
constexpr int kTmaAlignment<cute::tuple<Element, Scale>> = kTmaAlignment<Element>;

// CUTLASS's builders, for one blocking. `Stages` of 0 fills the shared memory.
template <class Tile, class Cluster, class Schedule, int Stages>
struct Sm90Builder {
  using Arch = cutlass::arch::Sm90;
  using TensorOp = cutlass::arch::OpClassTensorOp;

  // `Source` is the type of `c`, or void.
  template <class Accumulator, class Compute, class Source, class Result, class Layout,
            class Fusion>
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, TensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, Accumulator,
      Compute, Source, Layout, kTmaAlignment<Result>, Result, Layout, kTmaAlignment<Result>,
      typename Schedule::Epilogue, Fusion>::CollectiveOp;

  template <class Finish>
  using StageCount = std::conditional_t<
      Stages == 0,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Finish::SharedStorage)>,
      cutlass::gemm::collective::StageCount<Stages>>;

  template <class A, class LayoutA, class B, class LayoutB, class Accumulator, class Finish,
            class Mainloop = typename Schedule::Mainloop>
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      cute::Shape<int, int, int, int>,
      typename cutlass::gemm::collective::CollectiveBuilder<
          Arch, TensorOp, A, LayoutA, kTmaAlignment<A>, B, LayoutB, kTmaAlignment<B>, Accumulator,
          Tile, Cluster, StageCount<Finish>, Mainloop>::CollectiveOp,
      Finish>;
};

// Of a matrix stride, CUTLASS keeps the unit one in the type and the other two as values.
template <class Layout, class Element, class Stride>
void set_matrix(Element*& data, Stride& stride, const TcMatrix& matrix) {
  constexpr int dynamic = cute::is_static_v<decltype(cute::get<0>(Stride{}))> ? 1 : 0;
  data = static_cast<Element*>(matrix.data);
  cute::get<dynamic>(stride) = leading_stride<Layout>(matrix);
  cute::get<2>(stride) = matrix.batch_stride;
}

// What every kernel takes: the sizes, the operands, `out` and the schedule.
template <class Kernel, class LayoutA = RowMajor, class LayoutB = ColumnMajor,
          class LayoutOut = RowMajor>
typename Kernel::Arguments sm90_arguments(const TcGemmArgs& args) {
  typename Kernel::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = {int(args.m), int(args.n), int(args.k), int(args.batch)};
  set_matrix<LayoutA>(arguments.mainloop.ptr_A, arguments.mainloop.dA, args.a);
  set_matrix<LayoutB>(arguments.mainloop.ptr_B, arguments.mainloop.dB, args.b);
  set_matrix<LayoutOut>(arguments.epilogue.ptr_D, arguments.epilogue.dD, args.epilogue.out);

  using Raster = decltype(arguments.scheduler.raster_order);
  arguments.scheduler.raster_order = args.schedule.along_m ? Raster::AlongM : Raster::AlongN;
  arguments.scheduler.max_swizzle_size = args.schedule.group;
  arguments.hw_info.device_id = args.header.device;
  arguments.hw_info.max_active_clusters = args.schedule.workers;
  arguments.hw_info.sm_count = args.schedule.workers * cute::size(typename Kernel::ClusterShape{});
  return arguments;
}

template <class Kernel>
int sm90_run(const typename Kernel::Arguments& arguments, const TcHeader& header) {
  static_assert(Kernel::SharedStorageSize <=
                cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  const auto stream = static_cast<cudaStream_t>(header.stream);
  return entry_status(Gemm{}.run(arguments, /*workspace=*/nullptr, stream));
}

}  // namespace tc
