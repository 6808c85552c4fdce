// The arguments of the launcher's kernels for quantizing, grouped GEMMs, BLAS 3, norms and RoPE.
// No pack depends on them. torch_cutlass/catalog/abi.py reads this file.
#pragma once

#include "abi.h"

// Which elements of the source share a scale.
enum TcSharing {
  TC_TILE_ROW,     // A row of a tile of 128 x 128.
  TC_TILE_COLUMN,  // A column of a tile.
  TC_TILE,
  TC_WHOLE_ROW,  // Of at most 128 KiB, and with no `transposed` result.
  TC_WHOLE_COLUMN,  // Of a group, in TcQuantizeGroupsArgs.
};

// Both matrices have the source's axes. Absent if `scales` is.
// E8M0 and E4M3 scales make it MX and NVFP4. They lie in the atoms of catalog/microscaling.py, so
// only their address counts, and their blocks run along the axis in which `values` is contiguous.
struct TcQuantized {
  TcMatrix values;
  TcMatrix scales;
  // If not null, all tiles share their scales, which takes a pass of its own. It needs a zeroed
  // word for each row of the source, for each column, or for all.
  void* maxima;
  int32_t sharing;
  int32_t reserved;
};

struct TcQuantizeArgs {
  static constexpr TcKind kKind = TC_KIND_QUANTIZE;
  TcHeader header;
  int64_t m, n;
  TcMatrix source;
  TcQuantized straight;    // Its values have a column stride of 1.
  TcQuantized transposed;  // Its values have a row stride of 1.
  TcMatrix global_scale;   // If present, one FP32 factor of all NVFP4 scales.
};

// What the operands of FP8 training are made of.
enum TcSourceKind {
  TC_STACKED_ROWS,     // The matrices, one below another.
  TC_STACKED_COLUMNS,  // Side by side.
  TC_HIDDEN,           // act(gate) * up, of the matrices gate and up. An absent up is 1.
  TC_PRE_GRADIENT,     // The third matrix is the gradient of that. It has three outputs.
  // A norm's result, from its stream and the `vectors` and `statistics` of TcNormArgs. It is
  // rounded to the 16-bit type of the absent `wide`, and has only a transposed form.
  TC_NORMED,
};

// After those of TcLossKind.
#define TC_KIND_OPERANDS 27
#define TC_MOST_PARTIAL_MAXIMA 32

// Any may be absent. Values are E4M3, and `wide` has the source's type and a column stride of 1.
// `straight` shares scales along rows and `transposed` along columns, or both across a tile.
struct TcForms {
  TcQuantized straight, transposed;
  TcMatrix wide;
};

// Rounds m x n values to the type of the matrices, and quantizes them. The outputs of a gradient
// are the gate's, up's, and the hidden values, which have only a transposed form.
// `maxima` need no zeroing here. They are partial maxima in the source's type: rows that have one
// for each line of whole tiles. A gradient's two straight forms share theirs.
struct TcOperandsArgs {
  static constexpr int32_t kKind = TC_KIND_OPERANDS;
  TcHeader header;
  int64_t m, n;
  int32_t source, activation;
  // How many partial maxima each row has, and each column. 0 if no scale spans tiles.
  int32_t row_partials, column_partials;
  TcMatrix matrices[3];
  int64_t ends[2];  // Of the first two matrices of a stack.
  TcForms outputs[3];
};

// A packed weight as 16-bit values. `out` has a row stride of 1, and columns that are aligned and
// padded to 16 bytes.
struct TcExpandArgs {
  static constexpr TcKind kKind = TC_KIND_EXPAND;
  TcHeader header;
  int64_t k, n;
  TcMatrix weight;
  TcScales scales;
  TcMatrix out;
};

// Makes the table of a grouped product, and zeroes the part of its outputs that no tile writes.
// Each end in `offs` counts as at least the one before it, or 0, and at most `extent`.
struct TcRouteArgs {
  static constexpr TcKind kKind = TC_KIND_ROUTE;
  TcHeader header;
  TcMatrix offs;  // One row of int32.
  int64_t groups, extent;
  int64_t tile_rows;    // 0 for a ragged K.
  TcGroupEntry* table;  // Aligned to 16 bytes.
  // Of each output: one matrix for a ragged M, and one for each group for a ragged K.
  int64_t m, n;
  TcMatrix zeroed[3];  // With a column stride of 1.
  // If above 1, each group of `offs` is cut evenly into this many, which `groups` then counts.
  int64_t parts;
};

// out[i] = source[index[0, i]] * weights[0, i], or zeros where `source` has no such row.
// Indices are int32 or int64. Weights are FP32 or of the rows' type, which must then be a float.
struct TcTakeArgs {
  static constexpr TcKind kKind = TC_KIND_TAKE;
  TcHeader header;
  int64_t m, n, source_rows;
  TcMatrix source, index, weights, out;
  // If present, dots[0, i] is the dot product of source[index[0, i]] and partners[i].
  TcMatrix partners, dots;
};

// out[i] = the sum, in order of j, of source[positions[i, j]] * weights[i, j], without the terms
// whose row `source` lacks. The types are as in TcTakeArgs.
struct TcCombineArgs {
  static constexpr TcKind kKind = TC_KIND_COMBINE;
  TcHeader header;
  int64_t m, n, source_rows;
  int64_t terms;  // The columns of `positions`.
  TcMatrix source, positions, weights, out;
  // If present, row i has only the terms from bounds[0, i] up to bounds[0, i + 1].
  TcMatrix bounds;
};

#define TC_MAX_NORM_WIDTH 16384
#define TC_MAX_HEAD_DIM 256
// The most threads of a block, and the elements that each holds of a row.
#define TC_NORM_THREADS 512
#define TC_NORM_ELEMENTS 32
#define TC_HEADS_THREADS 128

// y = unit * (offset + weight) + bias, where unit = z / sqrt(mean(z * z) + eps), and z is a row,
// less its mean if the norm `centers`. Without a weight the factor is 1. Each vector is one row.
struct TcNorm {
  TcMatrix weight, bias;
  double eps, offset;
  int32_t is_present;
  int32_t centers;
  // Backward, each may be absent. They are sums of `partials`, which has a row of FP32 for each
  // block: first all of the weight's, if it has a gradient, and then all of the bias's.
  TcMatrix grad_weight, grad_bias;
  void* partials;
};

// How a norm's kernel covers its rows. A team of threads holds one row at a time.
struct TcTeams {
  int64_t blocks;
  int32_t teams;    // In each block, which is whole warps.
  int32_t threads;  // Of each team: a power of two, or whole warps.
  int32_t prefetches;  // Backward: 1 for the stream's gradient, and 2 for the next row too.
  int32_t reserved;
};

// stream = x + addend_scale * addend, rounded, or x itself. out = norm(stream) + residual.
// The results are contiguous.
struct TcNormArgs {
  static constexpr TcKind kKind = TC_KIND_NORM;
  TcHeader header;
  int64_t batch, m, n;
  TcTeams teams;
  TcNorm norm;
  double addend_scale;
  TcMatrix x, addend, residual, out, stream;
  // If present, `out` in E4M3, by whole rows or rows of tiles. `out` may then be absent but for its
  // type, and there is no residual. Rows of values start on 16 bytes.
  TcQuantized quantized;
  // With that, FP32 from which `out` can be made again. `vectors` has two rows: offset + weight, and
  // the bias. `statistics` has two columns: each row's mean, and the factor that makes z a unit.
  TcMatrix vectors, statistics;
};

// grad_x = grad_stream + what `grad` gives through the norm. grad_addend = addend_scale * grad_x.
// Those two are contiguous, and may be absent, as may grad_stream.
struct TcNormGradArgs {
  static constexpr TcKind kKind = TC_KIND_NORM_GRAD;
  TcHeader header;
  int64_t batch, m, n;
  TcTeams teams;
  TcNorm norm;
  double addend_scale;
  TcMatrix grad, stream, grad_stream, grad_x, grad_addend;
};

// A matrix of tokens by columns for each head.
struct TcHeadMatrices {
  TcMatrix first;
  int64_t head_stride;
};

// q, k or v. Forward, out = rope(norm(source)). Backward, `source` is the gradient of that result,
// `out` the gradient of its argument, and `saved` that argument, if it has a norm.
struct TcHeadsSpan {
  int64_t heads;
  int64_t teams;  // That share a token's heads.
  int64_t blocks;
  int32_t turns;  // Whether it takes RoPE.
  int32_t reserved;
  TcHeadMatrices source, saved, out;
  TcNorm norm;
};

// RoPE turns the first `turned` columns: out = x * cos + partner * sin, where the partner of each
// pair's first column is minus its second, and that of the second is the first.
struct TcHeadsArgs {
  static constexpr TcKind kKind = TC_KIND_HEADS;
  TcHeader header;
  int64_t batch, m, n, turned;
  int32_t is_backward;
  int32_t interleaved;  // Whether pairs are neighbours, and not turned / 2 apart.
  int32_t half_tables;  // Whether cos and sin have one column for each pair.
  int32_t threads;      // Of each team: a power of two, up to a warp. Each holds 16 columns.
  int32_t prefetches;
  int32_t reserved;
  TcMatrix cos, sin;
  TcHeadsSpan parts[3];
};

// hidden = g * sigmoid(alpha * g) * (u + offset), where g = min(gate, limit), and u is up clamped
// to -limit and limit. `pre` has 2n columns: the gate's and then up's, or the two in turn.
struct TcGateArgs {
  static constexpr TcKind kKind = TC_KIND_GATE;
  TcHeader header;
  int64_t m, n;
  int64_t is_interleaved;
  double alpha, limit, offset;
  TcMatrix pre, hidden;
  // If `dots` is present, hidden[i] is scaled by weights[0, i], and `grad` is the gradient of that.
  // Those of `pre` and of `weights` are then written too.
  TcMatrix grad, weights, grad_pre, dots;
};

// After TC_KIND_OPERANDS.
enum TcExpertsKind { TC_KIND_QUANTIZE_GROUPS = 28, TC_KIND_QUANTIZE_GATE };

// hidden = act(gate) * up, rounded to bf16 and then quantized by whole rows or rows of tiles. `pre`
// is bf16, and has n columns of gate and then n of up. Rows of values are whole, aligned strips.
struct TcQuantizeGateArgs {
  static constexpr int32_t kKind = TC_KIND_QUANTIZE_GATE;
  TcHeader header;
  int64_t m, n, activation;
  TcMatrix pre;
  TcQuantized hidden;
};

// Quantizes groups of rows to E4M3. Each group is cut into blocks of 128 rows.
// Without `offs`, the groups are a batch of m x n matrices. With it they share out m rows, as in
// TcRouteArgs, and the rows past the last group count as zeros. A transposed result then has 128
// rows for every block, padded with zeros, and `ends` gets each group's end in blocks.
// A result with `maxima` has a scale for each whole row, or for each column of each group. Those
// maxima lie as its scales do, within the words at `maxima` here, which need no zeroing.
// Results that share by whole rows and columns have the same scales with no such pass. There a row
// may have any length, but only without `offs`.
struct TcQuantizeGroupsArgs {
  static constexpr int32_t kKind = TC_KIND_QUANTIZE_GROUPS;
  TcHeader header;
  int64_t groups, m, n;
  int64_t blocks;  // With `offs`, m / 128 + groups + 1, which is enough for any routing.
  int64_t band;    // All blocks go through so many tiles of columns before the next.
  TcMatrix offs, ends;
  TcGroupEntry* table;  // Room for an entry for each block.
  void* maxima;
  int64_t maxima_words;
  // If there is an index, of int32, row i is source[index[0, i]], or zeros if that is no row.
  TcMatrix source, index;
  int64_t source_rows;
  TcQuantized straight, transposed;
  // With an activation, `source` is the bf16 gradient of act(gate) * up * weights[0, index[0, i]],
  // and `source_rows` counts the weights. The results above are then of the 2n columns of the
  // gradient of `pre`, which is TcQuantizeGateArgs's. `hidden` is that product again, transposed.
  // Each row of `dots` adds up to the gradient of its weight, with a term for each 128 columns.
  int64_t activation;
  TcMatrix pre, weights, dots;
  TcQuantized hidden;
};

// How the mirror kernel makes a whole matrix of its source.
enum TcForm {
  TC_SYMMETRIC,        // The lower triangle, and its mirror image.
  TC_SYMMETRISED,      // The whole source plus its mirror image.
  TC_TRIANGULAR,       // The lower triangle, and zeros.
  TC_UNIT_TRIANGULAR,  // Likewise, with ones in place of the diagonal.
  TC_GENERAL,          // The whole source, which need not be square. It takes no `c`.
};

// out = form(source) + beta * c, rounded once. Nothing is read that the form does not need, an
// absent source is zero, and `out` may be the source.
struct TcMirrorArgs {
  static constexpr TcKind kKind = TC_KIND_MIRROR;
  TcHeader header;
  int64_t batch, m, n;
  TcMatrix source;  // Of the result's type, or FP32 for 16 bits.
  TcMatrix c, out;
  double beta;
  int32_t form;
  int32_t is_hermitian;  // Whether a mirror image is conjugated, and the diagonal real.
  int32_t conjugates;    // Whether the source stands for its conjugate.
  int32_t reserved;
};

// Works on each row of logits below the limit, if there is one. Vectors are rows. Apart from
// `logits`, `target` and `limit`, all are FP32, or FP64 beside FP64 logits.
//   score     the logit, or tanh(logit * gain) if there is a gain
//   exponent  (score - best) * scale, and the term is 2 to that power
// Rivals are all columns but the target. With no `of_term`, it writes the row's statistics.
// Otherwise it reads `best`, and replaces each logit by its gradient:
//   (term * (of_term + of_exponent * exponent) - of_class * class_weight) * slope,
// or of_target * slope for the target, where the slope is 1, or 1 - score^2 if there is a gain.
struct TcSoftmaxArgs {
  static constexpr TcKind kKind = TC_KIND_SOFTMAX;
  TcHeader header;
  int64_t m, n;
  TcMatrix logits;
  TcMatrix target, limit;  // int32.
  TcMatrix scale, gain;    // One value each.
  TcMatrix class_weight;   // 1 if absent.
  // Over the rivals: the highest score, and the sums of the terms and of term * exponent.
  TcMatrix best, mass, moment;
  TcMatrix total;  // The sum of score * class_weight over all columns.
  TcMatrix own;    // The target's score, or 0 if the row has no such column.
  TcMatrix of_term, of_exponent, of_class, of_target;
};

// x[i] *= factor[0, i]. A factor of 1 reads nothing, and one of 0 writes zeros over anything.
// Factors are FP32, or FP64 beside FP64.
struct TcScaleArgs {
  static constexpr TcKind kKind = TC_KIND_SCALE;
  TcHeader header;
  int64_t m, n;
  TcMatrix x, factor;
};

// The next after those of abi.h, on which the packs depend.
#define TC_KIND_ADAPTERS 22
#define TC_MAX_ADAPTERS 3
// Ranks are multiples of this, which aligns the thin matrices for TMA.
#define TC_RANK_STEP 8
// A split adapter has terms of bf16: `a` becomes high, high, low, and `b` becomes high, low, high.
// To be exact, both go on with what those two leave over.
#define TC_SPLIT_TERMS 3
#define TC_EXACT_TERMS 4
enum TcTerm { TC_LOW_OF_B = 1, TC_LOW_OF_A, TC_LOWEST };

// `a` is rank x k, and `b` is features x rank. The rank is 0 if there is no such adapter.
struct TcAdapter {
  int64_t start, features, rank;
  TcMatrix a, b;
};

// `column` is ranks x k, and has each `a` below the last. `diagonal` is n x ranks, and has each `b`
// to the right of the last, from its row `start` on, among zeros. Each is there once, or in terms.
// Backward, all four hold gradients, and `a` and `b` are written. k or n is 0 to leave one out.
struct TcAdaptersArgs {
  static constexpr int32_t kKind = TC_KIND_ADAPTERS;
  TcHeader header;
  int64_t k, n, ranks;
  int32_t terms;
  int32_t is_backward;
  TcMatrix column, diagonal;
  TcAdapter adapters[TC_MAX_ADAPTERS];
};

// After TC_KIND_QUANTIZE_GATE.
#define TC_KIND_SPLIT 30

// `sums` is m rows times the column's transpose, or if `is_back` times the diagonal, in FP32 and
// with TC_EXACT_TERMS. Each adapter's terms are added up, and split again in the same order.
struct TcSplitArgs {
  static constexpr int32_t kKind = TC_KIND_SPLIT;
  TcHeader header;
  int64_t m, rank0, rank1, rank2, is_back;
  TcMatrix sums, out;
};

// The next after TC_KIND_ADAPTERS.
enum TcLossKind { TC_KIND_ORDER = 23, TC_KIND_STARTS, TC_KIND_SHIFTS, TC_KIND_LOSSES };

// Moves the rows of a loss that count to the front, in their order. A row counts unless its target
// is ignored or out of range, or it has an `is_wanted` of 0. Vectors are rows.
struct TcOrderArgs {
  static constexpr int32_t kKind = TC_KIND_ORDER;
  TcHeader header;
  int64_t m;
  int64_t classes, ignore_index, has_ignore_index;
  int64_t first_class, own_classes;  // This rank's share.
  TcMatrix target;                   // int64.
  TcMatrix is_wanted;                // uint8, or absent.
  TcMatrix order;                    // int64: the row at each place, or m.
  TcMatrix columns;                  // int32: each place's target within the share, or -1.
  TcMatrix limits;                   // int32: how many count from each place on.
  TcMatrix is_in_range;              // One int32: whether all targets are classes or ignored.
};

// rows[i] = x[order[i]], or zeros for a row that does not count, as TcOrderArgs has it. Vectors are
// rows. The matrices and the bias are bf16.
struct TcStartsArgs {
  static constexpr int32_t kKind = TC_KIND_STARTS;
  TcHeader header;
  int64_t m, n, k, tokens, classes;
  TcMatrix x, weight, bias;
  TcMatrix order, target;  // int64 and int32.
  TcMatrix scale, gain;    // One FP32 value each.
  TcMatrix terms;          // m by n, or absent. The rows that do not count are zeroed.
  TcMatrix rows;
  TcMatrix own;    // FP32: the target's score, as TcSoftmaxArgs has it.
  TcMatrix shift;  // FP32: own * scale, or infinity for a row that does not count.
};

// Finds the rows below `limit` whose highest exponent, best * scale - shift, is above `highest`.
// Their shift is raised to make it 0. Vectors are FP32 rows, and limits are one int32.
struct TcShiftsArgs {
  static constexpr int32_t kKind = TC_KIND_SHIFTS;
  TcHeader header;
  int64_t m;
  double highest;
  TcMatrix best, shift, scale, limit;
  TcMatrix raised;        // Each row's new shift.
  TcMatrix offset;        // (raised - shift) * ln 2.
  TcMatrix raised_limit;  // The limit, or 0 if no row was raised.
};

// The results of each row that counts, from the sums of its terms, as ops/loss/softmax.py derives
// them. Vectors are FP32 rows, unless marked.
struct TcLossesArgs {
  static constexpr int32_t kKind = TC_KIND_LOSSES;
  TcHeader header;
  int64_t m, n, k, tokens;
  double scale, z_loss;
  int64_t is_capped;
  TcMatrix order, target;  // int64 and int32.
  TcMatrix own, offset;
  TcMatrix mass, moment;
  TcMatrix raised_mass, raised_moment;  // They stand for those where the offset is positive.
  // Row i has element order[i] of these. `entropy` goes with `moment`, and `factor` with `of_loss`.
  TcMatrix weight, of_loss;
  TcMatrix loss, entropy, factor;
  // bf16. With `of_loss`, `terms` gets the targets' entries, which make factor * terms the
  // gradient, and `rows`, if present, is multiplied by the factor. They have n and k columns.
  TcMatrix terms, rows;
};
