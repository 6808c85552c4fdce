// The arguments of CUTLASS's BLAS 3 kernels. torch_cutlass/catalog/abi.py reads this file.
#pragma once

#include "abi.h"

// out = alpha * a @ b, where `a` is m x k, `b` is k x n, and `out` has a column stride of 1.
//   syrk        `b` is the transpose of `a`. Only one triangle of `out` is written.
//   syr2k       As syrk for any `b`, but the product's transpose is added to it.
//   symm, trmm  Of the factor on the kernel's side, only one triangle is read.
// A Hermitian syrk or syr2k conjugates `b` if `a` is row-major, and otherwise `a`.
struct TcBlas3Args {
  static constexpr TcKind kKind = TC_KIND_BLAS3;
  TcHeader header;
  int64_t batch, m, n, k;
  TcMatrix a, b, out;
  double alpha;
};
