// Where CUTLASS's own layout puts the four bits of a group, and the size of our argument struct.
#include "cute/tensor.hpp"
// clang-format off: CUTLASS's headers need this order.
#include "cutlass/gemm/collective/builders/sm90_sparse_config.inl"
// clang-format on

template <class Element, int ColumnsPerByte, int TileK>
int64_t nibble(int m, int k, int row, int column) {
  using Config =
      cutlass::Sm90GemmSparseConfig<cute::sparse_elem<2, Element>, cute::GMMA::Major::K,
                                    cute::sparse_elem<ColumnsPerByte, uint8_t>, cute::Int<TileK>>;
  return Config::fill_layoutE(cute::make_shape(m, 1, k, 1))(row, column, 0) * 2 / ColumnsPerByte;
}

extern "C" int64_t nibble_of(int element_bytes, int m, int k, int row, int column) {
  if (element_bytes == 1) return nibble<int8_t, 8, 128>(m, k, row, column);
  if (element_bytes == 2) return nibble<cutlass::half_t, 8, 64>(m, k, row, column);
  return nibble<cutlass::tfloat32_t, 4, 32>(m, k, row, column);
}
