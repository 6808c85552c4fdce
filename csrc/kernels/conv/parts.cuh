// Adds up the parts of a weight gradient in a fixed order, into a weight of any strides.
#pragma once

#include "kernels/conv/geometry.cuh"
#include "launcher/launch.cuh"

namespace tc::conv {

// `Name` gives each instance a kernel of its own, since a pack may hold several architectures.
template <class Name, class Sum, class Result, class Geometry>
struct AddParts {
  Geometry problem;

  __device__ void operator()(int64_t item) const {
    // A part has fewer than 2^31 elements.
    const unsigned index = item, row = index / problem.depth;
    const Point tap = problem.tap(index % problem.depth);
    if (tap.other >= problem.channels) return;
    const Sum* first = static_cast<const Sum*>(problem.parts) + item;
    Sum total = 0;
#pragma unroll 8
    for (int part = 0; part < problem.summed_parts; ++part) {
      total += first[part * problem.part_size()];
    }
    const TcConvTensor& out = problem.weight;
    const int64_t offset = row / problem.filters * out.group + row % problem.filters * out.outer +
                           tap.spatial_offset(out) + tap.other * out.channel;
    static_cast<Result*>(out.data)[offset] = Result(total);
  }
};

template <class Name, class Sum, class Result, class Geometry>
int add_parts(const Geometry& problem) {
  const int64_t items = problem.summed_parts ? problem.part_size() : 0;
  return launch_items(problem.header, AddParts<Name, Sum, Result, Geometry>{problem}, items);
}

}  // namespace tc::conv
