// The arguments of the 2:4-sparse kernels. torch_cutlass/catalog/abi.py reads this file.
#pragma once

#include "abi.h"

// out = a @ b + bias, where `values` and `meta` hold `a` as docs/sparse.md describes.
// All but `bias` are aligned for TMA, and a row of `out` has room to end on 16 bytes.
struct TcSparseArgs {
  static constexpr TcKind kKind = TC_KIND_SPARSE;
  TcHeader header;
  int64_t m, n, k;
  TcMatrix values;
  TcMatrix meta;  // Bytes, with a row for each block of K.
  TcMatrix b;
  TcMatrix bias;  // If present, one contiguous column of the result's type.
  TcMatrix out;
  // Only `workers`, `along_m` and `group` count. That is the raster's swizzle: a power of two that
  // divides the tiles across the sweep.
  TcSchedule schedule;
};
