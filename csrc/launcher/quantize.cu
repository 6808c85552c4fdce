// Turns a matrix into 8-bit values and their scales.
#include "launcher/quantize_rows.cuh"
#include "launcher/quantize_tiles.cuh"
#include "launcher/runs.cuh"

namespace tc {

template <class T, TcDType kType>
int quantize_as(const TcQuantizeArgs& args) {
  if (args.straight.sharing == TC_WHOLE_ROW) return QuantizeRows<T, kType>::launch(args);
  // Each pass starts where the one before has ended, the source's producer too: that is in L2.
  TileWalk walk{args, /*is_backward=*/true};
  if (args.straight.maxima || args.transposed.maxima) {
    if (const int status = launch_blocks(args.header, FindMaxima<T>{walk}, walk.count())) {
      return status;
    }
    walk.is_backward = false;
  }
  return launch_blocks(args.header, QuantizeTiles<T, kType>{walk}, walk.count());
}

static int quantize(const TcQuantizeArgs& args) {
  const int dtype = (args.straight.scales.data ? args.straight : args.transposed).values.dtype;
  int status = TC_REFUSED;
  with_type<float>(args.source.dtype, [&](auto type) {
    using T = decltype(type);
    if (dtype == TC_E4M3) status = quantize_as<T, TC_E4M3>(args);
    if (dtype == TC_E5M2) status = quantize_as<T, TC_E5M2>(args);
    if (dtype == TC_S8) status = quantize_as<T, TC_S8>(args);
  });
  return status;
}

}  // namespace tc

TC_DEFINE_ENTRY(quantize, tc::quantize)
