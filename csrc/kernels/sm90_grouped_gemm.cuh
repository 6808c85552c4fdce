// CUTLASS's grouped GEMM: out = a @ b + bias, for each group of a routing table.
// A row-major `a` makes M the ragged axis, and a column-major one K.
#pragma once

#include "kernels/group_arrays.cuh"
#include "kernels/sm90_visitors.cuh"

namespace tc {

template <class Schedule>
struct PointerArray;

template <>
struct PointerArray<Cooperative> {
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
};

template <>
struct PointerArray<Pingpong> {
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpong;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedPingpong;
};

// The workspace starts with each block's tensor maps: of `a`, of `b`, and of `out` for each of the
// two math warp groups. The groups' arrays follow.
constexpr int kWorkspacePerBlock = 512;
constexpr int kWorkspacePerGroup = 128;
constexpr int kWorkspaceAlignment = 128;

template <class Operand, class LayoutA, class LayoutB, class Result, class Accumulator, class Tile,
          class Cluster, class Schedule, int Stages>
struct Sm90GroupedGemm {
  // A pointer to a layout, or to an element, is how CUTLASS asks for one in each group.
  using Builder = Sm90Builder<Tile, Cluster, PointerArray<Schedule>, Stages>;
  using Fusion = Apply<cutlass::plus, Result, Product, PerColumn<Tile, Result*>>;
  using Epilogue =
      typename Builder::template Epilogue<Accumulator, float, void, Result, RowMajor*, Fusion>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename Builder::Arch, typename Builder::TensorOp, Operand, LayoutA*, kTmaAlignment<Operand>,
      Operand, LayoutB*, kTmaAlignment<Operand>, Accumulator, Tile, Cluster,
      typename Builder::template StageCount<Epilogue>,
      typename PointerArray<Schedule>::Mainloop>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<GroupShape>,
                                                      Mainloop, Epilogue>;
  using Arrays = GroupArrays<Operand, LayoutA, LayoutB, Result>;

  static_assert(Kernel::SharedStorageSize <=
                cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);
  static_assert((2 + Kernel::NumMmaWarpGroups) * sizeof(cute::TmaDescriptor) <= kWorkspacePerBlock);
  static_assert(Arrays::kBytesPerGroup <= kWorkspacePerGroup);

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    auto* const workspace = static_cast<char*>(args.groups.workspace);
    if (!workspace || reinterpret_cast<uintptr_t>(workspace) % kWorkspaceAlignment ||
        args.groups.index.data || args.epilogue.c.data) {
      return TC_REFUSED;
    }
    const size_t map_bytes = size_t{kWorkspacePerBlock} * blocks(args);
    const Arrays arrays(workspace + map_bytes, args.batch);
    const auto arguments = arguments_of(args, arrays);
    if (Kernel::get_workspace_size(arguments) > map_bytes) return TC_REFUSED;

    const auto stream = static_cast<cudaStream_t>(args.header.stream);
    fill_group_arrays<<<1, kFillThreads, 0, stream>>>(arrays, args);
    if (const cudaError_t error = cudaGetLastError()) return error;
    using Gemm = cutlass::gemm::device::GemmUniversalAdapter<NamedKernel>;
    return entry_status(Gemm{}.run(arguments, workspace, stream));
  }

 private:
  static int blocks(const TcGemmArgs& args) {
    return args.schedule.workers * cute::size(Cluster{});
  }

  static typename Kernel::Arguments arguments_of(const TcGemmArgs& args, const Arrays& arrays) {
    typename Kernel::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    arguments.problem_shape = {int(args.batch), arrays.shapes, /*host_problem_shapes=*/nullptr};
    arguments.mainloop = {arrays.a, arrays.a_strides, arrays.b, arrays.b_strides};
    arguments.epilogue.ptr_D = arrays.out;
    arguments.epilogue.dD = arrays.out_strides;

    const TcMatrix& bias = args.epilogue.bias;
    const typename PerColumn<Tile, Result*>::Arguments biases{
        bias.data ? arrays.bias : nullptr, Result(0), {{}, bias.column_stride != 0, 0}};
    arguments.epilogue.thread = {{}, biases, {}};

    using Raster = decltype(arguments.scheduler.raster_order);
    arguments.scheduler.raster_order = args.schedule.along_m ? Raster::AlongM : Raster::AlongN;
    arguments.hw_info.device_id = args.header.device;
    arguments.hw_info.max_active_clusters = args.schedule.workers;
    arguments.hw_info.sm_count = blocks(args);
    return arguments;
  }
};

}  // namespace tc
