// Index arithmetic that the support kernels share.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "abi.h"

namespace tc {

__host__ __device__ constexpr int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }

__host__ __device__ constexpr int element_bytes(int dtype) {
  if (dtype == TC_BF16 || dtype == TC_F16) return 2;
  if (dtype == TC_F32 || dtype == TC_S32) return 4;
  if (dtype == TC_C128) return 16;
  return dtype == TC_F64 || dtype == TC_S64 || dtype == TC_C64 ? 8 : 1;
}

// Takes the fastest coordinate, of `size` values, off a flat index.
__device__ __forceinline__ int64_t peel(int64_t& index, int64_t size) {
  const int64_t rest = static_cast<uint64_t>(index) / static_cast<uint64_t>(size);
  const int64_t coordinate = index - rest * size;
  index = rest;
  return coordinate;
}

// The bytes past a 16-byte boundary, which is the width of a vector access.
__device__ __forceinline__ int misalignment(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(uint4);
}

}  // namespace tc
