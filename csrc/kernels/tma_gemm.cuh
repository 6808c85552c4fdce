// CUTLASS's TMA warp-specialised GEMM: out = alpha * a @ b + beta * c + bias.
#pragma once

#include "kernels/tma_common.cuh"

namespace tc {

template <class Builder, class Operand, class LayoutA, class LayoutB, class Result,
          class Accumulator, bool HasSource = true>
struct TmaGemm {
  using Source = std::conditional_t<HasSource, Result, void>;
  using Fusion = cutlass::epilogue::fusion::LinCombPerColBias<Result, Accumulator, Result, Source,
                                                              Accumulator, /*AlignmentBias=*/1>;
  using Epilogue = typename Builder::template Epilogue<Accumulator, Accumulator, Source, Result,
                                                       RowMajor, Fusion>;
  using Kernel =
      typename Builder::template Kernel<Operand, LayoutA, Operand, LayoutB, Accumulator, Epilogue>;

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    const TcEpilogue& epilogue = args.epilogue;
    auto arguments = dense_arguments<Builder, Kernel, LayoutA, LayoutB>(args);
    if constexpr (HasSource) {
      // The descriptor of `c` must be valid even when a beta of zero keeps it from being read.
      const TcMatrix& c = epilogue.c.data ? epilogue.c : epilogue.out;
      set_matrix<RowMajor>(arguments.epilogue.ptr_C, arguments.epilogue.dC, c);
    } else if (epilogue.c.data) {
      return TC_REFUSED;
    }
    arguments.epilogue.thread.alpha = Accumulator(epilogue.alpha);
    arguments.epilogue.thread.beta = Accumulator(epilogue.c.data ? epilogue.beta : 0);
    arguments.epilogue.thread.bias_ptr = static_cast<const Result*>(epilogue.bias.data);
    return Builder::template run<NamedKernel>(arguments, args);
  }
};

}  // namespace tc
