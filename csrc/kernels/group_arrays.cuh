// Turns a routing table into what CUTLASS's grouped kernels read: an array for each argument.
#pragma once

#include "kernels/tma_common.cuh"

namespace tc {

using GroupShape = cute::Shape<int, int, int>;

// Each group gets tensor maps that end where it does. So TMA loads zeros in place of a neighbour's
// values, and stores nothing in its rows.
template <class ElementA, class LayoutA, class ElementB, class LayoutB, class ElementOut>
struct GroupArrays {
  using A = ElementA;
  using B = ElementB;
  using Result = ElementOut;
  using LayoutsA = LayoutA*;
  using LayoutsB = LayoutB*;
  static constexpr bool kRaggedM = std::is_same_v<LayoutA, RowMajor>;
  // Four pointers, three strides and a shape.
  static constexpr int kBytesPerGroup = 7 * sizeof(int64_t) + sizeof(GroupShape);

  const A** a;
  const B** b;
  const Result** bias;
  Result** out;
  cutlass::gemm::TagToStrideA_t<LayoutsA> a_strides;
  cutlass::gemm::TagToStrideB_t<LayoutsB> b_strides;
  cutlass::gemm::TagToStrideC_t<RowMajor*> out_strides;
  GroupShape* shapes;

  GroupArrays(char* memory, int64_t groups) {
    const auto place = [&](auto*& array) {
      static_assert(sizeof(*array) == sizeof(int64_t));
      array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(memory);
      memory += groups * sizeof(*array);
    };
    place(a), place(b), place(bias), place(out);
    place(a_strides), place(b_strides), place(out_strides);
    shapes = reinterpret_cast<GroupShape*>(memory);
  }

  static bool takes(const TcGemmArgs& args) { return args.scales.a.data == nullptr; }

  template <class MainloopArguments>
  void hand_to(MainloopArguments& mainloop) const {
    mainloop.ptr_A = a, mainloop.dA = a_strides;
    mainloop.ptr_B = b, mainloop.dB = b_strides;
  }

  __device__ void set(int slot, const TcGroupEntry& entry, const TcGemmArgs& args) const {
    const int size = entry.end - entry.start;
    const int first_row = kRaggedM ? entry.start : 0, first_k = kRaggedM ? 0 : entry.start;
    shapes[slot] = {kRaggedM ? size : int(args.m), int(args.n), kRaggedM ? int(args.k) : size};
    a[slot] = address<A>(args.a, entry.group, first_row, first_k);
    b[slot] = address<B>(args.b, entry.group, first_k, 0);
    bias[slot] = address<Result>(args.epilogue.bias, entry.group, 0, 0);
    out[slot] = address<Result>(args.epilogue.out, entry.group, first_row, 0);
    set_stride<LayoutA>(a_strides[slot], args.a);
    set_stride<LayoutB>(b_strides[slot], args.b);
    set_stride<RowMajor>(out_strides[slot], args.epilogue.out);
  }

 protected:
  template <class Element>
  __device__ static Element* address(const TcMatrix& matrix, int group, int row, int column) {
    return static_cast<Element*>(matrix.data) + group * matrix.batch_stride +
           row * matrix.row_stride + column * matrix.column_stride;
  }

  // Only the leading stride is a value: the other two are in the type.
  template <class Layout, class Stride>
  __device__ static void set_stride(Stride& stride, const TcMatrix& matrix) {
    constexpr int dynamic = cute::is_static_v<decltype(cute::get<0>(Stride{}))> ? 1 : 0;
    cute::get<dynamic>(stride) =
        std::is_same_v<Layout, RowMajor> ? matrix.row_stride : matrix.column_stride;
  }
};

constexpr int kFillThreads = 256;

// One block. A slot that no group takes has no rows, so CUTLASS's scheduler gives it no tile and
// reads only its shape. A K of zero would not do: its tiles would store sums that were never set.
template <class Arrays>
__global__ void fill_group_arrays(const Arrays arrays, const TcGemmArgs args) {
  for (int slot = threadIdx.x; slot < args.batch; slot += kFillThreads) {
    arrays.shapes[slot] = {0, 0, 0};
  }
  __syncthreads();
  const TcGroupEntry* const entries = args.groups.table + 1;
  const int count = args.groups.table->group;
  for (int index = threadIdx.x; index < count; index += kFillThreads) {
    const TcGroupEntry entry = entries[index];
    if constexpr (Arrays::kRaggedM) {
      if (index == entry.first) arrays.set(entry.group, entry, args);
    } else {
      // The table has the longest first, which evens out the blocks' work.
      arrays.set(index, entry, args);
    }
  }
}

}  // namespace tc
