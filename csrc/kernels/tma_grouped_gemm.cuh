// CUTLASS's grouped GEMM: out = a @ b + bias, for each group of a routing table.
// A row-major `a` makes M the ragged axis, and a column-major one K.
#pragma once

#include "kernels/group_arrays.cuh"
#include "kernels/visitors.cuh"

namespace tc {

// The workspace starts with each block's tensor maps: of `a`, of `b`, and of `out` for each of up
// to two warp groups. The groups' arrays follow.
constexpr int kWorkspacePerBlock = 512;
constexpr int kWorkspacePerGroup = 128;
constexpr int kWorkspaceAlignment = 128;

template <class Builder, class Arrays, class Accumulator>
struct TmaGroupedGemm {
  using Tile = typename Builder::BlockTile;
  using Result = typename Arrays::Result;
  // A pointer to a layout, or to an element, is how CUTLASS asks for one in each group.
  using Fusion = Apply<cutlass::plus, Result, Product, PerColumn<Tile, Result*>>;
  using Epilogue =
      typename Builder::template Epilogue<Accumulator, float, void, Result, RowMajor*, Fusion>;
  using Kernel = typename Builder::template Kernel<
      typename Arrays::A, typename Arrays::LayoutsA, typename Arrays::B, typename Arrays::LayoutsB,
      Accumulator, Epilogue, cutlass::gemm::GroupProblemShape<GroupShape>>;

  static_assert(Arrays::kBytesPerGroup <= kWorkspacePerGroup);

  template <class NamedKernel>
  static int launch(const TcGemmArgs& args) {
    auto* const workspace = static_cast<char*>(args.groups.workspace);
    if (!workspace || reinterpret_cast<uintptr_t>(workspace) % kWorkspaceAlignment ||
        args.groups.index.data || args.epilogue.c.data || !Arrays::takes(args)) {
      return TC_REFUSED;
    }
    const size_t map_bytes = size_t{kWorkspacePerBlock} * args.schedule.workers * Builder::kBlocks;
    const Arrays arrays(workspace + map_bytes, args.batch);
    const auto arguments = arguments_of(args, arrays);
    if (Kernel::get_workspace_size(arguments) > map_bytes) return TC_REFUSED;

    const auto stream = static_cast<cudaStream_t>(args.header.stream);
    fill_group_arrays<<<1, kFillThreads, 0, stream>>>(arrays, args);
    if (const cudaError_t error = cudaGetLastError()) return error;
    return Builder::template run<NamedKernel>(arguments, args);
  }

 private:
  static typename Kernel::Arguments arguments_of(const TcGemmArgs& args, const Arrays& arrays) {
    typename Kernel::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    arguments.problem_shape = {int(args.batch), arrays.shapes, /*host_problem_shapes=*/nullptr};
    arrays.hand_to(arguments.mainloop);
    arguments.epilogue.ptr_D = arrays.out;
    arguments.epilogue.dD = arrays.out_strides;

    const TcMatrix& bias = args.epilogue.bias;
    const typename PerColumn<Tile, Result*>::Arguments biases{
        bias.data ? arrays.bias : nullptr, Result(0), {{}, bias.column_stride != 0, 0}};
    arguments.epilogue.thread = {{}, biases, {}};
    set_workers<Builder>(arguments, args);
    return arguments;
  }
};

}  // namespace tc
