// A convolution as a GEMM: its rows are pixels, and its depth is the taps times the channels.
#pragma once

#include "kernels/cutlass_common.cuh"
#include "cutlass/fast_math.h"
#include "kernels/conv/arguments.h"

namespace tc::conv {

enum Pass { kFprop, kDgrad, kWgrad };

__host__ __device__ constexpr int tiles_in(int size, int tile) { return (size + tile - 1) / tile; }

// A place in space, and the sample or channel that goes with it.
struct Point {
  int other;
  int at[3];

  __device__ int64_t spatial_offset(const TcConvTensor& tensor) const {
    return at[0] * tensor.spatial[0] + at[1] * tensor.spatial[1] + at[2] * tensor.spatial[2];
  }
};

template <int kRank>
struct Geometry : TcConvArgs {
  // With two spatial axes, the first of the three has a size of 1 and is left out.
  static constexpr int kFirstAxis = 3 - kRank;
  int pixels, taps;
  // A tap's channels, padded as the kernel reads them, and those of all taps.
  int pitch, depth;
  cutlass::FastDivmod by_pitch, by_size[3], by_taps[3];

  Geometry(const TcConvArgs& args, int channel_step)
      : TcConvArgs(args), pixels(args.batch), taps(1) {
    for (int i = 0; i < 3; ++i) {
      pixels *= axes[i].y_size;
      taps *= axes[i].taps;
      by_size[i] = divisor(axes[i].y_size);
      by_taps[i] = divisor(axes[i].taps);
    }
    pitch = tiles_in(channels, channel_step) * channel_step;
    depth = taps * pitch;
    by_pitch = divisor(pitch);
  }

  static cutlass::FastDivmod divisor(int size) { return cutlass::FastDivmod(size ? size : 1); }

  // A pixel's place in `y`, and its sample.
  __device__ Point pixel(int index) const {
    Point point{};
#pragma unroll
    for (int i = 2; i >= kFirstAxis; --i) index = by_size[i].divmod(point.at[i], index);
    point.other = index;
    return point;
  }

  // The corner in `x` of a pixel's window.
  __device__ Point corner(Point point) const {
#pragma unroll
    for (int i = kFirstAxis; i < 3; ++i) point.at[i] = axes[i].start + point.at[i] * axes[i].stride;
    return point;
  }

  // A tap's place in the filter, and its channel.
  __device__ Point tap(int index) const {
    Point point{};
    index = by_pitch.divmod(point.other, index);
#pragma unroll
    for (int i = 2; i > kFirstAxis; --i) index = by_taps[i].divmod(point.at[i], index);
    point.at[kFirstAxis] = index;
    return point;
  }

  __device__ Point in_window(Point tap) const {
#pragma unroll
    for (int i = kFirstAxis; i < 3; ++i) tap.at[i] *= axes[i].dilation;
    return tap;
  }

  __device__ Point in_weight(Point tap) const {
#pragma unroll
    for (int i = kFirstAxis; i < 3; ++i) {
      tap.at[i] = axes[i].first_tap + tap.at[i] * axes[i].tap_step;
    }
    return tap;
  }

  __device__ int64_t y_offset(int index) const {
    const Point point = pixel(index);
    return point.other * y.outer + point.spatial_offset(y);
  }

  // The rows and columns of the GEMM.
  __host__ __device__ int rows(Pass pass) const { return pass == kWgrad ? filters : pixels; }
  __host__ __device__ int columns(Pass pass) const { return pass == kWgrad ? depth : filters; }

  __host__ __device__ int64_t part_size() const { return int64_t{groups} * filters * depth; }
};

}  // namespace tc::conv
