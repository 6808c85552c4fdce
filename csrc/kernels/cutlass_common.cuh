// What the CUTLASS templates of every architecture share.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "abi.h"
#include "cutlass/cutlass.h"
#include "cutlass/layout/matrix.h"
#include "cutlass/numeric_types.h"

namespace tc {

template <class Layout>
int64_t leading_stride(const TcMatrix& matrix) {
  constexpr bool row_major = std::is_same_v<Layout, cutlass::layout::RowMajor>;
  return row_major ? matrix.row_stride : matrix.column_stride;
}

inline int entry_status(cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return TC_SUCCESS;
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? int{TC_REFUSED} : int{error};
}

}  // namespace tc

// A profiler shows the kernel's type, so this derived struct puts the spec's name there.
#define TC_CUTLASS_INSTANCE(name, ...)                 \
  using name##_config = __VA_ARGS__;                   \
  struct name : name##_config::Kernel {};              \
  TC_DEFINE_ENTRY(name, name##_config::launch<name>)
