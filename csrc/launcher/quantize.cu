// Turns a matrix into 8-bit values and their scales.
#include "launcher/quantize_rows.cuh"
#include "launcher/quantize_tiles.cuh"
#include "launcher/runs.cuh"

namespace tc {

template <class T>
int quantize_as(const TcQuantizeArgs& args) {
  if (args.straight.sharing == TC_WHOLE_ROW) return QuantizeRows<T>::launch(args);
  // Each pass starts where the one before has ended, the source's producer too: that is in L2.
  TileWalk walk{args, /*is_backward=*/true};
  if (args.straight.maxima || args.transposed.maxima) {
    if (const int status = launch_blocks(args.header, FindMaxima<T>{walk}, walk.count())) {
      return status;
    }
    walk.is_backward = false;
  }
  return launch_blocks(args.header, QuantizeTiles<T>{walk}, walk.count());
}

static int quantize(const TcQuantizeArgs& args) {
  for (const TcQuantized& result : {args.straight, args.transposed}) {
    const int dtype = result.values.dtype;
    if (result.scales.data && dtype != TC_E4M3 && dtype != TC_E5M2 && dtype != TC_S8) {
      return TC_REFUSED;
    }
  }
  int status = TC_REFUSED;
  with_type<float>(args.source.dtype,
                   [&](auto type) { status = quantize_as<decltype(type)>(args); });
  return status;
}

}  // namespace tc

TC_DEFINE_ENTRY(quantize, tc::quantize)
