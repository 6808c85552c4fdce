// CUTLASS's FP8 and int8 GEMMs with FP32 scales, on Blackwell.
#pragma once

#include "kernels/sm100_common.cuh"
#include "kernels/tma_scaled_gemm.cuh"

namespace tc {

template <class A, class LayoutA, class B, class LayoutB, class Result, class Accumulator,
          class Tile, class Cluster, class Schedule, int Stages>
using Sm100ScaledGemm = TmaScaledGemm<Sm100Builder<Tile, Cluster, Schedule, Stages>, A, LayoutA, B,
                                      LayoutB, Result, Accumulator>;

using BlockwiseLoop = Sm100Loop<cutlass::gemm::KernelTmaWarpSpecializedBlockwise1SmSm100,
                                cutlass::gemm::KernelTmaWarpSpecializedBlockwise2SmSm100>;

template <class A, class B, class Result, int BlockN, int BlockK, class Tile, class Cluster,
          class Schedule, int Stages>
using Sm100BlockwiseGemm =
    TmaBlockwiseGemm<Sm100Builder<Tile, Cluster, Schedule, Stages, BlockwiseLoop>, A, B, Result,
                     BlockN, BlockK>;

}  // namespace tc
