// A block's tile of a batch of matrices, and how it moves between global and shared memory.
//
// In shared memory the tile's axes keep the order of their strides, and a broadcast axis is held
// once. Rows or columns that are whole, aligned runs of 16 bytes are lines. Each line takes an odd
// number of runs there, so that any eight neighbours lie in different banks.
//
// A tile without gaps moves as one span, at any alignment: it lies as far off 16 bytes in shared
// memory as it does in global. Any other moves by runs if it has lines, or else by elements.
#pragma once

#include <algorithm>

#include "kernels/warp_mma.cuh"
#include "launcher/indexing.cuh"
#include "launcher/warps.cuh"

namespace tc {

// Along the batch, the rows and the columns.
struct Triple {
  int values[3];

  // Selects, since an index that is not a constant would put the values in local memory.
  __host__ __device__ int operator[](int axis) const {
    return axis == 0 ? values[0] : axis == 1 ? values[1] : values[2];
  }

  __device__ int dot(Triple other) const {
    return values[0] * other[0] + values[1] * other[1] + values[2] * other[2];
  }
};

// Exact while the index times the size is below 2^31.
struct Divisor {
  uint32_t size, reciprocal;

  static Divisor of(uint32_t size) { return {size, (1u << 31) / size + 1}; }

  __device__ __forceinline__ int divide(uint32_t index) const {
    return uint64_t{index} * reciprocal >> 31;
  }

  // Takes the fastest coordinate off a flat index.
  __device__ __forceinline__ int peel(int& index) const {
    const int rest = divide(index), coordinate = index - rest * size;
    index = rest;
    return coordinate;
  }
};

template <class T, int kThreads>
struct StagedTile {
  static constexpr int kRun = sizeof(uint4) / sizeof(T);
  static constexpr int kInFlight = 4;

  // One block's tile. Those at an edge are smaller than the shape that was placed.
  struct Part {
    T *global, *shared;
    Triple sizes;
  };

  struct Axis {
    int64_t stride;
    int index, extent, step;
  };

  T* data;
  uint64_t strides[3];
  // The strides in shared memory.
  Triple steps;
  // The axis that lines run along, or 0 if there are none.
  int line_axis;
  int offset;
  bool has_gaps;
  // For a span: the runs between those that pad its lines. All zero if none do.
  Divisor unpadded;
  // For a tile with gaps: its axes, the fastest first, and the runs or elements along two of them.
  Axis axes[3];
  Divisor counts[2];

  static StagedTile of(const TcMatrix& matrix, Triple sizes) {
    StagedTile tile{static_cast<T*>(matrix.data)};
    const int64_t strides[] = {matrix.batch_stride, matrix.row_stride, matrix.column_stride};
    for (int i = 0; i < 3; ++i) tile.strides[i] = sizes[i] > 1 ? strides[i] : 0;
    for (int i = 1; i < 3; ++i) {
      const uint64_t starts = tile.strides[0] | tile.strides[3 - i] | sizes[i] |
                              reinterpret_cast<uintptr_t>(matrix.data) / sizeof(T);
      if (tile.strides[i] == 1 && starts % kRun == 0) tile.line_axis = i;
    }
    return tile;
  }

  // With a spare run, for a span's misalignment.
  int64_t bytes(Triple shape) const {
    return (ceil_div(room(0, shape) * room(1, shape) * room(2, shape), kRun) + 1) * sizeof(uint4);
  }

  // Lays it out from this byte of shared memory on, and returns where it ends.
  int place(int start, Triple shape) {
    for (int i = 0; i < 3; ++i) axes[i] = {int64_t(strides[i]), i, strides[i] ? shape[i] : 1};
    std::sort(axes, axes + 3, [](const Axis& x, const Axis& y) {
      return std::pair(x.extent == 1, x.stride) < std::pair(y.extent == 1, y.stride);
    });
    int step = 1, elements = 1;
    for (Axis& axis : axes) {
      steps.values[axis.index] = axis.step = axis.extent > 1 ? step : 0;
      has_gaps |= axis.extent > 1 && axis.stride != elements;
      step *= room(axis.index, shape);
      elements *= axis.extent;
    }
    counts[0] = Divisor::of(axes[0].extent / (line_axis ? kRun : 1));
    counts[1] = Divisor::of(axes[1].extent);
    if (step > elements) unpadded = counts[0];
    offset = start;
    return start + bytes(shape);
  }

  __device__ __forceinline__ Part part(Triple start, Triple sizes, char* memory) const {
    T* global = data;
#pragma unroll
    for (int i = 0; i < 3; ++i) global += uint32_t(start[i]) * strides[i];
    return {global, reinterpret_cast<T*>(memory + offset + misalignment(global)), sizes};
  }

  // All that can move 16 bytes at a time. A load is only started.
  template <bool kIsLoad>
  __device__ __forceinline__ void move_runs(const Part& part, int thread) const {
    if (!has_gaps) {
      const Span span = span_of(part);
      T *global = part.global + span.head, *shared = part.shared + span.head;
#pragma unroll 1
      for (int i = thread; i < span.runs; i += kThreads) {
        move_run<kIsLoad>(global + i * kRun, shared + (i + unpadded.divide(i)) * kRun);
      }
    } else if (line_axis) {
      const Triple sizes = in_order(part.sizes);
#pragma unroll 1
      for (int i = thread; i < slots(sizes); i += kThreads) {
        const Slot slot = locate<kRun>(sizes, i);
        if (slot.is_inside) move_run<kIsLoad>(part.global + slot.global, part.shared + slot.shared);
      }
    }
  }

  // All else. The two ends of a span fall to `warp`.
  template <bool kIsLoad>
  __device__ __forceinline__ void move_elements(const Part& part, unsigned thread, int warp) const {
    if (line_axis) return;
    const T* from = kIsLoad ? part.global : part.shared;
    T* to = kIsLoad ? part.shared : part.global;
    if (has_gaps) {
      const Triple sizes = in_order(part.sizes);
#pragma unroll 1
      for (int first = thread; first < slots(sizes); first += kInFlight * kThreads) {
        Slot found[kInFlight];
        T values[kInFlight] = {};
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          found[i] = locate<1>(sizes, first + i * kThreads);
          if (found[i].is_inside) values[i] = from[kIsLoad ? found[i].global : found[i].shared];
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (found[i].is_inside) to[kIsLoad ? found[i].shared : found[i].global] = values[i];
        }
      }
    } else if (thread / kWarp == warp) {
      const Span span = span_of(part);
      const int lane = thread % kWarp, i = lane < span.head ? lane : lane + span.runs * kRun;
      if (i < span.elements) to[i] = from[i];
    }
  }

 private:
  // Its whole runs follow the `head` of elements.
  struct Span {
    int head, runs, elements;
  };

  struct Slot {
    int64_t global;
    int shared;
    bool is_inside;
  };

  int64_t room(int axis, Triple shape) const {
    if (line_axis && axis == line_axis) return int64_t{shape[axis] / kRun | 1} * kRun;
    return strides[axis] ? shape[axis] : 1;
  }

  __device__ __forceinline__ Span span_of(const Part& part) const {
    uint32_t elements = 1;
#pragma unroll
    for (int i = 0; i < 3; ++i) elements += (part.sizes[i] - 1) * uint32_t(strides[i]);
    const uint32_t past = uint32_t(misalignment(part.global)) / sizeof(T);
    const uint32_t head = std::min(elements, (kRun - past) % kRun);
    return {int(head), int((elements - head) / kRun), int(elements)};
  }

  __device__ __forceinline__ Triple in_order(Triple sizes) const {
    const auto size = [&](int i) { return std::min(sizes[axes[i].index], axes[i].extent); };
    return {size(0), size(1), size(2)};
  }

  __device__ __forceinline__ int slots(Triple sizes) const {
    return counts[0].size * counts[1].size * sizes[2];
  }

  template <int kUnit>
  __device__ __forceinline__ Slot locate(Triple sizes, int index) const {
    const uint32_t i = counts[0].peel(index) * kUnit, j = counts[1].peel(index), last = index;
    const int64_t first = kUnit > 1 ? i : i * axes[0].stride;
    return {first + j * axes[1].stride + last * axes[2].stride,
            int(i + j * axes[1].step + last * axes[2].step),
            int(i) < sizes[0] && int(j) < sizes[1] && index < sizes[2]};
  }

  template <bool kIsLoad>
  static __device__ __forceinline__ void move_run(T* global, T* shared) {
    if constexpr (kIsLoad) {
      start_copy(shared, global);
    } else {
      store_aligned(global, *reinterpret_cast<const uint4*>(shared));
    }
  }
};

}  // namespace tc
