// Packs 4-bit values, which tensors hold one to a byte, as the tensor cores read them.
#include "kernels/conv/arguments.h"
#include "launcher/launch.cuh"

namespace tc {

struct Nibbles {
  const uint64_t* source;
  uint32_t* target;

  __device__ void operator()(int64_t item) const {
    const uint64_t bytes = source[item];
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int value = static_cast<int8_t>(bytes >> 8 * i);
      word |= static_cast<uint32_t>((value < -8 ? -8 : value > 7 ? 7 : value) & 15) << 4 * i;
    }
    target[item] = word;
  }
};

static int nibbles(const TcNibblesArgs& args) {
  const Nibbles work{static_cast<const uint64_t*>(args.source),
                     static_cast<uint32_t*>(args.target)};
  return launch_items(args.header, work, args.count);
}

}  // namespace tc

TC_DEFINE_ENTRY(nibbles, tc::nibbles)
