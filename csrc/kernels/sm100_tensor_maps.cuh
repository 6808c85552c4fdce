// Some drivers give the tensor map of a small tensor the wrong mode for addresses that are out of
// its bounds. Their version does not tell which, so every such map gets the right mode here.
#pragma once

#include "kernels/tma_common.cuh"

namespace tc {

// `span` counts the elements from a tensor's first to its last.
template <class Element, class... Copies>
void mend_maps(int64_t span, Copies&... copies) {
  constexpr int64_t kLeastLargeBytes = 128 * 1024;
  constexpr int kModeByte = 10, kModeBit = 5;
  if (cute::ceil_div(span * cutlass::sizeof_bits<Element>::value, 8) >= kLeastLargeBytes) return;
  for (const cute::TmaDescriptor* map : {copies.get_tma_descriptor()...}) {
    reinterpret_cast<uint8_t*>(const_cast<cute::TmaDescriptor*>(map))[kModeByte] &=
        ~(1 << kModeBit);
  }
}

template <class Stride>
int64_t span_of(int64_t rows, int64_t columns, int64_t batch, const Stride& stride) {
  const auto [row_stride, column_stride, batch_stride] = stride;
  return 1 + (rows - 1) * row_stride + (columns - 1) * column_stride + (batch - 1) * batch_stride;
}

template <class Kernel>
void mend_operand_maps(typename Kernel::Params& params,
                       const typename Kernel::Arguments& arguments) {
  // The maps of groups start from those of one element, and then take a group of any size.
  int64_t a = 1, b = 1, c = 1, out = 1;
  if constexpr (std::is_same_v<typename Kernel::ProblemShape, BatchedShape>) {
    const auto [m, n, k, batch] = arguments.problem_shape;
    a = span_of(m, k, batch, arguments.mainloop.dA);
    b = span_of(n, k, batch, arguments.mainloop.dB);
    c = span_of(m, n, batch, arguments.epilogue.dC);
    out = span_of(m, n, batch, arguments.epilogue.dD);
  }
  auto& mainloop = params.mainloop;
  mend_maps<typename Kernel::ElementA>(a, mainloop.tma_load_a, mainloop.tma_load_a_fallback);
  mend_maps<typename Kernel::ElementB>(b, mainloop.tma_load_b, mainloop.tma_load_b_fallback);
  mend_maps<typename Kernel::ElementD>(c, params.epilogue.tma_load_c);
  mend_maps<typename Kernel::ElementD>(out, params.epilogue.tma_store_d);
}

template <class MainloopParams>
void mend_microscale_maps(MainloopParams& mainloop) {
  mend_maps<uint8_t>(cute::cosize(mainloop.layout_SFA), mainloop.tma_load_sfa,
                     mainloop.tma_load_sfa_fallback);
  mend_maps<uint8_t>(cute::cosize(mainloop.layout_SFB), mainloop.tma_load_sfb,
                     mainloop.tma_load_sfb_fallback);
}

}  // namespace tc
