// CUTLASS's SM80-style GEMM, on tensor cores or SIMT: out = alpha * a @ b + beta * c.
#pragma once

#include "kernels/cutlass_common.cuh"
#include "kernels/staged_sums.cuh"
// clang-format off: CUTLASS's headers need this order.
#include "cutlass/gemm/kernel/default_gemm_universal.h"
#include "cutlass/gemm/device/gemm_universal_base.h"
// clang-format on

namespace cutlass::arch {

// CUTLASS's generic SIMT step would round each product to bf16 before adding it.
template <class LayoutA, class LayoutB, class LayoutC>
struct Mma<gemm::GemmShape<1, 1, 1>, 1, bfloat16_t, LayoutA, bfloat16_t, LayoutB, float, LayoutC,
           OpMultiplyAdd> {
  using Shape = gemm::GemmShape<1, 1, 1>;
  using Operator = OpMultiplyAdd;
  using ElementC = float;
  using Factor = Array<bfloat16_t, 1>;
  using Sum = Array<float, 1>;

  CUTLASS_HOST_DEVICE void operator()(Sum& next, const Factor& a, const Factor& b, const Sum& sum) {
    next[0] = fmaf(float(a[0]), float(b[0]), sum[0]);
  }
};

}  // namespace cutlass::arch

namespace tc {

using TensorOp = cutlass::arch::OpClassTensorOp;
using Simt = cutlass::arch::OpClassSimt;

template <int M, int N, int K>
using Shape = cutlass::gemm::GemmShape<M, N, K>;

using Sm80Swizzle = cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>;

// Launches any of CUTLASS's universal kernels, with the parameters of its epilogue.
template <class Kernel, class LayoutA, class LayoutB>
int launch_universal(const TcGemmArgs& args,
                     const typename Kernel::EpilogueOutputOp::Params& scalars) {
  using Gemm = cutlass::gemm::device::GemmUniversalBase<Kernel>;
  const TcMatrix& out = args.epilogue.out;
  const TcMatrix& c = args.epilogue.c.data ? args.epilogue.c : out;
  const typename Gemm::Arguments arguments(
      cutlass::gemm::GemmUniversalMode::kBatched, {int(args.m), int(args.n), int(args.k)},
      int(args.batch), scalars, args.a.data, args.b.data, c.data, out.data, args.a.batch_stride,
      args.b.batch_stride, c.batch_stride, out.batch_stride, leading_stride<LayoutA>(args.a),
      leading_stride<LayoutB>(args.b), c.row_stride, out.row_stride);
  if (Kernel::can_implement(arguments) != cutlass::Status::kSuccess) return TC_REFUSED;
  const auto stream = static_cast<cudaStream_t>(args.header.stream);
  return entry_status(Gemm{}(arguments, /*workspace=*/nullptr, stream));
}

// `Arch` is the name under which CUTLASS files the instruction and its main loop.
template <class Operand, class LayoutA, class LayoutB, class Result, class Accumulator, class Tile,
          class WarpTile, class Instruction, class OpClass, int Stages, class Arch, class Operator,
          int Alignment, int ResultAlignment>
struct Sm80Gemm {
  static constexpr auto kPlain = cutlass::ComplexTransform::kNone;

  using Kernel = typename cutlass::gemm::kernel::DefaultGemmUniversal<
      Operand, LayoutA, kPlain, Alignment, Operand, LayoutB, kPlain, Alignment, Result,
      cutlass::layout::RowMajor, Accumulator, OpClass, Arch, Tile, WarpTile, Instruction,
      cutlass::epilogue::thread::LinearCombination<Result, ResultAlignment, Accumulator,
                                                   Accumulator>,
      Sm80Swizzle, Stages, Operator>::GemmKernel;

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    const TcEpilogue& epilogue = args.epilogue;
    return launch_universal<NamedKernel, LayoutA, LayoutB>(
        args, {Accumulator(epilogue.alpha), Accumulator(epilogue.c.data ? epilogue.beta : 0)});
  }
};

}  // namespace tc
