// CUTLASS's SM80-style GEMM, on tensor cores or SIMT: out = alpha * a @ b + beta * c.
#pragma once

#include "kernels/cutlass_common.cuh"
// clang-format off: CUTLASS's headers need this order.
#include "cutlass/gemm/kernel/default_gemm_universal.h"
#include "cutlass/gemm/device/gemm_universal_base.h"
// clang-format on

namespace tc {

using TensorOp = cutlass::arch::OpClassTensorOp;
using Simt = cutlass::arch::OpClassSimt;

template <int M, int N, int K>
using Shape = cutlass::gemm::GemmShape<M, N, K>;

template <class Operand, class LayoutA, class LayoutB, class Result, class Accumulator, class Tile,
          class WarpTile, class Instruction, class OpClass, int Stages>
struct Sm80Gemm {
  // SM90 adds one instruction to this style, for FP64, and CUTLASS files it under that name.
  using Arch = std::conditional_t<std::is_same_v<Instruction, Shape<16, 8, 4>>, cutlass::arch::Sm90,
                                  cutlass::arch::Sm80>;
  static constexpr auto kPlain = cutlass::ComplexTransform::kNone;
  static constexpr int kAlignment = 1;

  using Kernel = typename cutlass::gemm::kernel::DefaultGemmUniversal<
      Operand, LayoutA, kPlain, kAlignment, Operand, LayoutB, kPlain, kAlignment, Result,
      cutlass::layout::RowMajor, Accumulator, OpClass, Arch, Tile, WarpTile, Instruction,
      cutlass::epilogue::thread::LinearCombination<Result, kAlignment, Accumulator, Accumulator>,
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>, Stages,
      cutlass::arch::OpMultiplyAdd>::GemmKernel;

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    using Gemm = cutlass::gemm::device::GemmUniversalBase<NamedKernel>;
    const TcEpilogue& epilogue = args.epilogue;
    const TcMatrix& out = epilogue.out;
    const TcMatrix& c = epilogue.c.data ? epilogue.c : out;
    const typename Gemm::Arguments arguments(
        cutlass::gemm::GemmUniversalMode::kBatched, {int(args.m), int(args.n), int(args.k)},
        int(args.batch),
        {Accumulator(epilogue.alpha), Accumulator(epilogue.c.data ? epilogue.beta : 0)},
        args.a.data, args.b.data, c.data, out.data, args.a.batch_stride, args.b.batch_stride,
        c.batch_stride, out.batch_stride, leading_stride<LayoutA>(args.a),
        leading_stride<LayoutB>(args.b), c.row_stride, out.row_stride);
    const auto stream = static_cast<cudaStream_t>(args.header.stream);
    return entry_status(Gemm{}(arguments, /*workspace=*/nullptr, stream));
  }
};

}  // namespace tc
