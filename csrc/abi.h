// The one entry signature of every kernel, and its argument structs.
// torch_cutlass/catalog/abi.py reads this file.
//
// A pack records a hash of its structs' fields, and is refused once any of them has changed. Raise
// the version for a change of meaning that leaves the fields as they are.
#pragma once

#include <stdint.h>

#define TC_ABI_VERSION 2
#define TC_MAX_COPY_RANK 16
#define TC_MAX_PORTS 22
#define TC_EXPORT extern "C" __attribute__((visibility("default")))

enum TcKind {
  TC_KIND_GEMM = 1,
  TC_KIND_FINISH,
  TC_KIND_COPY,
  TC_KIND_CLEAR,
  TC_KIND_QUANTIZE,
  TC_KIND_EXPAND,
  TC_KIND_ROUTE,
  TC_KIND_TAKE,
  TC_KIND_COMBINE,
  TC_KIND_CONV,
  TC_KIND_BLAS3,
  TC_KIND_MIRROR,
  TC_KIND_SPARSE,
  TC_KIND_NIBBLES = 15,
  TC_KIND_NORM,
  TC_KIND_NORM_GRAD,
  TC_KIND_HEADS,
  TC_KIND_GATE,
  TC_KIND_SOFTMAX,
  TC_KIND_SCALE,
};
enum TcDType {
  TC_BF16 = 1,
  TC_F16,
  TC_F32,
  TC_F64,
  TC_S8,
  TC_U8,
  TC_S32,
  TC_E4M3,
  TC_E5M2,
  TC_S64,
  TC_E8M0,
  TC_E2M1X2,  // Two values of FP4 in a byte, the first in its low half. Sizes count the bytes.
  TC_C64,
  TC_C128,
};
// The first two of the activations' codes in torch_cutlass/catalog/epilogues/activations.py.
enum TcActivation { TC_IDENTITY, TC_RELU };
// An entry returns one of these, or a positive cudaError_t.
enum TcStatus { TC_SUCCESS = 0, TC_WRONG_ABI = -1, TC_REFUSED = -2 };

struct TcHeader {
  uint32_t version;
  uint32_t size;  // Of the whole argument struct, in bytes.
  int32_t kind;
  int32_t device;  // Already current.
  void* stream;
  int32_t dependent_launch;  // The kernel may start before the previous one ends, and waits inside.
  int32_t reserved;
};

// A batch of matrices. Strides count elements, and 0 broadcasts. Absent if `data` is null.
struct TcMatrix {
  void* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t column_stride;
  int32_t dtype;
  int32_t is_conjugate;  // A complex operand may stand for the conjugate of what it holds.
};

// The arguments of an epilogue (torch_cutlass/catalog/epilogues/graph.py). CUTLASS's kernels have
// only out = alpha * product + bias + beta * c.
// A reduction's port holds partials: element (i, j) reduces block (i, j) of the product.
struct TcEpilogue {
  int64_t id;  // Says which epilogue a finish runs.
  int32_t activation;
  int32_t reserved;
  double alpha;
  double beta;
  TcMatrix bias;
  TcMatrix c;
  TcMatrix out;
  TcMatrix ports[TC_MAX_PORTS];  // Its other inputs, then its other outputs, in order.
};

// How a Hopper or Blackwell kernel walks its tiles. Here a tile is what one cluster computes.
struct TcSchedule {
  int32_t workers;      // Clusters to launch.
  int32_t along_m;      // The raster's order: whether it sweeps along M.
  int32_t group;        // The raster's swizzle: tiles across one sweep.
  int32_t whole_tiles;  // Tiles that one worker computes alone; the others are split along K.
  int32_t stream_k_workers;  // Workers that share the K steps of the other tiles.
  int32_t tma_stores;   // Whether the outputs are aligned for TMA.
  void* partials;       // FP32 partial tiles of the split.
  void* counters;       // Zeroed; one for each math warp of each split tile.
  // If above 1, each tile has a cluster of its own, this many times as large, which splits its K.
  // `whole_tiles` and `stream_k_workers` then play no part.
  int32_t cluster_split;
  // Blackwell: `workers` counts the tiles, and running clusters take over those yet to start.
  int32_t is_dynamic;
};

// The scales of quantized operands. With i = k >> k_shift and j = n >> n_shift, they stand for
//   a[m, k] * scales.a[m, i]   and   (b[k, n] - scales.zeros[i, j]) * scales.b[i, j].
// A scale that is the same along an axis has a stride of 0 there. Beside a 16-bit `a`, `b` is a
// packed weight, whose strides count bytes.
// MX and NVFP4 scales, which are E8M0 or E4M3, lie in the atoms of catalog/microscaling.py with no
// gaps. Only their addresses count.
struct TcScales {
  TcMatrix a, b, zeros;
  int32_t k_shift;
  int32_t n_shift;
};

// An entry of a routing table. Rows or K from `start` up to `end` belong to `group`.
// Entry 0 only counts the others, in `group`. Those are the groups that are not empty:
//   ragged M  in order, each repeated for every tile that its rows take, from entry `first` + 1 on
//   ragged K  once each, the longest first
struct TcGroupEntry {
  int32_t group, start, end, first;
};

// In a grouped product `batch` counts the groups, and the ragged size is that of all together.
// A matrix that the ragged axis runs through has a batch stride of 0.
struct TcGroups {
  TcGroupEntry* table;
  // If present, row i of the product takes row index[0, i] of `a`, which has `source_rows`.
  // An index outside those gives a row of zeros.
  // A kernel with a limit has no groups, and finds that limit here: one int32, or absent. It need
  // not compute the rows from there on, or multiply K from there on. At 0 it need do nothing.
  TcMatrix index;
  int64_t source_rows;
  // For CUTLASS's kernels, which keep each group's arguments and descriptors there.
  void* workspace;
};

// Further operands that go on along K, such as LoRA's: the product is a @ b + extension.a @
// extension.b. Only an extended kernel reads them. Each has the layout of its namesake.
struct TcExtension {
  int64_t k;
  TcMatrix a, b, b_up;
};

struct TcGemmArgs {
  static constexpr TcKind kKind = TC_KIND_GEMM;
  TcHeader header;
  int64_t batch, m, n, k;
  TcMatrix a, b, b_up;
  TcEpilogue epilogue;
  TcSchedule schedule;
  TcScales scales;
  TcGroups groups;
  TcMatrix global_scale;  // If present, one FP32 factor of an NVFP4 product, before the bias.
  TcExtension extension;
};

// The epilogue on its own, for kernels that cannot fuse it. The product is the sum of `terms`
// matrices that lie `term_stride` elements apart, and alpha is already applied.
struct TcFinishArgs {
  static constexpr TcKind kKind = TC_KIND_FINISH;
  TcHeader header;
  int64_t batch, m, n;
  int64_t terms, term_stride;
  int32_t takes_maximum;  // Of the terms, in place of their sum.
  int32_t strip_rows;     // The rows that each partial of a row vector covers.
  TcMatrix product, product_up;
  TcEpilogue epilogue;
};

// A strided copy, of rank 2 or more.
struct TcCopyArgs {
  static constexpr TcKind kKind = TC_KIND_COPY;
  TcHeader header;
  void* source;
  void* target;
  int32_t element_bytes;
  int32_t rank;
  int64_t sizes[TC_MAX_COPY_RANK];
  int64_t source_strides[TC_MAX_COPY_RANK];
  int64_t target_strides[TC_MAX_COPY_RANK];
};

// Zeroes 32-bit words.
struct TcClearArgs {
  static constexpr TcKind kKind = TC_KIND_CLEAR;
  TcHeader header;
  void* words;
  int64_t count;
};

using TcEntry = int (*)(const TcHeader*);

// Hands the struct behind `header` to `launch`, if it is one that `launch` understands.
template <class Args>
int tc_enter(const TcHeader* header, int (*launch)(const Args&)) {
  if (header->version != TC_ABI_VERSION || header->kind != Args::kKind ||
      header->size < sizeof(Args)) {
    return TC_WRONG_ABI;
  }
  return launch(*reinterpret_cast<const Args*>(header));
}

#define TC_DEFINE_ENTRY(name, launch) \
  TC_EXPORT int tc_##name(const TcHeader* header) { return tc_enter(header, launch); }
