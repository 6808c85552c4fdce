// CUTLASS's grouped GEMM on Hopper.
#pragma once

#include "kernels/sm90_common.cuh"
#include "kernels/tma_grouped_gemm.cuh"

namespace tc {

template <class Schedule>
struct PointerArray;

template <>
struct PointerArray<Cooperative> {
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
};

template <>
struct PointerArray<Pingpong> {
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpong;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedPingpong;
};

template <class Operand, class LayoutA, class LayoutB, class Result, class Accumulator, class Tile,
          class Cluster, class Schedule, int Stages>
using Sm90GroupedGemm =
    TmaGroupedGemm<Sm90Builder<Tile, Cluster, PointerArray<Schedule>, Stages>,
                   GroupArrays<Operand, LayoutA, Operand, LayoutB, Result>, Accumulator>;

}  // namespace tc
