// Turns a matrix into 8-bit or 4-bit values and their scales.
#include "launcher/quantize_microscaled.cuh"
#include "launcher/quantize_rows.cuh"
#include "launcher/quantize_tiles.cuh"
#include "launcher/runs.cuh"

namespace tc {

template <class T>
int quantize_as(const TcQuantizeArgs& args) {
  if (args.straight.sharing == TC_WHOLE_ROW) return QuantizeRows<T>::launch(args);
  // Passes alternate their direction, and the first starts at the source's end. So each starts with
  // the data that was touched last, which is still in L2.
  const bool transposes = args.transposed.scales.data != nullptr;
  TileWalk walk{{args.m, args.n, transposes, /*is_backward=*/true}, args};
  if ((args.straight.scales.data ? args.straight : args.transposed).scales.dtype != TC_F32) {
    return launch_blocks(args.header, QuantizeMicroscaled<T>{walk}, walk.count());
  }
  if (args.straight.maxima || args.transposed.maxima) {
    if (const int status = launch_blocks(args.header, FindMaxima<T>{walk}, walk.count())) {
      return status;
    }
    walk.is_backward = false;
  }
  return launch_blocks(args.header, QuantizeTiles<T>{walk}, walk.count());
}

static bool is_a_format(const TcQuantized& result) {
  const int values = result.values.dtype, scales = result.scales.dtype;
  if (values == TC_E2M1X2) return scales == TC_E8M0 || scales == TC_E4M3;
  return is_rounded_type(values) && (scales == TC_F32 || (scales == TC_E8M0 && values != TC_S8));
}

static int quantize(const TcQuantizeArgs& args) {
  for (const TcQuantized& result : {args.straight, args.transposed}) {
    if (result.scales.data && !is_a_format(result)) return TC_REFUSED;
  }
  int status = TC_REFUSED;
  with_type<float>(args.source.dtype,
                   [&](auto type) { status = quantize_as<decltype(type)>(args); });
  return status;
}

}  // namespace tc

TC_DEFINE_ENTRY(quantize, tc::quantize)
