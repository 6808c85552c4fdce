// The nodes of CUTLASS's epilogue trees that add a bias and apply scales, in FP32.
#pragma once

#include "kernels/tma_common.cuh"

namespace tc {

using Product = cutlass::epilogue::fusion::Sm90AccFetch;

template <template <class> class Function, class Result, class... Inputs>
using Apply = cutlass::epilogue::fusion::Sm90EVT<
    cutlass::epilogue::fusion::Sm90Compute<Function, Result, float,
                                           cutlass::FloatRoundStyle::round_to_nearest>,
    Inputs...>;

// A value for each row or column of the result, or 0 if absent. A stride of type bool lets one
// value serve them all, at run time. An alignment of 1 keeps a partial tile from reading past them.
template <class Tile, class Element>
using PerRow = cutlass::epilogue::fusion::Sm90ColBroadcast<
    0, Tile, Element, float, cute::Stride<bool, cute::_0, int64_t>, /*Alignment=*/1>;
template <class Tile, class Element>
using PerColumn = cutlass::epilogue::fusion::Sm90RowBroadcast<
    0, Tile, Element, float, cute::Stride<cute::_0, bool, int64_t>, /*Alignment=*/1>;

template <class Tile, class Element>
typename PerRow<Tile, Element>::Arguments per_row(const TcMatrix& values) {
  const auto* data = static_cast<const Element*>(values.data);
  return {data, Element(0), {values.row_stride != 0, {}, values.batch_stride}};
}

template <class Tile, class Element>
typename PerColumn<Tile, Element>::Arguments per_column(const TcMatrix& values) {
  const auto* data = static_cast<const Element*>(values.data);
  return {data, Element(0), {{}, values.column_stride != 0, values.batch_stride}};
}

// Whether one scale serves `size` elements, when blocks of `1 << shift` have scales `stride` apart.
inline bool is_one_scale(int64_t size, int64_t stride, int shift) {
  return stride == 0 || (size - 1) >> shift == 0;
}

}  // namespace tc
