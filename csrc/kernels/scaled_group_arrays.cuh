// The arrays of a grouped product with a ragged M, and those of its block scales.
#pragma once

#include <limits>

#include "kernels/block_scales.cuh"
#include "kernels/group_arrays.cuh"

namespace tc {

template <class A, class B, class Result, int BlockN, int BlockK>
struct ScaledGroupArrays : GroupArrays<A, RowMajor, B, ColumnMajor, Result> {
  using Unscaled = GroupArrays<A, RowMajor, B, ColumnMajor, Result>;
  // Short strides and no batch, so that two layouts fit in a group's share of the workspace.
  template <int Block>
  using Scales = BlockScales<Block, BlockK, int32_t, cute::_1, cute::_0>;
  using LayoutsA = cute::tuple<RowMajor*, Scales<1>*>;
  using LayoutsB = cute::tuple<ColumnMajor*, Scales<BlockN>*>;

  static constexpr int kScaleBytes =
      2 * sizeof(float*) + sizeof(Scales<1>) + sizeof(Scales<BlockN>);
  static constexpr int kBytesPerGroup = kScaleBytes + Unscaled::kBytesPerGroup;
  static_assert(kScaleBytes % sizeof(int64_t) == 0, "The other arrays must stay aligned.");

  const float** scale_a;
  const float** scale_b;
  Scales<1>* scale_a_layouts;
  Scales<BlockN>* scale_b_layouts;

  ScaledGroupArrays(char* memory, int64_t groups)
      : Unscaled(memory + groups * kScaleBytes, groups),
        scale_a(reinterpret_cast<const float**>(memory)),
        scale_b(scale_a + groups),
        scale_a_layouts(reinterpret_cast<Scales<1>*>(scale_b + groups)),
        scale_b_layouts(reinterpret_cast<Scales<BlockN>*>(scale_a_layouts + groups)) {}

  static bool takes(const TcGemmArgs& args) {
    const int64_t last_k = (args.k - 1) / BlockK;
    return has_blocks<BlockN, BlockK>(args.scales) && is_near(args.scales.a, args.m - 1, last_k) &&
           is_near(args.scales.b, last_k, (args.n - 1) / BlockN);
  }

  template <class MainloopArguments>
  void hand_to(MainloopArguments& mainloop) const {
    Unscaled::hand_to(mainloop);
    mainloop.ptr_SFA = scale_a, mainloop.layout_SFA = scale_a_layouts;
    mainloop.ptr_SFB = scale_b, mainloop.layout_SFB = scale_b_layouts;
  }

  __device__ void set(int slot, const TcGroupEntry& entry, const TcGemmArgs& args) const {
    Unscaled::set(slot, entry, args);
    const TcMatrix &of_a = args.scales.a, &of_b = args.scales.b;
    scale_a[slot] = Unscaled::template address<float>(of_a, entry.group, entry.start, 0);
    scale_b[slot] = Unscaled::template address<float>(of_b, entry.group, 0, 0);
    const int rows = entry.end - entry.start;
    scale_a_layouts[slot] = layout<1>(rows, args.k, of_a.row_stride, of_a.column_stride);
    scale_b_layouts[slot] = layout<BlockN>(args.n, args.k, of_b.column_stride, of_b.row_stride);
  }

 private:
  // Whether 32 bits reach this scale.
  static bool is_near(const TcMatrix& scales, int64_t row, int64_t column) {
    return row * scales.row_stride + column * scales.column_stride <=
           std::numeric_limits<int32_t>::max();
  }

  template <int Block>
  __device__ static Scales<Block> layout(int64_t size, int64_t k, int64_t stride,
                                         int64_t k_stride) {
    return {{blocks_of<Block>(size), blocks_of<BlockK>(k), {}},
            {{{}, int32_t(stride)}, {{}, int32_t(k_stride)}, {}}};
  }
};

}  // namespace tc
