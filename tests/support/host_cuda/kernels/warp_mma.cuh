// Stands in for csrc/kernels/warp_mma.cuh, with the layouts that the PTX manual gives.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "cutlass/numeric_types.h"
#include "launcher/launch.cuh"

namespace tc {

using Fragment = uint32_t[4];

inline void require_alignment(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16) __builtin_trap();
}

inline void start_copy(void* to, const void* from) {
  require_alignment(to);
  require_alignment(from);
  std::memcpy(to, from, 16);
}

inline void wait_for_own_copies() {}

// What each lane of the warp brings. It holds until this lane next meets the others.
template <class T>
const T* gathered(const T& own) {
  static T brought[32], all[32];
  Fibers& fibers = Fibers::get();
  brought[fibers.lane()] = own;
  fibers.meet(0, 32);
  if (fibers.lane() == 0) std::copy(brought, brought + 32, all);  // Lane 0 goes on first.
  return all;
}

template <bool kIsTransposed>
void load_lines(Fragment& x, const void* line) {
  require_alignment(line);
  const auto* lines = gathered(static_cast<const uint16_t*>(line));
  const int row = Fibers::get().lane() / 4, column = Fibers::get().lane() % 4 * 2;
  for (int q = 0; q < 4; ++q) {
    const auto at = [&](int j) -> uint32_t {
      return kIsTransposed ? lines[8 * q + j][row] : lines[8 * q + row][j];
    };
    x[q] = at(column) | at(column + 1) << 16;
  }
}

template <class Operand>
void multiply_add(float (&sums)[4], const Fragment& a, const Fragment& b, int half) {
  struct Words {
    uint32_t a[4], b[2];
  };
  const Words* lanes = gathered(Words{{a[0], a[1], a[2], a[3]}, {b[half], b[half + 2]}});
  const int lane = Fibers::get().lane();
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) {
      const auto value = [&](uint32_t word) { return float(Operand::bitcast(word >> k % 2 * 16)); };
      const int column = lane % 4 * 2 + i % 2, holder = k % 8 / 2;
      sums[i] += value(lanes[lane / 4 * 4 + holder].a[i / 2 + k / 8 * 2]) *
                 value(lanes[column * 4 + holder].b[k / 8]);
    }
  }
}

template <class Result>
using PairBits = std::conditional_t<sizeof(Result) == 2, uint32_t, float2>;

template <class Result>
PairBits<Result> rounded_pair(float x, float y) {
  const Result values[] = {Result(x), Result(y)};
  PairBits<Result> bits;
  std::memcpy(&bits, values, sizeof bits);
  return bits;
}

}  // namespace tc
