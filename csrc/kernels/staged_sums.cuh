// FP32 sums without tensor cores, in two levels: each step of K, and then the steps.
//
// One long chain of additions errs more than twice as much as cuBLAS and cuDNN do on small
// problems. The second level doubles the accumulators, so only small tiles have it.
#pragma once

#include <type_traits>

#include "cutlass/arch/mma.h"
#include "cutlass/gemm/warp/mma_simt.h"

namespace cutlass::arch::detail {

template <class Shape, class A, class LayoutA, class B, class LayoutB, class Sum, class LayoutC,
          class Policy, int kParts, ComplexTransform kOfA, ComplexTransform kOfB, class Enable>
struct UseStagedAccumulation<gemm::warp::MmaSimt<Shape, A, LayoutA, B, LayoutB, Sum, LayoutC, Policy,
                                                 kParts, kOfA, kOfB, Enable>> {
  static constexpr int kMostWarpBytes = 32 * 64 * sizeof(float);
  static constexpr bool value = std::is_same_v<typename RealType<A>::Type, float> &&
                                Shape::kMN * sizeof(Sum) <= kMostWarpBytes;
};

}  // namespace cutlass::arch::detail
