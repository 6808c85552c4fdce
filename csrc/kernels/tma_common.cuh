// What CUTLASS's TMA warp-specialised kernels share, on Hopper and on Blackwell.
//
// The templates in tma_*.cuh take a builder, which is all that knows the architecture. It has
//   BlockTile   the part of a tile that one block stores
//   kBlocks     the size of a cluster
//   Epilogue    and Kernel, which make CUTLASS's types
//   run         which launches a kernel with its arguments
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
using BatchedShape = cute::Shape<int, int, int, int>;

// Elements in 16 bytes. CUTLASS names an operand that has scales by a tuple, its own type first.
template <class Element>
constexpr int kTmaAlignment = 128 / cutlass::sizeof_bits<Element>::value;
template <class Element, class Scale>
constexpr int kTmaAlignment<cute::tuple<Element, Scale>> = kTmaAlignment<Element>;

// `Stages` of 0 fills the shared memory that `Reserved` bytes leave.
template <int Stages, int Reserved>
using StageCount =
    std::conditional_t<Stages == 0, cutlass::gemm::collective::StageCountAutoCarveout<Reserved>,
                       cutlass::gemm::collective::StageCount<Stages>>;

// Of a matrix stride, CUTLASS keeps the unit one in the type and the other two as values.
template <class Layout, class Element, class Stride>
void set_matrix(Element*& data, Stride& stride, const TcMatrix& matrix) {
  constexpr int dynamic = cute::is_static_v<decltype(cute::get<0>(Stride{}))> ? 1 : 0;
  data = static_cast<Element*>(matrix.data);
  cute::get<dynamic>(stride) = leading_stride<Layout>(matrix);
  cute::get<2>(stride) = matrix.batch_stride;
}

template <class Builder, class Arguments>
void set_workers(Arguments& arguments, const TcGemmArgs& args) {
  using Raster = decltype(arguments.scheduler.raster_order);
  arguments.scheduler.raster_order = args.schedule.along_m ? Raster::AlongM : Raster::AlongN;
  arguments.hw_info.device_id = args.header.device;
  arguments.hw_info.max_active_clusters = args.schedule.workers;
  arguments.hw_info.sm_count = args.schedule.workers * Builder::kBlocks;
}

// What every kernel without groups takes: the sizes, the operands, `out` and the schedule.
template <class Builder, class Kernel, class LayoutA = RowMajor, class LayoutB = ColumnMajor,
          class LayoutOut = RowMajor>
typename Kernel::Arguments dense_arguments(const TcGemmArgs& args) {
  typename Kernel::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = {int(args.m), int(args.n), int(args.k), int(args.batch)};
  set_matrix<LayoutA>(arguments.mainloop.ptr_A, arguments.mainloop.dA, args.a);
  set_matrix<LayoutB>(arguments.mainloop.ptr_B, arguments.mainloop.dB, args.b);
  set_matrix<LayoutOut>(arguments.epilogue.ptr_D, arguments.epilogue.dD, args.epilogue.out);
  set_workers<Builder>(arguments, args);
  arguments.scheduler.max_swizzle_size = args.schedule.group;
  return arguments;
}

}  // namespace tc
