// Zeroes words. Unlike a memset, a kernel can take part in a chain of dependent launches.
#include "launcher/launch.cuh"

namespace tc {

struct Clear {
  uint32_t* words;

  __device__ void operator()(int64_t item) const { words[item] = 0; }
};

static int clear(const TcClearArgs& args) {
  return launch_items(args.header, Clear{static_cast<uint32_t*>(args.words)}, args.count);
}

}  // namespace tc

TC_DEFINE_ENTRY(clear, tc::clear)
