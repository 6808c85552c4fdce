// CUTLASS's TMA warp-specialised GEMM: out = alpha * a @ b + beta * c + bias.
#pragma once

#include "kernels/sm90_common.cuh"

namespace tc {

template <class Operand, class LayoutA, class LayoutB, class Result, class Accumulator, class Tile,
          class Cluster, class Schedule, int Stages>
struct Sm90Gemm {
  using Builder = Sm90Builder<Tile, Cluster, Schedule, Stages>;
  using Fusion = cutlass::epilogue::fusion::LinCombPerColBias<Result, Accumulator, Result, Result,
                                                              Accumulator, /*AlignmentBias=*/1>;
  using Epilogue = typename Builder::template Epilogue<Accumulator, Accumulator, Result, Result,
                                                       RowMajor, Fusion>;
  using Kernel =
      typename Builder::template Kernel<Operand, LayoutA, Operand, LayoutB, Accumulator, Epilogue>;

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    const TcEpilogue& epilogue = args.epilogue;
    // The descriptor of `c` must be valid even when a beta of zero keeps it from being read.
    const TcMatrix& c = epilogue.c.data ? epilogue.c : epilogue.out;

    auto arguments = sm90_arguments<Kernel, LayoutA, LayoutB>(args);
    set_matrix<RowMajor>(arguments.epilogue.ptr_C, arguments.epilogue.dC, c);
    arguments.epilogue.thread.alpha = Accumulator(epilogue.alpha);
    arguments.epilogue.thread.beta = Accumulator(epilogue.c.data ? epilogue.beta : 0);
    arguments.epilogue.thread.bias_ptr = static_cast<const Result*>(epilogue.bias.data);
    return sm90_run<NamedKernel>(arguments, args.header);
  }
};

}  // namespace tc
