// CUTLASS's GEMM on Blackwell.
#pragma once

#include "kernels/sm100_common.cuh"
#include "kernels/tma_gemm.cuh"

namespace tc {

template <class Operand, class LayoutA, class LayoutB, class Result, class Accumulator,
          bool HasSource, class Tile, class Cluster, class Schedule, int Stages>
using Sm100Gemm = TmaGemm<Sm100Builder<Tile, Cluster, Schedule, Stages>, Operand, LayoutA, LayoutB,
                          Result, Accumulator, HasSource>;

}  // namespace tc
