// Strips of the kernels that compute on whole rows, and the choice of a kernel for their types.
//
// A kernel's type T is bf16 or fp16 where all its rows are. Its other two instances
// keep a strip in eight registers, and branch on each matrix's dtype.
#pragma once

#include <initializer_list>

#include "launcher/runs.cuh"
#include "launcher/strips.cuh"

namespace tc {

// Any dtypes, in whole and aligned strips.
struct Mixed {};
// Any dtypes, strides and widths, an element at a time.
struct Strided {};

using Floats = Run<float>;
static_assert(Floats::kLength == kStripLength);

template <class T>
constexpr bool kIsNarrow = sizeof(T) == 2;

// `dtype` and `stride` count only where T leaves them open.
template <class T>
struct Row {
  char* first;
  int64_t stride;
  int dtype;

  static __device__ __forceinline__ Row of(const TcMatrix& matrix, int64_t start) {
    Row row = Row{static_cast<char*>(matrix.data), matrix.column_stride, matrix.dtype} + start;
#ifdef __CUDA_ARCH__
    // Otherwise the compiler works the address out anew for each strip.
    asm("" : "+l"(row.first));
#endif
    return row;
  }

  __device__ __forceinline__ bool is_fp32() const { return !kIsNarrow<T> && dtype == TC_F32; }

  __device__ __forceinline__ Row operator+(int64_t elements) const {
    return {first + elements * (is_fp32() ? 4 : 2), stride, dtype};
  }

  // Asks for a strip to be brought into L2, which takes no register.
  __device__ __forceinline__ void prefetch(unsigned column, int length) const {
    if (!std::is_same_v<T, Strided> && length > 0) prefetch_to_l2((*this + column).first);
  }
};

// The steps are `load`, `settle` and then `[]`, or `pack` and then `store`. Loading waits for
// nothing, so that a thread can have many strips in flight. A length is at most kStripLength.
template <class T>
struct Held {
  using Element = std::conditional_t<kIsNarrow<T>, T, float>;

  Strip<Element> strip;

  // What is missing reads as zero.
  template <bool kIsLastRead>
  __device__ __forceinline__ void load(const Row<T>& row, unsigned column, int length) {
    strip = {};
    if (length <= 0) return;
    by_size(row, [&](const auto* first) {
      if constexpr (std::is_same_v<T, Strided>) {
        const auto gathered = gather_strip(first + column * row.stride, row.stride, length);
        memcpy(&strip, &gathered, sizeof gathered);
      } else {
        uint4 vectors[sizeof *first / 2];
#pragma unroll
        for (int v = 0; v < sizeof *first / 2; ++v) {
          const uint4* vector = reinterpret_cast<const uint4*>(first + column) + v;
          vectors[v] = kIsLastRead ? load_last(vector) : *vector;
        }
        memcpy(&strip, vectors, sizeof vectors);
      }
    });
  }

  __device__ __forceinline__ void settle(int dtype) {
    if constexpr (!kIsNarrow<T>) {
      if (dtype == TC_BF16) widen<__nv_bfloat16>();
      if (dtype == TC_F16) widen<__half>();
    }
  }

  __device__ __forceinline__ float operator[](int i) const { return strip[i]; }

  // Makes the compiler unpack it again, and not keep it in twice the registers.
  __device__ __forceinline__ void keep_packed() {
#ifdef __CUDA_ARCH__
#pragma unroll
    for (auto& word : strip.words) asm volatile("" : "+r"(word.bits));
#endif
  }

  // Of a strip that has not settled.
  __device__ __forceinline__ Floats floats(int dtype) const {
    Held settled = *this;
    settled.settle(dtype);
    Floats result;
#pragma unroll
    for (int i = 0; i < kStripLength; ++i) result.values[i] = settled[i];
    return result;
  }

  __device__ __forceinline__ void pack(const Floats& floats, int dtype) {
    if constexpr (kIsNarrow<T>) {
      narrow<T>(floats);
    } else {
      memcpy(&strip, &floats, sizeof strip);
      if (dtype == TC_BF16) narrow<__nv_bfloat16>(floats);
      if (dtype == TC_F16) narrow<__half>(floats);
    }
  }

  // `row` has a stride of 1.
  __device__ __forceinline__ void store(const Row<T>& row, unsigned column, int length) const {
    if (length <= 0) return;
    by_size(row, [&](auto* first) {
      using Bits = std::remove_pointer_t<decltype(first)>;
      if constexpr (std::is_same_v<T, Strided>) {
        scatter_strip(first + column, bit_cast<Strip<Bits>>(strip), length);
      } else {
        uint4 vectors[sizeof(Bits) / 2];
        memcpy(vectors, &strip, sizeof vectors);
#pragma unroll
        for (int v = 0; v < sizeof(Bits) / 2; ++v) {
          store_aligned(reinterpret_cast<uint4*>(first + column) + v, vectors[v]);
        }
      }
    });
  }

  static __device__ __forceinline__ void write(const Floats& floats, const Row<T>& row,
                                               unsigned column, int length) {
    Held held;
    held.pack(floats, row.dtype);
    held.store(row, column, length);
  }

 private:
  // Elements move as bits, so bf16 stands for both 16-bit types.
  template <class Visitor>
  static __device__ __forceinline__ void by_size(const Row<T>& row, Visitor visit) {
    if constexpr (!kIsNarrow<T>) {
      if (row.is_fp32()) return visit(reinterpret_cast<float*>(row.first));
    }
    visit(reinterpret_cast<__nv_bfloat16*>(row.first));
  }

  template <class Half>
  __device__ __forceinline__ void widen() {
    const auto halves = bit_cast<Strip<Half>>(strip);
#pragma unroll
    for (int i = 0; i < kStripLength; ++i) strip.words[i].bits = bit_cast<uint32_t>(halves[i]);
  }

  template <class Half>
  __device__ __forceinline__ void narrow(const Floats& floats) {
#pragma unroll
    for (int i = 0; i < kStripLength / 2; ++i) {
      const float x = floats.values[2 * i], y = floats.values[2 * i + 1];
      if constexpr (std::is_same_v<Half, __half>) {
        strip.words[i].bits = bit_cast<uint32_t>(__floats2half2_rn(x, y));
      } else {
        strip.words[i].bits = bit_cast<uint32_t>(__floats2bfloat162_rn(x, y));
      }
    }
  }
};

// A strip of a weight, a bias or a table. Many rows read it, and it may be FP32 beside 16 bits.
template <class T>
__device__ __forceinline__ Floats read_cached(const TcMatrix& matrix, int64_t start, int column,
                                              int length) {
  const auto read = [&](auto type, int dtype) {
    using As = decltype(type);
    const Row<As> first{static_cast<char*>(matrix.data), matrix.column_stride, dtype};
    Held<As> held;
    held.template load<false>(first + start, column, length);
    return held.floats(dtype);
  };
  return kIsNarrow<T> && matrix.dtype == TC_F32 ? read(Mixed{}, TC_F32) : read(T{}, matrix.dtype);
}

// Where a row of a batch of matrices starts.
struct RowIndex {
  uint32_t batch, row;

  __device__ __forceinline__ RowIndex(uint32_t flat, uint32_t m)
      : batch(flat / m), row(flat - batch * m) {}

  __device__ __forceinline__ int64_t start(const TcMatrix& matrix) const {
    return batch * matrix.batch_stride + row * matrix.row_stride;
  }

  template <class T>
  __device__ __forceinline__ Row<T> in(const TcMatrix& matrix) const {
    return Row<T>::of(matrix, start(matrix));
  }
};

__device__ __forceinline__ int strip_length(int columns_left) {
  return columns_left < kStripLength ? columns_left : kStripLength;
}

// Finds the quickest instance that takes every matrix that it is shown.
class InstanceChoice {
 public:
  explicit InstanceChoice(int dtype) : dtype_(dtype), is_narrow_(dtype != TC_F32) {}

  // A size or a stride, in elements.
  void see(int64_t count) { is_packed_ &= count % kStripLength == 0; }

  void see(std::initializer_list<TcMatrix> matrices, bool may_be_fp32 = false) {
    for (const TcMatrix& x : matrices) {
      if (x.data == nullptr) continue;
      is_known_ &= x.dtype == TC_BF16 || x.dtype == TC_F16 || x.dtype == TC_F32;
      is_narrow_ &= x.dtype == dtype_ || (may_be_fp32 && x.dtype == TC_F32);
      is_packed_ &= x.column_stride == 1;
      is_packed_ &= reinterpret_cast<uintptr_t>(x.data) % sizeof(uint4) == 0;
      see(x.batch_stride | x.row_stride);
    }
  }

  void rule_out_narrow() { is_narrow_ = false; }

  template <class Launch>
  int run(Launch launch) const {
    if (!is_known_) return TC_REFUSED;
    if (!is_packed_) return launch(Strided{});
    if (is_narrow_ && dtype_ == TC_BF16) return launch(__nv_bfloat16{});
    return is_narrow_ ? launch(__half{}) : launch(Mixed{});
  }

 private:
  int dtype_;
  bool is_narrow_, is_packed_ = true, is_known_ = true;
};

}  // namespace tc
