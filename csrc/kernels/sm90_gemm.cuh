// CUTLASS's GEMM on Hopper.
#pragma once

#include "kernels/sm90_common.cuh"
#include "kernels/tma_gemm.cuh"

namespace tc {

template <class Operand, class LayoutA, class LayoutB, class Result, class Accumulator, class Tile,
          class Cluster, class Schedule, int Stages>
using Sm90Gemm = TmaGemm<Sm90Builder<Tile, Cluster, Schedule, Stages>, Operand, LayoutA, LayoutB,
                         Result, Accumulator>;

}  // namespace tc
