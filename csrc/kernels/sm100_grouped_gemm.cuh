// CUTLASS's grouped GEMMs on Blackwell: of 16-bit operands, and of FP8 with block scales.
#pragma once

#include "kernels/scaled_group_arrays.cuh"
#include "kernels/sm100_common.cuh"
#include "kernels/tma_grouped_gemm.cuh"

namespace tc {

template <class OneSm, class TwoSms>
struct GroupedLoop : Sm100Loop<OneSm, TwoSms> {
  static constexpr bool kIsGrouped = true;
};

using PlainGroups = GroupedLoop<cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmSm100,
                                cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100>;
using BlockwiseGroups =
    GroupedLoop<cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise1SmSm100,
                cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise2SmSm100>;

template <class Operand, class LayoutA, class LayoutB, class Result, class Accumulator, class Tile,
          class Cluster, class Schedule, int Stages>
using Sm100GroupedGemm =
    TmaGroupedGemm<Sm100Builder<Tile, Cluster, Schedule, Stages, PlainGroups>,
                   GroupArrays<Operand, LayoutA, Operand, LayoutB, Result>, Accumulator>;

template <class A, class B, class Result, int BlockN, int BlockK, class Tile, class Cluster,
          class Schedule, int Stages>
using Sm100GroupedBlockwiseGemm =
    TmaGroupedGemm<Sm100Builder<Tile, Cluster, Schedule, Stages, BlockwiseGroups>,
                   ScaledGroupArrays<A, B, Result, BlockN, BlockK>, float>;

}  // namespace tc
