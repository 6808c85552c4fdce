// Makes whole matrices from triangles.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "launcher/indexing.cuh"
#include "launcher/launch.cuh"
#include "launcher/support_abi.h"

namespace tc::mirroring {

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real real, imaginary;
};

template <class Real>
__device__ __forceinline__ Real plus(Real x, Real y, double scale = 1) {
  return x + static_cast<Real>(scale) * y;
}

template <class Real>
__device__ __forceinline__ Complex<Real> plus(Complex<Real> x, Complex<Real> y, double scale = 1) {
  return {plus(x.real, y.real, scale), plus(x.imaginary, y.imaginary, scale)};
}

// With the imaginary part kept for a sign of 1, negated for -1, and dropped for 0.
template <class Real>
__device__ __forceinline__ Real turned(Real x, int) {
  return x;
}

template <class Real>
__device__ __forceinline__ Complex<Real> turned(Complex<Real> x, int sign) {
  return {x.real, sign > 0 ? x.imaginary : sign < 0 ? -x.imaginary : 0};
}

template <class T>
__device__ __forceinline__ T* at(const TcMatrix& matrix, int64_t batch, int64_t row,
                                 int64_t column) {
  return static_cast<T*>(matrix.data) + batch * matrix.batch_stride + row * matrix.row_stride +
         column * matrix.column_stride;
}

template <class Value>
struct General {
  TcMirrorArgs args;

  __device__ void operator()(int64_t item) const {
    const int64_t column = peel(item, args.n), row = peel(item, args.m);
    *at<Value>(args.out, item, row, column) =
        turned(*at<Value>(args.source, item, row, column), args.conjugates ? -1 : 1);
  }
};

// A block for each tile on or below the diagonal. It alone touches that tile and the one opposite.
template <class Value, class Source, class Out>
struct Square {
  static constexpr int kSide = sizeof(Value) == 4 ? 64 : 32;
  static constexpr int kThreads = 256;
  static constexpr int kLines = kThreads / kSide;
  static constexpr int kSteps = kSide / kLines;

  // The lower tile, and the transpose of the upper one. A column more avoids bank conflicts.
  struct Shared {
    Value tiles[2][kSide][kSide + 1];
  };

  struct Tile {
    int64_t batch, row, column;
  };

  // A thread's elements of a tile. Neighbouring threads take neighbours in the memory of `order`.
  struct Walk {
    int row, column, row_step, column_step;

    __device__ Walk(const TcMatrix& order, unsigned thread) {
      const bool is_by_columns = order.row_stride == 1 && order.column_stride != 1;
      row = is_by_columns ? thread % kSide : thread / kSide;
      column = is_by_columns ? thread / kSide : thread % kSide;
      row_step = is_by_columns ? 0 : kLines;
      column_step = kLines - row_step;
    }

    // The element of each step in `matrix`, if `is_wanted(row, column)`, or else zero.
    template <class T, class Predicate>
    __device__ __forceinline__ void load(Value (&values)[kSteps], const TcMatrix& matrix,
                                         const Tile& tile, Predicate is_wanted) const {
      const T* element = at<const T>(matrix, tile.batch, tile.row + row, tile.column + column);
#pragma unroll
      for (int i = 0; i < kSteps; ++i, element += stride(matrix)) {
        const bool reads = matrix.data && is_wanted(row + i * row_step, column + i * column_step);
        values[i] = reads ? static_cast<Value>(*element) : Value{};
      }
    }

    __device__ int64_t stride(const TcMatrix& matrix) const {
      return row_step * matrix.row_stride + column_step * matrix.column_stride;
    }
  };

  TcMirrorArgs args;

  __device__ Tile locate(int64_t index, unsigned) const {
    const int64_t tiles = ceil_div(args.n, kSide);
    const int64_t column = peel(index, tiles), row = peel(index, tiles);
    return {index, row * kSide, column * kSide};
  }

  __device__ int extent_from(int64_t start) const {
    return args.n - start < kSide ? args.n - start : kSide;
  }

  __device__ void gather(const Tile& lower, unsigned thread, Shared& shared) const {
    if (lower.row < lower.column) return;
    const Walk walk(args.source, thread);
    const bool is_whole = args.form == TC_SYMMETRISED;
    // The least that a row's index may exceed a column's by.
    const int least =
        is_whole || lower.row > lower.column ? -kSide : args.form == TC_UNIT_TRIANGULAR;
#pragma unroll 1
    for (int is_upper = 0; is_upper <= is_whole; ++is_upper) {
      const Tile tile = is_upper ? Tile{lower.batch, lower.column, lower.row} : lower;
      const int rows = extent_from(tile.row), columns = extent_from(tile.column);
      Value values[kSteps];
      walk.template load<Source>(values, args.source, tile, [&](int row, int column) {
        return row < rows && column < columns && row - column >= least;
      });
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const int row = walk.row + i * walk.row_step, column = walk.column + i * walk.column_step;
        shared.tiles[is_upper][is_upper ? column : row][is_upper ? row : column] = values[i];
      }
    }
  }

  // `side` is 1 below the diagonal, 0 on it and -1 above it.
  __device__ Value value_at(const Shared& shared, int row, int column, int side) const {
    const int i = side < 0 ? column : row, j = side < 0 ? row : column;
    Value value = shared.tiles[0][i][j];
    if (args.form == TC_SYMMETRISED) {
      value = plus(value, turned(shared.tiles[1][i][j], args.is_hermitian ? -1 : 1));
    }
    if (args.form >= TC_TRIANGULAR && side < 0) return Value{};
    if (args.form == TC_UNIT_TRIANGULAR && side == 0) return Value{1};
    return turned(value, (args.is_hermitian ? side : 1) * (args.conjugates ? -1 : 1));
  }

  __device__ void scatter(const Tile& lower, unsigned thread, Shared& shared) const {
    if (lower.row < lower.column) return;
    const Walk walk(args.out, thread);
    const bool is_pair = lower.row > lower.column;
#pragma unroll 1
    for (int is_upper = 0; is_upper <= is_pair; ++is_upper) {
      const Tile tile = is_upper ? Tile{lower.batch, lower.column, lower.row} : lower;
      const int rows = extent_from(tile.row), columns = extent_from(tile.column);
      const auto is_inside = [&](int row, int column) { return row < rows && column < columns; };
      Value addends[kSteps];
      walk.template load<Out>(addends, args.c, tile, is_inside);
      Out* element = at<Out>(args.out, tile.batch, tile.row + walk.row, tile.column + walk.column);
#pragma unroll
      for (int i = 0; i < kSteps; ++i, element += walk.stride(args.out)) {
        const int row = walk.row + i * walk.row_step, column = walk.column + i * walk.column_step;
        const int side = is_pair ? 1 - 2 * is_upper : (row > column) - (row < column);
        const Value value = plus(value_at(shared, row, column, side), addends[i], args.beta);
        if (is_inside(row, column)) *element = static_cast<Out>(value);
      }
    }
  }
};

template <class Value, class Source = Value, class Out = Source>
int launch_square(const TcMirrorArgs& args) {
  using Work = Square<Value, Source, Out>;
  const int64_t tiles = ceil_div(args.n, Work::kSide);
  return launch_tiles(args.header, Work{args}, args.batch * tiles * tiles);
}

template <class Half>
int launch_halves(const TcMirrorArgs& args) {
  return args.source.dtype == TC_F32 ? launch_square<float, float, Half>(args)
                                     : launch_square<float, Half>(args);
}

template <class Real>
int launch_complex(const TcMirrorArgs& args) {
  if (args.form != TC_GENERAL) return launch_square<Complex<Real>>(args);
  return launch_items(args.header, General<Complex<Real>>{args}, args.batch * args.m * args.n);
}

static int mirror(const TcMirrorArgs& args) {
  const int dtype = args.out.dtype;
  const bool is_half = dtype == TC_BF16 || dtype == TC_F16;
  const bool is_complex = dtype == TC_C64 || dtype == TC_C128;
  const bool narrows = is_half && args.source.dtype == TC_F32;
  if (args.source.data && args.source.dtype != dtype && !narrows) return TC_REFUSED;
  if (args.c.data && args.c.dtype != dtype) return TC_REFUSED;
  const bool can_be_general = is_complex && args.source.data && !args.c.data;
  if (args.form == TC_GENERAL ? !can_be_general : args.m != args.n) return TC_REFUSED;
  if (dtype == TC_BF16) return launch_halves<__nv_bfloat16>(args);
  if (dtype == TC_F16) return launch_halves<__half>(args);
  if (dtype == TC_F32) return launch_square<float>(args);
  if (dtype == TC_F64) return launch_square<double>(args);
  if (dtype == TC_C64) return launch_complex<float>(args);
  return dtype == TC_C128 ? launch_complex<double>(args) : TC_REFUSED;
}

}  // namespace tc::mirroring

TC_DEFINE_ENTRY(mirror, tc::mirroring::mirror)
