// The instructions of sm_80 that a warp multiplies with. The tests run the kernels that use them
// on a CPU, through tests/support/host_cuda/kernels/warp_mma.cuh.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "cutlass/numeric_types.h"

namespace tc {

// 16 x 16 elements of 16 bits. Word q of a lane has row `lane / 4 + q % 2 * 8`, and the two columns
// from `lane % 4 * 2 + q / 2 * 8`. The columns are K.
using Fragment = uint32_t[4];

// Of 16 aligned bytes, from global to shared memory.
__device__ __forceinline__ void start_copy(void* to, const void* from) {
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address),
               "l"(__cvta_generic_to_global(from))
               : "memory");
}

__device__ __forceinline__ void wait_for_own_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Lanes 8q to 8q + 7 point at the eight lines of word q: its rows, or if transposed its columns.
template <bool kIsTransposed>
__device__ __forceinline__ void load_lines(Fragment& x, const void* line) {
  const uint32_t address = __cvta_generic_to_shared(line);
  if constexpr (kIsTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
  }
}

#define TC_MMA(type)                                                                     \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "            \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[half]), "r"(b[half + 2]))

// Adds the products of the rows of `a` with the first or the last eight rows of `b`. Sum i of a
// lane is in row `lane / 4 + i / 2 * 8` and column `lane % 4 * 2 + i % 2`.
template <class Operand>
__device__ __forceinline__ void multiply_add(float (&sums)[4], const Fragment& a, const Fragment& b,
                                             int half) {
  if constexpr (std::is_same_v<Operand, cutlass::half_t>) {
    TC_MMA("f16");
  } else {
    TC_MMA("bf16");
  }
}

#undef TC_MMA

template <class Result>
using PairBits = std::conditional_t<sizeof(Result) == 2, uint32_t, float2>;

// `x` comes first in memory.
template <class Result>
__device__ __forceinline__ PairBits<Result> rounded_pair(float x, float y) {
  PairBits<Result> bits;
  if constexpr (std::is_same_v<Result, cutlass::half_t>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(y), "f"(x));
  } else if constexpr (std::is_same_v<Result, cutlass::bfloat16_t>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(y), "f"(x));
  } else {
    bits = {x, y};
  }
  return bits;
}

}  // namespace tc
