// The arguments of heads_gemm's kernels. torch_cutlass/catalog/abi.py reads this file.
#pragma once

#include "abi.h"

// One of q, k and v: out = rope(norm(a @ weight + bias)). Every matrix has the operands' type and
// contiguous rows that start on 16 bytes, but for `weight`, which has such columns.
struct TcHeadsPart {
  int64_t first;  // Where its tiles start along N: a multiple of the tile's width.
  int64_t width;  // Of all its heads.
  TcMatrix weight;
  TcMatrix bias;
  // RMSNorm over each head, which scales by `offset + norm_weight` if that is present.
  TcMatrix norm_weight;
  double eps, offset;
  int32_t has_norm, turns;
  // Element (b, t, c) of the first head. Each further head lies `head_stride` elements on.
  TcMatrix out;
  int64_t head_stride;
  void* saved;  // If present, it gets the norm's input, with the strides of `out`.
};

// Row i of `a` is token i % tokens of sequence i / tokens. `n` spans the tiles of all parts, and
// neither `b` nor the epilogue counts. No tile is split along K.
struct TcHeadsGemmArgs : TcGemmArgs {
  int32_t tokens;
  int32_t head_dim;  // 64, 128 or 256.
  // By sequence, token and column. A column turns with the one half a head away. Theirs lie
  // `table_half` apart here, which is 0 if they share one.
  TcMatrix cos, sin;
  int64_t table_half;
  TcHeadsPart query, key, value;
};
