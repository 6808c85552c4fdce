// Expands a packed weight to 16 bits. docs/quantization.md has the format.
#include <cuda_fp8.h>

#include "launcher/runs.cuh"
#include "launcher/strips.cuh"
#include "launcher/support_abi.h"

namespace tc {

// A thread for eight values of K in a few columns, so that a warp writes whole lines.
template <class T, TcDType kWeight>
struct Expand {
  static constexpr int kMostThreads = 128;
  static constexpr int kBlocksPerSm = 12;
  static constexpr int kColumns = 4;
  static constexpr int kBits = kWeight == TC_U8 ? 4 : 8;
  static constexpr int kPairsInWord = 16 / kBits;
  // A block has four words for each of four lanes. A strip takes one pair from each lane.
  static constexpr int kLanes = 4, kLaneWords = 4;
  static constexpr int kBlockStrips = kLaneWords * kPairsInWord;
  static constexpr float kDefaultZero = kWeight == TC_U8 ? 8 : 0;
  // The scale of 8-bit values is so much smaller than its weights that fp16 may not hold it.
  static constexpr bool kRoundsScale = kBits == 4 || !std::is_same_v<T, __half>;

  struct Shared {};

  TcExpandArgs args;
  int64_t strips = ceil_div(args.k, kStripLength);

  static int launch(const TcExpandArgs& args) {
    const Expand work{args};
    const int64_t blocks = ceil_div(work.strips, kMostThreads) * ceil_div(args.n, kColumns);
    return launch_blocks(args.header, work, blocks);
  }

  __device__ void operator()(unsigned block, unsigned thread, Shared&) const {
    const unsigned blocks_down = ceil_div(strips, kMostThreads);
    const int64_t strip = int64_t{block % blocks_down} * kMostThreads + thread;
    const int64_t column = int64_t{block / blocks_down} * kColumns;
    if (strip >= strips) return;
    if (column + kColumns <= args.n) return expand<kColumns>(strip, column);
#pragma unroll 1
    for (int64_t last = column; last < args.n; ++last) expand<1>(strip, last);
  }

 private:
  template <int kCount>
  __device__ __forceinline__ void expand(uint64_t strip, int64_t column) const {
    const int64_t word =
        strip / kBlockStrips * kLanes * kLaneWords + strip % kBlockStrips / kPairsInWord;
    const auto* bytes = static_cast<const uint8_t*>(args.weight.data) + word * sizeof(uint32_t) +
                        column * args.weight.column_stride;
    uint32_t words[kCount][kLanes];
#pragma unroll
    for (int i = 0; i < kCount; ++i, bytes += args.weight.column_stride) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        words[i][lane] = reinterpret_cast<const uint32_t*>(bytes)[lane * kLaneWords];
      }
    }
    const int64_t group = strip * kStripLength >> args.scales.k_shift;
    float scales[kCount], zeros[kCount];
    load(scales, args.scales.b, group, column, 1);
    load(zeros, args.scales.zeros, group, column, kDefaultZero);

    T* out = static_cast<T*>(args.out.data) + column * args.out.column_stride;
    out += strip * kStripLength;
#pragma unroll
    for (int i = 0; i < kCount; ++i, out += args.out.column_stride) {
      // Taking off a whole zero point is exact. Its fraction comes back as an addend.
      const float scale = kRoundsScale ? rounded(scales[i]) : scales[i];
      const float zero = rounded(zeros[i]), whole = rintf(zero);
      const float addend = rounded((whole - zero) * scale);
      uint32_t pairs[kLanes];
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        const float2 q = unpacked(words[i][lane] >> strip % kPairsInWord * kBits);
        pairs[lane] = packed({fmaf(q.x - whole, scale, addend), fmaf(q.y - whole, scale, addend)});
      }
      store_aligned(out, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    }
  }

  // The paired conversion is the faster one.
  static __device__ __forceinline__ float rounded(float x) { return Word<T>{packed({x, 0})}[0]; }

  static __device__ __forceinline__ uint32_t packed(float2 pair) {
    if constexpr (std::is_same_v<T, __half>) return bit_cast<uint32_t>(__float22half2_rn(pair));
    return bit_cast<uint32_t>(__float22bfloat162_rn(pair));
  }

  // The values at bits 0 and 16.
  static __device__ __forceinline__ float2 unpacked(uint32_t word) {
    if constexpr (kWeight == TC_E4M3 || kWeight == TC_E5M2) {
      const auto format = kWeight == TC_E4M3 ? __NV_E4M3 : __NV_E5M2;
      return __half22float2(__nv_cvt_fp8x2_to_halfraw2(__byte_perm(word, 0, 0x20), format));
    }
    // In the mantissa of 2^23 an integer is converted for free. int8 is made unsigned for that.
    constexpr uint32_t kUnit = 0x4b000000, kSign = kWeight == TC_S8 ? 128 : 0;
    word = kWeight == TC_S8 ? word ^ kSign * 0x10001 : word & 0x000f000f;
    const float offset = bit_cast<float>(kUnit | kSign);
    return {bit_cast<float>(__byte_perm(word, kUnit, 0x7440)) - offset,
            bit_cast<float>(__byte_perm(word, kUnit, 0x7442)) - offset};
  }

  template <int kCount>
  static __device__ __forceinline__ void load(float (&values)[kCount], const TcMatrix& matrix,
                                              int64_t group, int64_t column, float absent) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = absent;
    if (matrix.data == nullptr) return;
    with_type<float>(matrix.dtype, [&](auto type) {
      const auto* value = Place{0, group, column}.in<const decltype(type)>(matrix);
#pragma unroll
      for (int i = 0; i < kCount; ++i, value += matrix.column_stride) values[i] = *value;
    });
  }
};

template <class T>
int expand_to(const TcExpandArgs& args) {
  switch (args.weight.dtype) {
    case TC_U8:
      return Expand<T, TC_U8>::launch(args);
    case TC_S8:
      return Expand<T, TC_S8>::launch(args);
    case TC_E4M3:
      return Expand<T, TC_E4M3>::launch(args);
    case TC_E5M2:
      return Expand<T, TC_E5M2>::launch(args);
    default:
      return TC_REFUSED;
  }
}

static int expand(const TcExpandArgs& args) {
  if (args.scales.n_shift != 0) return TC_REFUSED;
  if (args.out.dtype == TC_BF16) return expand_to<__nv_bfloat16>(args);
  return args.out.dtype == TC_F16 ? expand_to<__half>(args) : TC_REFUSED;
}

}  // namespace tc

TC_DEFINE_ENTRY(expand, tc::expand)
