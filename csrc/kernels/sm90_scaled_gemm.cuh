// CUTLASS's FP8 and int8 GEMMs on Hopper.
#pragma once

#include "kernels/sm90_common.cuh"
#include "kernels/tma_scaled_gemm.cuh"

namespace tc {

template <class A, class B, class Result, class Accumulator, bool FastAccum, class Tile,
          class Cluster, class Schedule, int Stages>
using Sm90ScaledGemm = TmaScaledGemm<
    Sm90Builder<Tile, Cluster, Schedule, Stages,
                std::conditional_t<FastAccum, typename Schedule::FastMainloop,
                                   typename Schedule::Mainloop>>,
    A, RowMajor, B, ColumnMajor, Result, Accumulator>;

template <class A, class B, class Result, int BlockN, int BlockK, class Tile, class Cluster,
          class Schedule, int Stages>
using Sm90BlockwiseGemm = TmaBlockwiseGemm<
    Sm90Builder<Tile, Cluster, Schedule, Stages, typename Schedule::BlockwiseMainloop>, A, B,
    Result, BlockN, BlockK>;

}  // namespace tc
