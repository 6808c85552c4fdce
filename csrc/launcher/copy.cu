// Strided copies. None touches a byte outside the elements that it is given.
#include <algorithm>
#include <cstring>

#include "launcher/indexing.cuh"
#include "launcher/launch.cuh"

namespace tc {

// Elements in a vector.
template <class T>
constexpr int kLanes = sizeof(uint4) / sizeof(T);

struct Axis {
  int64_t size, source_stride, target_stride;
};

// The fastest axis comes first.
struct Axes {
  int rank = 0;
  Axis axis[TC_MAX_COPY_RANK];

  int64_t count() const {
    int64_t product = 1;
    for (int i = 0; i < rank; ++i) product *= axis[i].size;
    return product;
  }

  Axis remove(int i) {
    const Axis removed = axis[i];
    std::copy(axis + i + 1, axis + rank, axis + i);
    --rank;
    return removed;
  }
};

template <class T>
struct Ends {
  const T* source;
  T* target;

  __device__ __forceinline__ Ends at(const Axes& axes, int64_t index) const {
    Ends moved = *this;
#pragma unroll 1
    for (int i = 0; i < axes.rank; ++i) {
      const int64_t coordinate = i + 1 < axes.rank ? peel(index, axes.axis[i].size) : index;
      moved.source += coordinate * axes.axis[i].source_stride;
      moved.target += coordinate * axes.axis[i].target_stride;
    }
    return moved;
  }
};

// The vector at `first` of a line of `length` elements, with zeros for what is outside the line.
template <class T>
__device__ __forceinline__ uint4 load_elements(const T* line, int64_t first, int64_t length) {
  T elements[kLanes<T>];
#pragma unroll
  for (int i = 0; i < kLanes<T>; ++i) {
    elements[i] = 0 <= first + i && first + i < length ? line[first + i] : T{};
  }
  uint4 vector;
  memcpy(&vector, elements, sizeof vector);
  return vector;
}

template <class T>
__device__ __forceinline__ void store_vector(T* line, int64_t first, int64_t length, uint4 vector) {
  if (first >= 0 && first + kLanes<T> <= length && misalignment(line + first) == 0) {
    store_aligned(line + first, vector);
  } else if (first < length) {
    T elements[kLanes<T>];
    memcpy(elements, &vector, sizeof vector);
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) {
      if (0 <= first + i && first + i < length) line[first + i] = elements[i];
    }
  }
}

// Bytes `shift` to `shift + 15` of two neighbouring vectors. Selects keep it in registers.
__device__ __forceinline__ uint4 shifted(uint4 low, uint4 high, int shift) {
  uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], shift % 4 * 8);
  return {words[0], words[1], words[2], words[3]};
}

// Rows that are contiguous at both ends, at any alignment. Each aligned vector of the target is
// cut from two aligned vectors of the source; a neighbouring thread loads the second one too.
template <class T>
struct CopyRows {
  static constexpr int kVectorsPerThread = 4;

  Ends<T> ends;
  Axes rows;
  int64_t length;
  int64_t threads_per_row;

  __device__ void operator()(int64_t item) const {
    const int64_t thread = peel(item, threads_per_row);
    const auto [source, target] = ends.at(rows, item);
    const int64_t start = thread * kLanes<T> - misalignment(target) / int{sizeof(T)};
    const int64_t step = threads_per_row * kLanes<T>;
    const int shift = misalignment(source + start);
    const int lag = shift / sizeof(T);

    uint4 low[kVectorsPerThread] = {}, high[kVectorsPerThread] = {};
    bool inside[kVectorsPerThread];
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const int64_t aligned = start + i * step - lag;
      inside[i] = aligned >= 0 && aligned + (shift ? 2 : 1) * kLanes<T> <= length;
      const auto* vectors = reinterpret_cast<const uint4*>(source + aligned);
      if (inside[i]) low[i] = vectors[0];
      if (inside[i] && shift) high[i] = vectors[1];
    }
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      if (inside[i]) store_aligned(target + start + i * step, shifted(low[i], high[i], shift));
    }
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const int64_t first = start + i * step;
      if (!inside[i] && first < length) {
        store_vector(target, first, length, load_elements(source, first, length));
      }
    }
  }
};

// The source is contiguous along `down` and the target along `across`. Square tiles pass through
// shared memory, so that both are accessed by vectors, in runs of 128 bytes or more.
template <class T>
struct Transpose {
  static constexpr int kThreads = 256;
  static constexpr int kEdge = sizeof(T) == 1 ? 128 : sizeof(T) >= 8 ? 32 : 64;
  static constexpr int kLineVectors = kEdge / kLanes<T>;
  static constexpr int kLinesAtOnce = kThreads / kLineVectors;
  static constexpr int kRounds = kEdge / kLinesAtOnce;

  // Holds the source's lines. Swizzled: a warp reads lines that are a vector's worth apart.
  struct Shared {
    uint4 lines[kEdge][kLineVectors];

    __device__ uint4& vector(int line, int index) {
      return lines[line][index ^ (line / kLanes<T> % 8)];
    }
  };

  struct Tile {
    Ends<T> ends;
    int64_t first_across, first_down;
  };

  Ends<T> ends;
  Axes batch;
  Axis across, down;

  __device__ __forceinline__ Tile locate(int64_t tile, unsigned) const {
    const int64_t first_across = peel(tile, ceil_div(across.size, kEdge)) * kEdge;
    const int64_t first_down = peel(tile, ceil_div(down.size, kEdge)) * kEdge;
    return {ends.at(batch, tile), first_across, first_down};
  }

  __device__ void gather(const Tile& tile, unsigned thread, Shared& shared) const {
    const int slot = thread % kLineVectors, first_line = thread / kLineVectors;
    const int64_t first = tile.first_down + slot * kLanes<T>;
    uint4 vectors[kRounds] = {};
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int64_t line = tile.first_across + first_line + i * kLinesAtOnce;
      if (line >= across.size || first >= down.size) continue;
      const T* source = tile.ends.source + line * across.source_stride;
      if (first + kLanes<T> <= down.size && misalignment(source) == 0) {
        vectors[i] = *reinterpret_cast<const uint4*>(source + first);
      } else {
        vectors[i] = load_elements(source, first, down.size);
      }
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      shared.vector(first_line + i * kLinesAtOnce, slot) = vectors[i];
    }
  }

  __device__ void scatter(const Tile& tile, unsigned thread, Shared& shared) const {
    const int first = thread % kLineVectors * kLanes<T>;
#pragma unroll 1
    for (int line = thread / kLineVectors; line < kEdge; line += kLinesAtOnce) {
      if (tile.first_down + line >= down.size) break;
      T elements[kLanes<T>];
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i) {
        const uint4& held = shared.vector(first + i, line / kLanes<T>);
        elements[i] = reinterpret_cast<const T*>(&held)[line % kLanes<T>];
      }
      uint4 vector;
      memcpy(&vector, elements, sizeof vector);
      T* target = tile.ends.target + (tile.first_down + line) * down.target_stride;
      store_vector(target, tile.first_across + first, across.size, vector);
    }
  }
};

template <class T>
struct CopyElements {
  Ends<T> ends;
  Axes axes;

  __device__ void operator()(int64_t item) const {
    const auto [source, target] = ends.at(axes, item);
    *target = *source;
  }
};

// In the target's order, without axes of one element, and merged where both ends allow it.
static Axes simplified(const TcCopyArgs& args) {
  Axes axes{};
  for (int i = 0; i < args.rank; ++i) {
    const Axis axis{args.sizes[i], args.source_strides[i], args.target_strides[i]};
    if (axis.size != 1) axes.axis[axes.rank++] = axis;
  }
  std::sort(axes.axis, axes.axis + axes.rank,
            [](const Axis& x, const Axis& y) { return x.target_stride < y.target_stride; });
  for (int i = axes.rank - 1; i > 0; --i) {
    Axis& inner = axes.axis[i - 1];
    if (axes.axis[i].source_stride == inner.size * inner.source_stride &&
        axes.axis[i].target_stride == inner.size * inner.target_stride) {
      inner.size *= axes.remove(i).size;
    }
  }
  return axes;
}

template <class T>
int copy_as(const TcCopyArgs& args) {
  // Along a shorter axis, vectors and tiles would be mostly empty.
  constexpr int64_t kShortestRun = 16;
  const Ends<T> ends{static_cast<const T*>(args.source), static_cast<T*>(args.target)};
  Axes axes = simplified(args);
  if (axes.count() == 0) return TC_SUCCESS;

  const Axis fastest = axes.axis[0];
  const bool target_runs = fastest.target_stride == 1 && fastest.size >= kShortestRun;
  for (int i = 0; target_runs && i < axes.rank; ++i) {
    if (axes.axis[i].source_stride != 1 || axes.axis[i].size < kShortestRun) continue;
    const Axis down = axes.remove(i);
    if (i == 0) {
      // A target row may start in the middle of a vector.
      const int64_t vectors = ceil_div(fastest.size + kLanes<T> - 1, kLanes<T>);
      const int64_t threads = ceil_div(vectors, CopyRows<T>::kVectorsPerThread);
      const CopyRows<T> work{ends, axes, fastest.size, threads};
      return launch_items(args.header, work, axes.count() * threads);
    }
    axes.remove(0);
    constexpr int kEdge = Transpose<T>::kEdge;
    const int64_t tiles = axes.count() * ceil_div(fastest.size, kEdge) * ceil_div(down.size, kEdge);
    return launch_tiles(args.header, Transpose<T>{ends, axes, fastest, down}, tiles);
  }
  return launch_items(args.header, CopyElements<T>{ends, axes}, axes.count());
}

static int copy(const TcCopyArgs& args) {
  if (args.rank < 0 || args.rank > TC_MAX_COPY_RANK) return TC_REFUSED;
  switch (args.element_bytes) {
    case 1:
      return copy_as<uint8_t>(args);
    case 2:
      return copy_as<uint16_t>(args);
    case 4:
      return copy_as<uint32_t>(args);
    case 8:
      return copy_as<uint64_t>(args);
    case 16:
      return copy_as<uint4>(args);
    default:
      return TC_REFUSED;
  }
}

}  // namespace tc

TC_DEFINE_ENTRY(copy, tc::copy)
