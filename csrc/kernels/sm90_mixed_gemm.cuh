// CUTLASS's mixed-width GEMM: out = a @ (b * scales.b) + bias, for a packed weight `b`.
//
// CUTLASS reads the weight in the order of its memory, which packing permutes within each block.
// So the columns of `a` must come in that order too, and a group must hold whole blocks.
// There are no zero points: CUTLASS would add them after scaling, and so round twice.
#pragma once

#include "kernels/sm90_common.cuh"
#include "kernels/visitors.cuh"

namespace tc {

// Four bits that stand for their unsigned value less 8.
struct CentredNibble {
  uint8_t bits;
};

}  // namespace tc

namespace cutlass {

template <>
struct sizeof_bits<tc::CentredNibble> : sizeof_bits<uint4b_t> {};

template <class Half, int N, FloatRoundStyle Round>
struct NumericArrayConverter<Half, tc::CentredNibble, N, Round> {
  CUTLASS_DEVICE static Array<Half, N> convert(const Array<tc::CentredNibble, N>& nibbles) {
    const Array<Half, N> values = NumericArrayConverter<Half, uint4b_t, N, Round>::convert(
        reinterpret_cast<const Array<uint4b_t, N>&>(nibbles));
    return minus<Array<Half, N>>{}(values, Half(8.0f));
  }
};

}  // namespace cutlass

namespace tc {

inline TcMatrix transposed(TcMatrix matrix) {
  std::swap(matrix.row_stride, matrix.column_stride);
  return matrix;
}

template <class Sizes>
using Transposed = decltype(cute::select<1, 0, 2>(Sizes{}));

// WGMMA takes only its first operand from registers, where the weight is widened. So the kernel
// computes the transposed product. Groups are multiples of `Group`.
template <class Half, class Stored, int Group, class Tile, class Cluster, class Schedule,
          int Stages>
struct Sm90MixedGemm {
  static_assert(Group % cute::size<2>(Tile{}) == 0, "A stage holds the scales of one group.");

  using Weight =
      std::conditional_t<std::is_same_v<Stored, cutlass::uint4b_t>, CentredNibble, Stored>;
  static constexpr int kWeightsPerByte = 8 / cutlass::sizeof_bits<Weight>::value;
  static constexpr int kPackedBlock = 64 * kWeightsPerByte;
  static_assert(Group % kPackedBlock == 0);

  using Builder = Sm90Builder<Transposed<Tile>, Transposed<Cluster>, Schedule, Stages>;
  using Fusion = Apply<cutlass::plus, Half, Product, PerRow<Transposed<Tile>, Half>>;
  using Epilogue =
      typename Builder::template Epilogue<float, float, void, Half, ColumnMajor, Fusion>;
  using Kernel = typename Builder::template Kernel<cute::tuple<Weight, Half>, RowMajor, Half,
                                                   ColumnMajor, float, Epilogue>;

  static TcGemmArgs transposed_product(const TcGemmArgs& args) {
    TcGemmArgs swapped = args;
    std::swap(swapped.m, swapped.n);
    swapped.a = transposed(args.b);
    swapped.a.row_stride *= kWeightsPerByte;
    swapped.a.batch_stride *= kWeightsPerByte;
    swapped.b = transposed(args.a);
    swapped.epilogue.out = transposed(args.epilogue.out);
    swapped.schedule.along_m = !args.schedule.along_m;
    return swapped;
  }

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    const TcScales& scales = args.scales;
    const bool is_one_group = is_one_scale(args.k, scales.b.row_stride, scales.k_shift);
    const int group = is_one_group ? int(args.k) : 1 << scales.k_shift;
    if (scales.zeros.data || args.k % kPackedBlock || (!is_one_group && group % Group)) {
      return TC_REFUSED;
    }

    auto arguments = dense_arguments<Builder, Kernel, RowMajor, ColumnMajor, ColumnMajor>(
        transposed_product(args));
    set_matrix<ColumnMajor>(arguments.mainloop.ptr_S, arguments.mainloop.dS, transposed(scales.b));
    arguments.mainloop.group_size = group;
    const auto bias = per_row<Transposed<Tile>, Half>(transposed(args.epilogue.bias));
    arguments.epilogue.thread = {{}, bias, {}};
    return Builder::template run<NamedKernel>(arguments, args);
  }
};

}  // namespace tc
