// CUTLASS's MX and NVFP4 GEMM, whose scales the tensor cores apply:
// out = global_scale * (a * scales.a) @ (b * scales.b) + bias.
#pragma once

#include <limits>

#include "kernels/sm100_common.cuh"
#include "kernels/visitors.cuh"

namespace tc {

template <class OneSm, class TwoSms>
struct MicroscaledLoop : Sm100Loop<OneSm, TwoSms> {
  using OpClass = cutlass::arch::OpClassBlockScaledTensorOp;
};

// The formats. With a scale's type, the main loop's tag sets the size of a block.
struct MXFP8 : MicroscaledLoop<cutlass::gemm::KernelTmaWarpSpecialized1SmMxf8f6f4Sm100,
                               cutlass::gemm::KernelTmaWarpSpecialized2SmMxf8f6f4Sm100> {
  using Scale = cutlass::float_ue8m0_t;
};

struct MXFP4 : MicroscaledLoop<cutlass::gemm::KernelTmaWarpSpecialized1SmMxf4Sm100,
                               cutlass::gemm::KernelTmaWarpSpecialized2SmMxf4Sm100> {
  using Scale = cutlass::float_ue8m0_t;
};

struct NVFP4 : MicroscaledLoop<cutlass::gemm::KernelTmaWarpSpecialized1SmNvf4Sm100,
                               cutlass::gemm::KernelTmaWarpSpecialized2SmNvf4Sm100> {
  using Scale = cutlass::float_ue4m3_t;
};

template <class A, class B, class Result, class Format, int BlockK, class Tile, class Cluster,
          class Schedule, int Stages>
struct Sm100MicroscaledGemm {
  using Builder = Sm100Builder<Tile, Cluster, Schedule, Stages, Format>;
  using BlockTile = typename Builder::BlockTile;
  using Scale = typename Format::Scale;
  using GlobalScale = cutlass::epilogue::fusion::Sm90ScalarBroadcast<float>;
  using Fusion = Apply<cutlass::homogeneous_multiply_add, Result, GlobalScale, Product,
                       PerColumn<BlockTile, Result>>;
  using Epilogue =
      typename Builder::template Epilogue<float, float, void, Result, RowMajor, Fusion>;
  using Kernel = typename Builder::template Kernel<cute::tuple<A, Scale>, RowMajor,
                                                   cute::tuple<B, Scale>, ColumnMajor, float,
                                                   Epilogue>;
  using Atoms = typename Kernel::CollectiveMainloop::Sm1xxBlkScaledConfig;
  static_assert(Atoms::SFVecSize == BlockK);

  static constexpr int kPerByte = 8 / cutlass::sizeof_bits<A>::value;

  // Our sizes count bytes of FP4, and CUTLASS's count its elements.
  static TcGemmArgs in_elements(TcGemmArgs args) {
    args.k *= kPerByte;
    args.a.row_stride *= kPerByte, args.a.batch_stride *= kPerByte;
    args.b.column_stride *= kPerByte, args.b.batch_stride *= kPerByte;
    return args;
  }

  // TMA loads the scales, and CUTLASS lays them out with 32 bits.
  static bool takes(const TcMatrix& scales, int64_t rows, const TcGemmArgs& args) {
    constexpr int64_t kAtomRows = 128, kAtomK = 4 * BlockK;
    constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
    const int64_t k = cute::round_up(args.k, kAtomK);
    return scales.data && reinterpret_cast<uintptr_t>(scales.data) % 16 == 0 && k <= kMost &&
           cute::round_up(rows, kAtomRows) * (k / BlockK) <= kMost / args.batch;
  }

  template <class NamedKernel>
  static int launch(const TcGemmArgs& in_bytes) {
    const TcGemmArgs args = in_elements(in_bytes);
    const TcScales& scales = args.scales;
    if (!takes(scales.a, args.m, args) || !takes(scales.b, args.n, args)) return TC_REFUSED;

    auto arguments = dense_arguments<Builder, Kernel>(args);
    auto& mainloop = arguments.mainloop;
    mainloop.ptr_SFA = static_cast<const Scale*>(scales.a.data);
    mainloop.ptr_SFB = static_cast<const Scale*>(scales.b.data);
    mainloop.layout_SFA = Atoms::tile_atom_to_shape_SFA(arguments.problem_shape);
    mainloop.layout_SFB = Atoms::tile_atom_to_shape_SFB(arguments.problem_shape);
    // The value stands in for a null pointer.
    const GlobalScale::Arguments global{{1.0f}, {static_cast<float*>(args.global_scale.data)}};
    arguments.epilogue.thread = {global, {}, per_column<BlockTile, Result>(args.epilogue.bias), {}};
    return Builder::template run<NamedKernel>(arguments, args);
  }
};

}  // namespace tc
