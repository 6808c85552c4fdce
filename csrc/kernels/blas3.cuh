// CUTLASS's rank-k, rank-2k, symmetric and triangular products.
#pragma once

#include "kernels/blas3_abi.h"
#include "kernels/cutlass_common.cuh"
#include "kernels/staged_sums.cuh"
// clang-format off: CUTLASS's headers need this order.
#include "cutlass/gemm/kernel/default_gemm_universal.h"
#include "cutlass/gemm/kernel/default_rank_k_universal.h"
#include "cutlass/gemm/kernel/default_rank_2k_universal.h"
#include "cutlass/gemm/kernel/default_symm_universal.h"
#include "cutlass/gemm/kernel/default_trmm_universal.h"
// clang-format on

namespace tc::blas3 {

namespace kernel = cutlass::gemm::kernel;
using cutlass::BlasMode, cutlass::ComplexTransform, cutlass::DiagType, cutlass::FillMode,
    cutlass::SideMode;
using cutlass::arch::OpClassSimt, cutlass::arch::OpClassTensorOp;
using cutlass::layout::RowMajor;
using Swizzle = cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>;

template <int M, int N, int K>
using Shape = cutlass::gemm::GemmShape<M, N, K>;

enum class Op { kSyrk, kSyr2k, kSymm, kTrmm };

template <class T>
struct Is {
  using Type = T;
};

// In a batch, CUTLASS's rank-2k and symm kernels move only their result. So factors move here.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreadCount)
    run(typename Kernel::Params params, int64_t a_batch_bytes, int64_t b_batch_bytes) {
  extern __shared__ __align__(16) char shared[];
  params.ptr_A = static_cast<char*>(params.ptr_A) + blockIdx.z * a_batch_bytes;
  params.ptr_B = static_cast<char*>(params.ptr_B) + blockIdx.z * b_batch_bytes;
  Kernel{}(params, *reinterpret_cast<typename Kernel::SharedStorage*>(shared));
}

template <Op kOp, class T, class LayoutA, class LayoutB, class Tile, class WarpTile,
          class Instruction, int kStages, class Math, SideMode kSide, FillMode kFill,
          DiagType kDiagonal, BlasMode kMode>
struct Product {
  using Arch = std::conditional_t<std::is_same_v<Instruction, Shape<16, 8, 4>>, cutlass::arch::Sm90,
                                  cutlass::arch::Sm80>;
  using Scaling = cutlass::epilogue::thread::LinearCombination<T, 1, T, T>;
  static constexpr auto kPlain = ComplexTransform::kNone;
  static constexpr bool kIsHermitian = kMode == BlasMode::kHermitian;
  static constexpr bool kIsRowMajor = std::is_same_v<LayoutA, RowMajor>;
  static constexpr auto kOfA = kIsHermitian && !kIsRowMajor ? ComplexTransform::kConjugate : kPlain;
  // CUTLASS's Hermitian rank updates take this one, and derive the other from the layout.
  static constexpr auto kOfB = kIsHermitian && kIsRowMajor ? ComplexTransform::kConjugate : kPlain;

  // CUTLASS has rank-k defaults for tensor cores only. This one takes a SIMT GEMM's parts.
  static auto simt_rank_k() {
    namespace parts = cutlass::epilogue::threadblock;
    using Gemm = typename kernel::DefaultGemmUniversal<
        T, LayoutA, kOfA, 1, T, LayoutB, kOfB, 1, T, RowMajor, T, OpClassSimt, Arch, Tile, WarpTile,
        Instruction, Scaling, Swizzle, kStages, Math>::GemmKernel;
    using Whole = typename Gemm::Epilogue;
    using Triangle =
        parts::PredicatedTileIteratorBlas3<typename Whole::OutputTileIterator::ThreadMap, T, kMode>;
    using Epilogue =
        parts::Epilogue<Tile, typename Whole::WarpMmaOperator, Whole::kPartitionsK, Triangle,
                        typename Whole::AccumulatorFragmentIterator,
                        typename Whole::WarpTileIterator, typename Whole::SharedLoadIterator,
                        Scaling, typename Whole::Padding>;
    return Is<kernel::RankKUniversal<typename Gemm::Mma, Epilogue, Swizzle, kFill>>{};
  }

  static auto choose() {
    if constexpr (std::is_same_v<Instruction, Shape<1, 1, 1>>) {
      return simt_rank_k();
    } else if constexpr (kOp == Op::kSyrk) {
      return Is<typename kernel::DefaultRankKUniversal<
          T, LayoutA, kOfB, 1, T, RowMajor, kFill, T, OpClassTensorOp, Arch, Tile, WarpTile,
          Instruction, Scaling, Swizzle, kStages, false, Math, kMode>::RankKkernel>{};
    } else if constexpr (kOp == Op::kSyr2k) {
      return Is<typename kernel::DefaultRank2KUniversal<
          T, LayoutA, kOfB, 1, T, LayoutA, kOfB, 1, T, RowMajor, kFill, T, OpClassTensorOp, Arch,
          Tile, WarpTile, Instruction, Scaling, Swizzle, kStages, false, Math,
          kMode>::Rank2Kkernel>{};
    } else if constexpr (kOp == Op::kSymm) {
      return Is<typename kernel::DefaultSymmUniversal<
          T, LayoutA, kSide, kFill, 1, T, LayoutB, 1, T, RowMajor, T, OpClassTensorOp, Arch, Tile,
          WarpTile, Instruction, Scaling, Swizzle, kStages, false, Math, kMode>::SymmKernel>{};
    } else {
      return Is<typename kernel::DefaultTrmmUniversal<
          T, LayoutA, kPlain, 1, T, LayoutB, kPlain, 1, kSide, kFill, kDiagonal, T, RowMajor, T,
          OpClassTensorOp, Arch, Tile, WarpTile, Instruction, Scaling, Swizzle, kStages, false,
          Math>::TrmmKernel>{};
    }
  }

  using Kernel = typename decltype(choose())::Type;

  static auto arguments_of(const TcBlas3Args& args) {
    using Real = typename cutlass::RealType<T>::Type;
    typename Kernel::Arguments arguments;
    arguments.mode = cutlass::gemm::GemmUniversalMode::kBatched;
    arguments.problem_size = {int(args.m), int(args.n), int(args.k)};
    arguments.batch_count = int(args.batch);
    arguments.epilogue = {T(Real(args.alpha)), T(Real(0))};
    arguments.ptr_A = args.a.data;
    arguments.lda = leading_stride<LayoutA>(args.a);
    if constexpr (kOp != Op::kSyrk) {
      arguments.ptr_B = args.b.data;
      arguments.ldb = leading_stride<LayoutB>(args.b);
    }
    arguments.ptr_D = args.out.data;
    arguments.ldd = args.out.row_stride;
    arguments.batch_stride_D = args.out.batch_stride;
    // A Hermitian rank-2k kernel reads its first product back through these.
    if constexpr (kOp != Op::kTrmm) {
      arguments.ptr_C = args.out.data;
      arguments.ldc = args.out.row_stride;
      arguments.batch_stride_C = args.out.batch_stride;
    }
    return arguments;
  }

  template <class NamedKernel>
  static int launch(const TcBlas3Args& args) {
    constexpr int kSharedBytes = sizeof(typename Kernel::SharedStorage);
    const cudaError_t error = cudaFuncSetAttribute(
        run<NamedKernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
    if (error != cudaSuccess) return error;
    const auto arguments = arguments_of(args);
    const auto tiles = Swizzle::get_tiled_shape(
        arguments.problem_size, {Tile::kM, Tile::kN, Tile::kK}, arguments.batch_count);
    cudaLaunchConfig_t config{};
    config.gridDim = Swizzle::get_grid_shape(tiles);
    config.blockDim = dim3(Kernel::kThreadCount);
    config.dynamicSmemBytes = kSharedBytes;
    config.stream = static_cast<cudaStream_t>(args.header.stream);
    constexpr int64_t kBytes = sizeof(T);
    return cudaLaunchKernelEx(&config, run<NamedKernel>,
                              typename Kernel::Params(arguments, tiles, int(args.k)),
                              args.a.batch_stride * kBytes, args.b.batch_stride * kBytes);
  }
};

}  // namespace tc::blas3
