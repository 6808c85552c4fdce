// The arguments of the launcher's kernels for narrow types. No pack depends on them.
// torch_cutlass/catalog/support_abi.py mirrors this file.
#pragma once

#include "abi.h"

// Which elements of the source share a scale.
enum TcSharing {
  TC_TILE_ROW,     // A row of a tile of 128 x 128.
  TC_TILE_COLUMN,  // A column of a tile.
  TC_TILE,
  TC_WHOLE_ROW,  // Of at most 128 KiB, and with no `transposed` result.
};

// Both matrices have the source's axes. Absent if `scales` is.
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
