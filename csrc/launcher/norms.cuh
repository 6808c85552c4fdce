// A norm's arithmetic, for a team of threads that holds a row, and the sums of its weight's
// gradient. TcNorm has the formula.
#pragma once

#include <algorithm>

#include "launcher/held.cuh"
#include "launcher/support_abi.h"
#include "launcher/warps.cuh"

namespace tc {

// Sums and maxima across a team of at most a warp. Every lane of the warp must take part.
struct WarpTeam {
  int threads;

  template <int kCount>
  __device__ __forceinline__ void sum(float (&values)[kCount]) const {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance >= threads) continue;
#pragma unroll
      for (float& x : values) x += __shfl_xor_sync(~0u, x, distance);
    }
  }

  __device__ __forceinline__ Magnitude largest(Magnitude x) const {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance >= threads) continue;
      x = larger(x, bit_cast<Magnitude>(__shfl_xor_sync(~0u, bit_cast<float>(x), distance)));
    }
    return x;
  }
};

// Likewise for a team of any size. Every thread of the block must take part.
struct BlockTeam {
  // Sums take turns with two buffers, so that each needs only one barrier.
  using Shared = float[2][3][TC_NORM_THREADS / kWarp];

  int threads;
  unsigned thread, first_warp;
  Shared& shared;
  int turn = 0;

  template <int kCount>
  __device__ __forceinline__ void sum(float (&values)[kCount]) {
    WarpTeam{threads}.sum(values);
    if (threads <= kWarp) return;
    turn ^= 1;
    const int lane = thread % kWarp;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (lane == 0) shared[turn][i][thread / kWarp] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = warp_sum(lane * kWarp < threads ? shared[turn][i][first_warp + lane] : 0);
    }
  }

  __device__ __forceinline__ Magnitude largest(Magnitude x) {
    if (threads <= kWarp) return WarpTeam{threads}.largest(x);
    turn ^= 1;
    const int lane = thread % kWarp;
    x = Largest::of_warp(x);
    if (lane == 0) shared[turn][0][thread / kWarp] = bit_cast<float>(x);
    __syncthreads();
    const bool has_warp = lane * kWarp < threads;
    return Largest::of_warp(has_warp ? bit_cast<Magnitude>(shared[turn][0][first_warp + lane]) : 0);
  }
};

// TcNorm's scalars, as a kernel wants them.
struct NormScalars {
  float eps, offset, width, share;

  static NormScalars of(const TcNorm& norm, int64_t n) {
    return {static_cast<float>(norm.eps), static_cast<float>(norm.offset), 1.f * n, 1.f / n};
  }
};

// Whether it is an RMSNorm with no bias. Instances for those have a third fewer instructions.
inline bool is_lean(const TcNorm& norm) {
  return !norm.centers && !norm.bias.data && !norm.grad_bias.data;
}

// Strip i of offset + weight.
template <class T, class Columns>
__device__ __forceinline__ Floats read_scales(const TcNorm& norm, const NormScalars& scalars,
                                              const Columns& columns, int i) {
  if (norm.weight.data == nullptr) return {{1, 1, 1, 1, 1, 1, 1, 1}};
  Floats scales = read_cached<T>(norm.weight, 0, columns.column(i), columns.length(i));
#pragma unroll
  for (float& each : scales.values) each += scalars.offset;
  return scales;
}

// A thread's part of one row. `Columns` has `column(i)` and `length(i)` for each strip.
// Backward it works out the mean and the variance again, which costs less than to store them.
// Each fused multiply-add is spelled out, so that all instances round alike.
template <class T, bool kIsLean, class Columns>
struct RowNorm {
  static constexpr int kStrips = Columns::kStrips;

  const TcNorm& norm;
  const NormScalars& scalars;
  const Columns& columns;
  const Held<T> (&x)[kStrips];
  float mean = 0, factor = 0;
  // Backward, with inner = grad * scales: dx = factor * (inner - level - slope * z).
  float level = 0, slope = 0;

  template <class Team>
  __device__ __forceinline__ void measure(Team& team) {
    center(team);
    float sums[1] = {};
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      if (columns.length(i) <= 0) continue;
#pragma unroll
      for (int j = 0; j < kStripLength; ++j) sums[0] = fmaf(z(i, j), z(i, j), sums[0]);
    }
    team.sum(sums);
    factor = rsqrtf(fmaf(sums[0], scalars.share, scalars.eps));
  }

  __device__ __forceinline__ Floats result(int i, const Floats& scales) const {
    Floats y = {};
    if (!kIsLean && norm.bias.data) {
      y = read_cached<T>(norm.bias, 0, columns.column(i), columns.length(i));
    }
#pragma unroll
    for (int j = 0; j < kStripLength; ++j) {
      y.values[j] = fmaf(z(i, j) * factor, scales.values[j], y.values[j]);
    }
    return y;
  }

  // `grad(i)` gives a strip of the result's gradient.
  template <class Team, class Grad, class Scales>
  __device__ __forceinline__ void measure(Team& team, Grad grad, Scales scales_of) {
    center(team);
    float sums[kIsLean ? 2 : 3] = {};
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      if (columns.length(i) <= 0) continue;
      const Floats given = grad(i), scales = scales_of(i);
#pragma unroll
      for (int j = 0; j < kStripLength; ++j) {
        sums[0] = fmaf(z(i, j), z(i, j), sums[0]);
        sums[1] = fmaf(given.values[j] * scales.values[j], z(i, j), sums[1]);
        if constexpr (!kIsLean) sums[2] = fmaf(given.values[j], scales.values[j], sums[2]);
      }
    }
    team.sum(sums);
    factor = rsqrtf(fmaf(sums[0], scalars.share, scalars.eps));
    slope = sums[1] * scalars.share * factor * factor;
    if constexpr (!kIsLean) level = norm.centers ? sums[2] * scalars.share : 0;
  }

  // Returns dx + added, and adds to the gradients of the weight and the bias.
  template <class Sums>
  __device__ __forceinline__ Floats gradient(int i, const Floats& grad, const Floats& scales,
                                             Floats added, Sums& sums) const {
#pragma unroll
    for (int j = 0; j < kStripLength; ++j) {
      const float given = grad.values[j], inner = fmaf(given, scales.values[j], -level);
      added.values[j] = fmaf(factor, fmaf(-slope, z(i, j), inner), added.values[j]);
      sums.of_weight[i].values[j] = fmaf(given, z(i, j) * factor, sums.of_weight[i].values[j]);
      if (!kIsLean) sums.of_bias[i].values[j] += given;
    }
    return added;
  }

 private:
  template <class Team>
  __device__ __forceinline__ void center(Team& team) {
    if (kIsLean || !norm.centers) return;
    float sums[1] = {};
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
#pragma unroll
      for (int j = 0; j < kStripLength; ++j) sums[0] += x[i][j];
    }
    team.sum(sums);
    // A product with `share` would not give a constant row its own value.
    mean = sums[0] / scalars.width;
  }

  __device__ __forceinline__ float z(int i, int j) const {
    return std::is_same_v<T, Strided> && j >= columns.length(i) ? 0 : x[i][j] - mean;
  }
};

// The strips of a thread whose team takes a row's in turn.
template <int kCount>
struct TeamColumns {
  static constexpr int kStrips = kCount;

  int first, step, n;

  __device__ __forceinline__ int column(int i) const { return first + i * step; }
  __device__ __forceinline__ int length(int i) const { return strip_length(n - column(i)); }
};

inline bool covers(const TcTeams& teams, int64_t rows, int64_t n) {
  const int threads = teams.teams * teams.threads;
  return rows <= INT32_MAX && n <= teams.threads * TC_NORM_ELEMENTS && threads % kWarp == 0 &&
         threads <= TC_NORM_THREADS;
}

// What a thread has summed of the gradients of the weight and the bias.
template <int kStrips, bool kIsLean>
struct VectorSums {
  Floats of_weight[kStrips] = {}, of_bias[kStrips] = {};

  // Adds up the block's teams, in order, into its rows of the partials.
  template <class Columns, int kThreads>
  __device__ __forceinline__ void store(const TcNorm& norm, const Columns& columns, int n,
                                        int64_t block, int64_t blocks, int thread, int threads,
                                        int teams, float (&shared)[kStripLength][kThreads]) const {
    const int lane = thread % threads;
    float* row = static_cast<float*>(norm.partials) + block * n;
    const auto store_one = [&](const Floats(&sums)[kStrips]) {
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
#pragma unroll
        for (int j = 0; j < kStripLength; ++j) shared[j][thread] = sums[i].values[j];
        __syncthreads();
#pragma unroll 1
        for (int j = thread / threads; j < columns.length(i); j += teams) {
          float sum = 0;
#pragma unroll 1
          for (int team = 0; team < teams; ++team) sum += shared[j][team * threads + lane];
          row[columns.column(i) + j] = sum;
        }
        __syncthreads();
      }
      row += blocks * n;
    };
    if (norm.grad_weight.data) store_one(of_weight);
    if (!kIsLean && norm.grad_bias.data) store_one(of_bias);
  }
};

// Adds up the partials of up to two norms, in an order that only their numbers set.
struct SumPartials {
  static constexpr int kMostThreads = 512, kBlocksPerSm = 4;
  static constexpr int kColumns = 8, kMostWarps = kMostThreads / kWarp;
  // A warp takes this many rows, unless that would need more warps.
  static constexpr int kWarpRows = 32;

  struct Shared {
    float of_warp[kMostWarps][kColumns];
  };
  struct Vector {
    const float* partials;
    int64_t rows;
    void* out;
    int dtype;
  };

  int n, count = 0, warps = 1;
  Vector vectors[4] = {};

  void add(const TcNorm& norm, int64_t blocks) {
    const auto* partials = static_cast<const float*>(norm.partials);
    for (const TcMatrix& out : {norm.grad_weight, norm.grad_bias}) {
      if (out.data == nullptr) continue;
      vectors[count++] = {partials, blocks, out.data, out.dtype};
      partials += blocks * n;
      warps = std::clamp<int64_t>(ceil_div(blocks, kWarpRows), warps, kMostWarps);
    }
  }

  int launch(const TcHeader& header) const {
    return launch_blocks(header, *this, count * ceil_div(n, kColumns), warps * kWarp);
  }

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    const Vector& vector = vectors[block % count];
    const int column = block / count * kColumns + thread % kColumns;
    const int step = warps * kWarp / kColumns;
    float sum = 0;
#pragma unroll 8
    for (int64_t row = thread / kColumns; column < n && row < vector.rows; row += step) {
      sum += vector.partials[row * n + column];
    }
#pragma unroll
    for (int distance = kColumns; distance < kWarp; distance *= 2) {
      sum += __shfl_xor_sync(~0u, sum, distance);
    }
    if (thread % kWarp < kColumns) shared.of_warp[thread / kWarp][thread % kWarp] = sum;
    __syncthreads();
    if (thread >= kColumns || column >= n) return;
    for (int warp = 1; warp < warps; ++warp) sum += shared.of_warp[warp][thread];
    with_type<float>(vector.dtype, [&](auto type) {
      static_cast<decltype(type)*>(vector.out)[column] = static_cast<decltype(type)>(sum);
    });
  }
};

}  // namespace tc
