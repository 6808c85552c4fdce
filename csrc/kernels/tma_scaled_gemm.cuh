// CUTLASS's FP8 and int8 GEMMs: out = (a * scales.a) @ (b * scales.b) + bias.
#pragma once

#include "kernels/block_scales.cuh"
#include "kernels/visitors.cuh"

namespace tc {

template <class Result>
using BiasOf = std::conditional_t<sizeof(Result) == 1, float, Result>;

// For scales that do not change along K, which the epilogue applies.
template <class Builder, class A, class LayoutA, class B, class LayoutB, class Result,
          class Accumulator>
struct TmaScaledGemm {
  using Tile = typename Builder::BlockTile;
  using Fusion = Apply<cutlass::homogeneous_multiply_add, Result,
                       Apply<cutlass::multiplies, float, Product, PerRow<Tile, float>>,
                       PerColumn<Tile, float>, PerColumn<Tile, BiasOf<Result>>>;
  using Epilogue =
      typename Builder::template Epilogue<Accumulator, float, void, Result, RowMajor, Fusion>;
  using Kernel = typename Builder::template Kernel<A, LayoutA, B, LayoutB, Accumulator, Epilogue>;

  static bool takes(const TcGemmArgs& args) {
    const auto& [a, b, zeros, k_shift, n_shift] = args.scales;
    return is_one_scale(args.k, a.column_stride, k_shift) &&
           is_one_scale(args.k, b.row_stride, k_shift) &&
           (is_one_scale(args.m, a.row_stride, 0) || a.row_stride == 1) &&
           (is_one_scale(args.n, b.column_stride, n_shift) || (b.column_stride == 1 && !n_shift));
  }

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    if (!takes(args)) return TC_REFUSED;
    TcMatrix scale_b = args.scales.b;
    if (is_one_scale(args.n, scale_b.column_stride, args.scales.n_shift)) scale_b.column_stride = 0;

    auto arguments = dense_arguments<Builder, Kernel, LayoutA, LayoutB>(args);
    arguments.epilogue.thread = {{{}, per_row<Tile, float>(args.scales.a), {}},
                                 per_column<Tile, float>(scale_b),
                                 per_column<Tile, BiasOf<Result>>(args.epilogue.bias),
                                 {}};
    return Builder::template run<NamedKernel>(arguments, args);
  }
};

// For scales of each row of `a`, each `BlockN` columns of `b` and each `BlockK` of K, which the
// main loop applies.
template <class Builder, class A, class B, class Result, int BlockN, int BlockK>
struct TmaBlockwiseGemm {
  using Tile = typename Builder::BlockTile;
  static_assert(BlockK == cute::size<2>(Tile{}), "A stage holds the scales of one block of K.");
  static_assert(BlockN == 1 || BlockN == cute::size<1>(Tile{}),
                "CUTLASS checks only the first block of a tile against the edge of the scales.");

  template <int Block>
  using Scales = BlockScales<Block, BlockK>;
  using Fusion = Apply<cutlass::plus, Result, Product, PerColumn<Tile, BiasOf<Result>>>;
  using Epilogue =
      typename Builder::template Epilogue<float, float, void, Result, RowMajor, Fusion>;
  using Kernel =
      typename Builder::template Kernel<A, cute::tuple<RowMajor, Scales<1>>, B,
                                        cute::tuple<ColumnMajor, Scales<BlockN>>, float, Epilogue>;

  template <int Block>
  static Scales<Block> layout(const TcGemmArgs& args, int64_t size, int64_t stride,
                              int64_t k_stride, int64_t batch_stride) {
    return {{blocks_of<Block>(size), blocks_of<BlockK>(args.k), int(args.batch)},
            {{{}, stride}, {{}, k_stride}, batch_stride}};
  }

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    if (!has_blocks<BlockN, BlockK>(args.scales)) return TC_REFUSED;
    const TcMatrix &a = args.scales.a, &b = args.scales.b;

    auto arguments = dense_arguments<Builder, Kernel>(args);
    auto& mainloop = arguments.mainloop;
    mainloop.ptr_SFA = static_cast<const float*>(a.data);
    mainloop.ptr_SFB = static_cast<const float*>(b.data);
    mainloop.layout_SFA = layout<1>(args, args.m, a.row_stride, a.column_stride, a.batch_stride);
    mainloop.layout_SFB =
        layout<BlockN>(args, args.n, b.column_stride, b.row_stride, b.batch_stride);
    arguments.epilogue.thread = {{}, per_column<Tile, BiasOf<Result>>(args.epilogue.bias), {}};
    return Builder::template run<NamedKernel>(arguments, args);
  }
};

}  // namespace tc
