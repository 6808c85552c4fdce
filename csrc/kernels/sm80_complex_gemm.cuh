// The SM80-style GEMM on complex operands, either of which may be conjugated as it is read.
//
// Two main loops serve the four cases, since the epilogue can conjugate the sums:
//   conj(a) conj(b) = conj(a b)      a conj(b) = conj(conj(a) b)
#pragma once

#include "kernels/complex_fma.cuh"
#include "kernels/sm80_gemm.cuh"

namespace tc {

// The scalars are real. The imaginary part has an alpha of its own, whose sign conjugates.
template <class Complex>
struct ScaledParts : cutlass::epilogue::thread::LinearCombination<Complex, 1> {
  using Base = cutlass::epilogue::thread::LinearCombination<Complex, 1>;
  using Real = typename cutlass::RealType<Complex>::Type;
  using Fragment = typename Base::FragmentOutput;

  struct Params {
    Real real_alpha, imaginary_alpha, beta;
  };

  Params scalars;

  CUTLASS_HOST_DEVICE ScaledParts(const Params& params)
      : Base(typename Base::Params{}), scalars(params) {}

  CUTLASS_HOST_DEVICE bool is_source_needed() const { return scalars.beta != 0; }

  CUTLASS_HOST_DEVICE Fragment operator()(const Fragment& sum) const {
    Fragment out;
    out[0] = Complex(scalars.real_alpha * sum[0].real(), scalars.imaginary_alpha * sum[0].imag());
    return out;
  }

  CUTLASS_HOST_DEVICE Fragment operator()(const Fragment& sum, const Fragment& c) const {
    Fragment out = (*this)(sum);
    out[0].real() += scalars.beta * c[0].real();
    out[0].imag() += scalars.beta * c[0].imag();
    return out;
  }
};

// Keeps the spec's name in the profile of the second main loop.
template <class NamedKernel, class Kernel>
struct Conjugating : Kernel {};

template <class Complex, class LayoutA, class LayoutB, class Tile, class WarpTile,
          class Instruction, class OpClass, int Stages, class Arch, class Operator>
struct Sm80ComplexGemm {
  template <cutlass::ComplexTransform kOfA>
  using Transformed = typename cutlass::gemm::kernel::DefaultGemmUniversal<
      Complex, LayoutA, kOfA, 1, Complex, LayoutB, cutlass::ComplexTransform::kNone, 1, Complex,
      cutlass::layout::RowMajor, Complex, OpClass, Arch, Tile, WarpTile, Instruction,
      ScaledParts<Complex>, Sm80Swizzle, Stages, Operator>::GemmKernel;

  using Kernel = Transformed<cutlass::ComplexTransform::kNone>;

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    using Real = typename ScaledParts<Complex>::Real;
    using Mixed = Conjugating<NamedKernel, Transformed<cutlass::ComplexTransform::kConjugate>>;
    const Real alpha = args.epilogue.alpha, beta = args.epilogue.c.data ? args.epilogue.beta : 0;
    const typename ScaledParts<Complex>::Params scalars{
        alpha, args.b.is_conjugate ? -alpha : alpha, beta};
    return args.a.is_conjugate == args.b.is_conjugate
               ? launch_universal<NamedKernel, LayoutA, LayoutB>(args, scalars)
               : launch_universal<Mixed, LayoutA, LayoutB>(args, scalars);
  }
};

}  // namespace tc
