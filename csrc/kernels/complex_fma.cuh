// A thread's complex64 outer product, with the same order of operations for every element.
//
// CUTLASS's own swaps two of the four for some elements, so a row's bits depend on its place.
// That is faster, so warp tiles above 32 x 32 keep it, and batch_invariant does without them.
// Before Ampere we ship no smaller tile, and so none keeps it.
#pragma once

#include "cutlass/gemm/thread/mma.h"

namespace cutlass::gemm::thread {

template <class ThreadShape, class OrderA, class OrderB, class OrderC>
struct Mma<ThreadShape, complex<float>, OrderA, complex<float>, OrderB, complex<float>, OrderC,
           arch::OpMultiplyAdd, bool>
    : MmaGeneric<ThreadShape, complex<float>, OrderA, complex<float>, OrderB, complex<float>, OrderC,
                 arch::OpMultiplyAdd> {
  static constexpr int kM = ThreadShape::kM, kN = ThreadShape::kN, kK = ThreadShape::kK;
  template <int kCount>
  using Values = Array<complex<float>, kCount>;
  using ArchMmaOperator = typename Mma::MmaOp;

  CUTLASS_HOST_DEVICE void operator()(Values<kM * kN>& out, const Values<kM * kK>& a,
                                      const Values<kK * kN>& b, const Values<kM * kN>& c) {
#if __CUDA_ARCH__ >= 800
    if constexpr (kM * kN > 32) {
      return Mma::MmaGeneric::operator()(out, a, b, c);
    }
#endif
    const auto in_a = OrderA::packed({kM, kK});
    const auto in_b = OrderB::packed({kK, kN});
    const auto in_c = OrderC::packed({kM, kN});
    out = c;
    CUTLASS_PRAGMA_UNROLL
    for (int step = 0; step < kK * kN * kM; ++step) {
      // Down one column and up the next, so that neighbouring steps share an operand.
      const int k = step / (kN * kM), n = step / kM % kN;
      const int m = n % 2 ? kM - 1 - step % kM : step % kM;
      const complex<float> x = a[in_a({m, k})], y = b[in_b({k, n})], sum = out[in_c({m, n})];
      out[in_c({m, n})] = complex<float>(
          fmaf(-x.imag(), y.imag(), fmaf(x.real(), y.real(), sum.real())),
          fmaf(x.imag(), y.real(), fmaf(x.real(), y.imag(), sum.imag())));
    }
  }
};

}  // namespace cutlass::gemm::thread
