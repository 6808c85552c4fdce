// Gathers rows by index.
#include "launcher/rows.cuh"
#include "launcher/warps.cuh"

namespace tc {

// Moves bits. Here sizes and strides count Words, and a thread has several of one row in flight.
template <class Word>
struct Take {
  static constexpr int kWords = 4;

  TcTakeArgs args;
  // The threads of a row.
  int64_t span;
  // Whether neighbouring threads take neighbouring rows, as a column-major result wants.
  bool goes_down;

  static int launch(const TcTakeArgs& args) {
    const int64_t span = ceil_div(args.n, kWords);
    const bool goes_down = args.out.row_stride < args.out.column_stride;
    return launch_items(args.header, Take{args, span, goes_down}, args.m * span);
  }

  __device__ void operator()(int64_t item) const {
    const int64_t fastest = peel(item, goes_down ? args.m : span);
    const int64_t row = goes_down ? fastest : item, first = goes_down ? item : fastest;
    const int64_t from = index_at(args.index, 0, row);
    const bool exists = is_row(from, args.source_rows);
    Word words[kWords] = {};
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const Place place{0, exists ? from : 0, first + i * span};
      if (exists && place.column < args.n) words[i] = *place.in<const Word>(args.source);
    }
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const Place place{0, row, first + i * span};
      if (place.column >= args.n) break;
      if constexpr (sizeof(Word) == sizeof(uint4)) {
        store_aligned(place.in<Word>(args.out), words[i]);
      } else {
        *place.in<Word>(args.out) = words[i];
      }
    }
  }
};

// Whether both matrices can be read as half as many words of twice the size.
static bool can_pair(const TcTakeArgs& args, int size) {
  const auto is_even = [&](const TcMatrix& matrix) {
    return matrix.column_stride == 1 && matrix.row_stride % 2 == 0 &&
           reinterpret_cast<uintptr_t>(matrix.data) % (2 * size) == 0;
  };
  return args.n % 2 == 0 && is_even(args.source) && is_even(args.out);
}

static int take_bits(TcTakeArgs args) {
  int size = element_bytes(args.source.dtype);
  for (; size < sizeof(uint4) && can_pair(args, size); size *= 2) {
    args.n /= 2;
    args.source.row_stride /= 2;
    args.out.row_stride /= 2;
  }
  if (size == sizeof(uint4)) return Take<uint4>::launch(args);
  if (size == sizeof(uint64_t)) return Take<uint64_t>::launch(args);
  if (size == sizeof(uint32_t)) return Take<uint32_t>::launch(args);
  return size == sizeof(uint16_t) ? Take<uint16_t>::launch(args) : Take<uint8_t>::launch(args);
}

// A warp to each row, whose dot product then needs no other's help.
template <class T>
struct TakeWeighted {
  static constexpr int kMostThreads = 128, kRows = kMostThreads / kWarp;
  static constexpr int kBlocksPerSm = 6;
  static constexpr int kStrips = Comb<T>::kStrips;

  struct Shared {};

  TcTakeArgs args;

  __device__ void operator()(unsigned block, unsigned thread, Shared&) const {
    const int64_t row = int64_t{block} * kRows + thread / kWarp;
    if (row >= args.m) return;
    const int lane = thread % kWarp;
    const int64_t from = index_at(args.index, 0, row);
    const float given = weight_at<T>(args.weights, 0, row);
    const bool exists = is_row(from, args.source_rows);
    const float weight = exists ? given : 0;
    float dot = 0;
    Comb<T> comb{lane * kStripLength, kWarp * kStripLength, args.n};
    for (; comb.column < args.n; comb.column += kStrips * comb.step) {
      Strip<T> taken[kStrips] = {}, partners[kStrips] = {};
      if (exists) comb.template load<false>(taken, args.source, from);
      if (exists && args.partners.data) comb.template load<true>(partners, args.partners, row);
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        Run<float> run;
#pragma unroll
        for (int j = 0; j < kStripLength; ++j) {
          run.values[j] = taken[i][j] * weight;
          dot += taken[i][j] * partners[i][j];
        }
        comb.store(run, args.out, row, i);
      }
    }
    if (args.dots.data == nullptr) return;
    dot = warp_sum(dot);
    if (lane == 0) *Place{0, 0, row}.in<float>(args.dots) = dot;
  }
};

static int take(const TcTakeArgs& args) {
  const int dtype = args.source.dtype;
  if (!holds_indices(args.index) || args.out.dtype != dtype) return TC_REFUSED;
  if (!args.weights.data && !args.dots.data) return take_bits(args);
  const bool can_dot = args.partners.dtype == dtype && args.dots.dtype == TC_F32;
  if (!can_weigh(args.weights, args.source) || (args.dots.data && !can_dot)) return TC_REFUSED;
  int status = TC_REFUSED;
  with_type<float>(dtype, [&](auto type) {
    using Work = TakeWeighted<decltype(type)>;
    status = launch_blocks(args.header, Work{args}, ceil_div(args.m, Work::kRows));
  });
  return status;
}

}  // namespace tc

TC_DEFINE_ENTRY(take, tc::take)
