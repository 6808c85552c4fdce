// Reads a warp's fragments from a matrix of any size in shared memory, whose columns are K.
#pragma once

#include <algorithm>

#include "kernels/warp_mma.cuh"

namespace tc {

// It never reads outside the matrix. Rows past the last repeat some of its rows, and give sums that
// nobody stores. Columns past the last are zero in both operands, since zero times NaN is NaN.
template <class Operand>
struct FragmentReader {
  const Operand* matrix;
  int row_step, column_step, rows, columns;
  unsigned lane;

  __device__ __forceinline__ Operand element(int row, int column) const {
    return matrix[std::min(row, rows - 1) * row_step + column * column_step];
  }

  // `kLineAxis` is that of csrc/kernels/staged_tile.cuh. A partial fragment passes the last column.
  template <int kLineAxis, bool kIsPartial>
  __device__ __forceinline__ void read(Fragment& x, int row, int column) const {
    const auto i = [&](int offset) { return std::min(row + offset, rows - 1); };
    const auto j = [&](int offset) {
      return kIsPartial ? std::min(column + offset, columns - 1) : column + offset;
    };
    if constexpr (kLineAxis == 2) {
      // Such lines are whole runs, so a partial fragment has exactly one.
      load_lines<false>(x, matrix + i(lane % 16) * row_step + j(kIsPartial ? 0 : lane / 16 * 8));
    } else if constexpr (kLineAxis == 1) {
      load_lines<true>(x, matrix + (i(lane % 16) & -8) + j(lane / 16 * 8 + lane % 8) * column_step);
    } else {
#pragma unroll
      for (int q = 0; q < 4; ++q) {
        const Operand* line = matrix + i(lane / 4 + q % 2 * 8) * row_step;
        const int first = lane % 4 * 2 + q / 2 * 8;
        const uint32_t low = line[j(first) * column_step].raw();
        x[q] = low | uint32_t{line[j(first + 1) * column_step].raw()} << 16;
      }
    }
    if constexpr (kIsPartial) {
#pragma unroll
      for (int q = 0; q < 4; ++q) {
        const int kept = columns - column - int(lane % 4 * 2) - q / 2 * 8;
        x[q] &= kept > 1 ? ~0u : kept > 0 ? 0xffffu : 0u;
      }
    }
  }
};

}  // namespace tc
