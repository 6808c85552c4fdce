// A thread for each sum, with no shared memory, on any strides. Where groups have few channels, as
// in a depthwise convolution, the tiles of a GEMM would be nearly empty.
#pragma once

#include "kernels/conv/parts.cuh"
#include "kernels/conv/results.cuh"

namespace tc::conv {

template <class Element, int kRank, Pass kPass, class Sum>
struct DirectConv {
  using Geometry = conv::Geometry<kRank>;

  struct Kernel {
    Geometry problem;

    __device__ void operator()(int64_t item) const {
      if constexpr (kPass == kWgrad) {
        sum_pixels(item);
      } else {
        sum_taps(item);
      }
    }

    __device__ static Sum read(const TcConvTensor& tensor, int64_t offset) {
      return Sum(static_cast<const Element*>(tensor.data)[offset]);
    }

    __device__ bool is_inside(int axis, int place) const {
      return unsigned(place) < unsigned(problem.axes[axis].x_size);
    }

    // Adds the taps along `kAxis` and the axes after it, from these offsets on.
    template <int kAxis>
    __device__ void add_taps(Sum& sum, const Point& corner, int64_t in_x, int64_t in_weight) const {
      const TcConvTensor &x = problem.x, &weight = problem.weight;
      if constexpr (kAxis == 3) {
#pragma unroll 1
        for (int c = 0; c < problem.channels; ++c) {
          sum += read(x, in_x + c * x.channel) * read(weight, in_weight + c * weight.channel);
        }
      } else {
        const TcConvAxis& axis = problem.axes[kAxis];
#pragma unroll 1
        for (int t = 0; t < axis.taps; ++t) {
          const int place = corner.at[kAxis] + t * axis.dilation;
          const int tap = axis.first_tap + t * axis.tap_step;
          if (!is_inside(kAxis, place)) continue;
          add_taps<kAxis + 1>(sum, corner, in_x + place * x.spatial[kAxis],
                              in_weight + tap * weight.spatial[kAxis]);
        }
      }
    }

    __device__ void sum_taps(int64_t item) const {
      const TcConvTensor &x = problem.x, &weight = problem.weight, &y = problem.y;
      // Lanes run along whichever axis of `y` is nearer to contiguous.
      const bool along_pixels = (problem.filters > 1 ? y.channel : y.group) > y.spatial[2];
      const int count = along_pixels ? problem.pixels : problem.groups * problem.filters;
      const int inner = item % count, outer = item / count;
      const int pixel = along_pixels ? inner : outer, column = along_pixels ? outer : inner;
      const int group = column / problem.filters, filter = column % problem.filters;
      const Point corner = problem.corner(problem.pixel(pixel));
      Sum sum = 0;
      add_taps<Geometry::kFirstAxis>(sum, corner, group * x.group + corner.other * x.outer,
                                     group * weight.group + filter * weight.outer);
      const int64_t offset = group * y.group + filter * y.channel + problem.y_offset(pixel);
      store_result<Element>(problem, offset, column, sum);
    }

    __device__ void sum_pixels(int64_t item) const {
      const TcConvTensor &x = problem.x, &y = problem.y;
      const int split = item / problem.part_size(), element = item % problem.part_size();
      // Neighbouring lanes take neighbouring rows, whose channels share cache lines.
      const int rows = problem.groups * problem.filters;
      const int row = element % rows, column = element / rows, group = row / problem.filters;
      const Point tap = problem.in_window(problem.tap(column));
      const int64_t in_x = group * x.group + tap.other * x.channel + tap.spatial_offset(x);
      const int64_t in_y = group * y.group + row % problem.filters * y.channel;
      const int first = split * problem.split_steps;
      const int end = first + min(problem.split_steps, problem.pixels - first);
      Sum sum = 0;
#pragma unroll 4
      for (int pixel = first; pixel < end; ++pixel) {
        const Point corner = problem.corner(problem.pixel(pixel));
        bool inside = true;
#pragma unroll
        for (int i = Geometry::kFirstAxis; i < 3; ++i) {
          inside &= is_inside(i, corner.at[i] + tap.at[i]);
        }
        const int64_t offset = in_x + corner.other * x.outer + corner.spatial_offset(x);
        sum += (inside ? read(x, offset) : 0) * read(y, in_y + problem.y_offset(pixel));
      }
      const int64_t part = (problem.first_part + split) * problem.part_size();
      static_cast<Sum*>(problem.parts)[part + row * problem.depth + column] = sum;
    }
  };

  template <class NamedKernel>
  static int launch(const TcConvArgs& args) {
    const Geometry problem(args, 1);
    const int64_t items =
        int64_t{problem.rows(kPass)} * problem.columns(kPass) * args.groups * args.splits;
    const int error = launch_items(args.header, NamedKernel{{problem}}, items);
    if constexpr (kPass == kWgrad) {
      if (!error) return add_parts<NamedKernel, Sum, Element>(problem);
    }
    return error;
  }
};

}  // namespace tc::conv
