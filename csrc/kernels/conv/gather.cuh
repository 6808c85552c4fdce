// Iterators that feed CUTLASS's SM80-style main loop. Unlike CUTLASS's own they take groups in
// every pass, any strides, and offsets of 64 bits.
#pragma once

#include "cutlass/array.h"
#include "kernels/conv/geometry.cuh"

namespace tc::conv {

// What a row or a column adds to an element's offset, and to its place in `x`.
struct Term {
  int64_t offset;
  int at[3];
  bool exists;
};

struct PixelsOfX {
  template <class Geometry>
  __device__ static Term term(const Geometry& problem, int index) {
    const Point p = problem.corner(problem.pixel(index));
    const int64_t offset = p.other * problem.x.outer + p.spatial_offset(problem.x);
    return {offset, {p.at[0], p.at[1], p.at[2]}, index < problem.pixels};
  }
};

struct PixelsOfY {
  template <class Geometry>
  __device__ static Term term(const Geometry& problem, int index) {
    return {problem.y_offset(index), {}, index < problem.pixels};
  }
};

// `kRun` channels are contiguous in an interleaved layout. Others have a run of 1.
template <int kRun, bool kOfWeight>
struct Taps {
  template <class Geometry>
  __device__ static Term term(const Geometry& problem, int index) {
    const Point tap = problem.tap(index);
    const Point p = kOfWeight ? problem.in_weight(tap) : problem.in_window(tap);
    const TcConvTensor& tensor = kOfWeight ? problem.weight : problem.x;
    const unsigned channel = p.other;
    const int64_t offset = channel / kRun * tensor.channel + channel % kRun;
    const bool exists = index < problem.depth && p.other < problem.channels;
    return {offset + p.spatial_offset(tensor), {p.at[0], p.at[1], p.at[2]}, exists};
  }
};

template <bool kOfWeight>
struct Filters {
  template <class Geometry>
  __device__ static Term term(const Geometry& problem, int index) {
    const int64_t stride = kOfWeight ? problem.weight.outer : problem.y.channel;
    return {index * stride, {}, index < problem.filters};
  }
};

// One operand's tiles. `Fixed` gives the terms of its M or N, and `Moving` those of its K.
template <class Geometry, class Element_, class ThreadMap_, class Fixed, class Moving,
          bool kIsKMajor, bool kIsWindow, int kTileK>
class Gather {
 public:
  using Element = Element_;
  using ThreadMap = ThreadMap_;
  using AccessType = cutlass::AlignedArray<Element, ThreadMap::kElementsPerAccess>;
  static constexpr int kAccessesPerVector = 1;

  __device__ Gather(const Geometry& problem, const TcConvTensor& tensor, int group, int first,
                    int first_k)
      : problem_(problem),
        data_(static_cast<const char*>(tensor.data) + bytes(group * tensor.group)) {
    const auto own = ThreadMap::initial_offset(threadIdx.x);
    first += kIsKMajor ? own.strided() : own.contiguous();
#pragma unroll
    for (int i = 0; i < kFixed; ++i) fixed_[i] = Fixed::term(problem, first + i * kFixedStep);
    k_ = first_k + (kIsKMajor ? own.contiguous() : own.strided()) - kTileK;
    advance();
  }

  __device__ void advance() {
    k_ += kTileK;
#pragma unroll
    for (int i = 0; i < kMoving; ++i) moving_[i] = Moving::term(problem_, k_ + i * kMovingStep);
  }

  __device__ void set_iteration_index(int index) { index_ = index; }

  __device__ void operator++() { ++index_; }

  __device__ bool valid() const {
    bool inside = fixed().exists & moving().exists;
    if constexpr (kIsWindow) {
#pragma unroll
      for (int i = Geometry::kFirstAxis; i < 3; ++i) {
        inside &= unsigned(fixed().at[i]) + moving().at[i] < unsigned(problem_.axes[i].x_size);
      }
    }
    return inside;
  }

  __device__ const AccessType* get() const {
    return reinterpret_cast<const AccessType*>(data_ + bytes(fixed().offset + moving().offset));
  }

 private:
  using Counts = typename ThreadMap::Iterations;
  using Steps = typename ThreadMap::Delta;
  static constexpr int kFixed = kIsKMajor ? Counts::kStrided : Counts::kContiguous;
  static constexpr int kMoving = Counts::kCount / kFixed;
  static constexpr int kFixedStep = kIsKMajor ? Steps::kStrided : Steps::kContiguous;
  static constexpr int kMovingStep = kIsKMajor ? Steps::kContiguous : Steps::kStrided;

  __device__ static int64_t bytes(int64_t elements) {
    return cutlass::sizeof_bits<Element>::value == 4 ? elements >> 1
                                                     : elements * int64_t{sizeof(Element)};
  }

  // The main loop is unrolled, so these indices are constants.
  __device__ const Term& fixed() const {
    return fixed_[kIsKMajor ? index_ / kMoving : index_ % kFixed];
  }
  __device__ const Term& moving() const {
    return moving_[kIsKMajor ? index_ % kMoving : index_ / kFixed];
  }

  const Geometry& problem_;
  const char* data_;
  Term fixed_[kFixed], moving_[kMoving];
  int k_, index_ = 0;
};

}  // namespace tc::conv
