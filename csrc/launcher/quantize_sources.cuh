// What the operands of FP8 training are made of. A source reads up to three matrices, and gives a
// thread its strips of each output, rounded to their type. What lies outside them is zero.
#pragma once

#include "launcher/fast_activations.cuh"
#include "launcher/rounding.cuh"
#include "launcher/support_abi.h"

namespace tc {

// Where a thread's first strip starts, and how many rows and columns further each next one does.
struct StripPlaces {
  int64_t row, column;
  int down, along;

  template <class T>
  __device__ __forceinline__ T* first(const TcMatrix& matrix) const {
    return static_cast<T*>(matrix.data) + row * matrix.row_stride + column * matrix.column_stride;
  }

  __device__ __forceinline__ int64_t step(const TcMatrix& matrix) const {
    return down * matrix.row_stride + along * matrix.column_stride;
  }

  template <bool kIsLastRead, class T, int kCount, class Length>
  __device__ __forceinline__ void load(Strip<T> (&strips)[kCount], const TcMatrix& matrix,
                                       Length length) const {
    load_strips<kIsLastRead>(strips, first<const T>(matrix), step(matrix), matrix.column_stride,
                             length);
  }

  // Unless the matrix is absent.
  template <class T, int kCount, class Length>
  __device__ __forceinline__ void store(const Strip<T> (&strips)[kCount], const TcMatrix& matrix,
                                        Length length) const {
    if (matrix.data) store_strips(strips, first<T>(matrix), step(matrix), length);
  }
};

template <class T>
struct StackSource {
  using Element = T;
  static constexpr int kInputs = 1, kOutputs = 1;
  static constexpr bool kComputes = false;

  template <bool kIsLastRead, int kCount, class Length>
  static __device__ __forceinline__ void load(const TcOperandsArgs& args, StripPlaces places,
                                              Length length, Strip<T> (&outputs)[1][kCount]) {
    const int part = part_at(args, places.row, places.column);
    const int64_t last_row = places.row + (kCount - 1) * places.down;
    const int64_t last_column = places.column + (kCount - 1) * places.along + kStripLength - 1;
    if (part == part_at(args, last_row, last_column)) {
      return within(args, part, places).template load<kIsLastRead>(outputs[0], args.matrices[part],
                                                                   length);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      outputs[0][i] =
          gather(args, places.row + i * places.down, places.column + i * places.along, length(i));
    }
  }

 private:
  static __device__ __forceinline__ int part_at(const TcOperandsArgs& args, int64_t row,
                                                int64_t column) {
    const int64_t place = args.source == TC_STACKED_ROWS ? row : column;
    return (place >= args.ends[0]) + (place >= args.ends[1]);
  }

  static __device__ __forceinline__ StripPlaces within(const TcOperandsArgs& args, int part,
                                                       StripPlaces places) {
    const int64_t start = part ? args.ends[part - 1] : 0;
    const bool is_by_rows = args.source == TC_STACKED_ROWS;
    places.row -= is_by_rows ? start : 0;
    places.column -= is_by_rows ? 0 : start;
    return places;
  }

  // For a thread whose strips lie in several matrices.
  static __device__ __noinline__ Strip<T> gather(const TcOperandsArgs& args, int64_t row,
                                                 int64_t column, int length) {
    T elements[kStripLength] = {};
#pragma unroll 1
    for (int i = 0; i < kStripLength && i < length; ++i) {
      const int part = part_at(args, row, column + i);
      elements[i] = *within(args, part, {row, column + i}).template first<T>(args.matrices[part]);
    }
    Strip<T> strip;
    memcpy(&strip, elements, sizeof strip);
    return strip;
  }
};

// A word of FP32 has only the first.
template <class T>
__device__ __forceinline__ Word<T> word_of(float first, float second) {
  if constexpr (sizeof(T) == sizeof(float)) return {bit_cast<uint32_t>(first)};
  if constexpr (std::is_same_v<T, __half>) {
    return {bit_cast<uint32_t>(__floats2half2_rn(first, second))};
  }
  return {bit_cast<uint32_t>(__floats2bfloat162_rn(first, second))};
}

// Repeats the last step of RowNorm, so it gives the norm's own bits. Its strips are a patch.
template <class T, class Stream>
struct NormSource {
  using Element = T;
  static constexpr int kInputs = sizeof(Stream) == sizeof(T) ? 2 : 3, kOutputs = 1;
  static constexpr bool kComputes = true;

  template <bool kIsLastRead, int kCount, class Length>
  static __device__ __forceinline__ void load(const TcOperandsArgs& args, StripPlaces places,
                                              Length length, Strip<T> (&outputs)[1][kCount]) {
    const TcMatrix& statistics = args.matrices[2];
    Strip<Stream> x[kCount];
    Strip<float> vectors[2];
    places.load<kIsLastRead>(x, args.matrices[0], length);
    StripPlaces{0, places.column, 1, 0}.load<false>(vectors, args.matrices[1],
                                                    [&](int) { return length(0); });
    const float* of_row = StripPlaces{places.row, 0}.first<float>(statistics);
#pragma unroll
    for (int i = 0; i < kCount; ++i, of_row += statistics.row_stride) {
      outputs[0][i] = {};
      if (length(i) <= 0) continue;
      const float mean = of_row[0], factor = of_row[statistics.column_stride];
      const auto y = [&](int j) {
        return fmaf((x[i][j] - mean) * factor, vectors[0][j], vectors[1][j]);
      };
#pragma unroll
      for (int w = 0; w < Strip<T>::kWords; ++w) {
        outputs[0][i].words[w] = word_of<T>(y(2 * w), y(2 * w + 1));
      }
    }
  }
};

// Forward it gives the hidden values. Backward, the gradients of gate and up come before them.
template <class T, bool kIsBackward>
struct GateSource {
  using Element = T;
  static constexpr int kInputs = 2 + kIsBackward, kOutputs = kIsBackward ? 3 : 1;
  static constexpr bool kComputes = true;

  template <bool kIsLastRead, int kCount, class Length>
  static __device__ __forceinline__ void load(const TcOperandsArgs& args, StripPlaces places,
                                              Length length,
                                              Strip<T> (&outputs)[kOutputs][kCount]) {
    Strip<T> gate[kCount], up[kCount], grad[kCount] = {};
    places.load<kIsLastRead>(gate, args.matrices[0], length);
    if (args.matrices[1].data) {
      places.load<kIsLastRead>(up, args.matrices[1], length);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
#pragma unroll
        for (Word<T>& word : up[i].words) word = word_of<T>(1, 1);
      }
    }
    if constexpr (kIsBackward) places.load<kIsLastRead>(grad, args.matrices[2], length);

    const auto for_each_piece = [&](auto compute) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
#pragma unroll
        for (int w = 0; w < Strip<T>::kWords; w += kPieceWords) {
          const Computed computed = compute(piece(gate[i], w), piece(up[i], w), piece(grad[i], w));
#pragma unroll
          for (int o = 0; o < kOutputs; ++o) {
            memcpy(&outputs[o][i].words[w], &computed.pieces[o], sizeof(Piece));
          }
        }
      }
    };
    // Only the commonest case is unrolled. All others share one copy of their code, behind a call.
    if (!kIsWide && args.activation == kSilu) {
      for_each_piece([](auto... pieces) { return compute<kSilu>(pieces...); });
    } else {
      for_each_piece([&](auto... pieces) { return compute_any(args.activation, pieces...); });
    }
  }

 private:
  static constexpr bool kIsWide = sizeof(T) == sizeof(float);
  // A call computes so much of a strip. With more, its registers would push patches out of theirs.
  static constexpr int kPieceWords = kIsWide ? Strip<T>::kWords : 2;

  struct Piece {
    Word<T> words[kPieceWords];
  };

  struct Computed {
    Piece pieces[kOutputs];
  };

  static __device__ __forceinline__ Piece piece(const Strip<T>& strip, int first_word) {
    Piece piece;
    memcpy(&piece, &strip.words[first_word], sizeof piece);
    return piece;
  }

  template <int kCode>
  static __device__ __forceinline__ Computed compute(Piece gate, Piece up, Piece grad) {
    Computed computed;
#pragma unroll
    for (int w = 0; w < kPieceWords; ++w) {
      float hidden[2] = {}, of_gate[2] = {}, of_up[2] = {};
#pragma unroll
      for (int i = 0; i < Word<T>::kLength; ++i) {
        const float factor = up.words[w][i], flow = grad.words[w][i];
        const Activated active = activated<kCode, kIsWide>(gate.words[w][i], flow * factor);
        hidden[i] = active.value * factor;
        of_gate[i] = active.gradient;
        of_up[i] = flow * active.value;
      }
      computed.pieces[kOutputs - 1].words[w] = word_of<T>(hidden[0], hidden[1]);
      if constexpr (kIsBackward) {
        computed.pieces[0].words[w] = word_of<T>(of_gate[0], of_gate[1]);
        computed.pieces[1].words[w] = word_of<T>(of_up[0], of_up[1]);
      }
    }
    return computed;
  }

  static __device__ __noinline__ Computed compute_any(int code, Piece gate, Piece up, Piece grad) {
    if (code == kGeluTanh) return compute<kGeluTanh>(gate, up, grad);
    if (code == kGelu) return compute<kGelu>(gate, up, grad);
    if (code == kRelu2) return compute<kRelu2>(gate, up, grad);
    if (code == TC_RELU) return compute<TC_RELU>(gate, up, grad);
    if (kIsWide && code == kSilu) return compute<kSilu>(gate, up, grad);
    return compute<kQuickGelu>(gate, up, grad);
  }
};

}  // namespace tc
