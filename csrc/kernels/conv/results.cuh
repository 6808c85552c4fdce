// From one sum to one element of `y`, for the kernels that store one at a time.
#pragma once

#include "kernels/conv/geometry.cuh"
#include "launcher/math.cuh"

namespace tc::conv {

template <class Element, class Value>
__device__ __forceinline__ Value column_of(const TcMatrix& row, int64_t column) {
  return row.data ? Value(static_cast<const Element*>(row.data)[column * row.column_stride]) : 0;
}

// `filter` counts those of all groups.
template <class Element, class Sum>
__device__ __forceinline__ void store_result(const TcConvArgs& problem, int64_t offset,
                                             int64_t filter, Sum sum) {
  const auto store = [&](auto value) {
    static_cast<decltype(value)*>(problem.y.data)[offset] = value;
  };
  if constexpr (!std::is_integral_v<Sum>) {
    const Sum pre = sum + column_of<Element, Sum>(problem.bias, filter);
    store(Element(activate(problem.activation, pre)));
  } else {
    // Rounded twice, as on the CPU.
    const float scaled = __fmul_rn(float(sum), column_of<float, float>(problem.scale, filter));
    const float value =
        activate(problem.activation, scaled + column_of<float, float>(problem.bias, filter));
    if (problem.y.dtype == TC_F32) return store(value);
    if (problem.y.dtype == TC_BF16) return store(cutlass::bfloat16_t(value));
    if (problem.y.dtype == TC_F16) return store(cutlass::half_t(value));
    const int limit = 1 << (problem.out_bits - 1);
    store(int8_t(max(-limit, min(limit - 1, __float2int_rn(value)))));
  }
}

}  // namespace tc::conv
