// Quantizes the operands of FP8 training: stacks, norms, hidden values and their gradients.
#include "launcher/quantize_operand_rows.cuh"
#include "launcher/quantize_operand_tiles.cuh"
#include "launcher/runs.cuh"

namespace tc {

template <class Source>
int quantize_by_tiles(const TcOperandsArgs& args, bool transposes) {
  // Each pass starts with the data that was touched last, which is still in L2.
  const int finding_blocks = args.row_partials * args.column_partials;
  const OperandTiles<Source> tiles{args, {args.m, args.n, transposes, finding_blocks == 0}};
  const int status = launch_blocks(args.header, FindPartialMaxima<Source>{tiles}, finding_blocks);
  if (status != TC_SUCCESS) return status;
  return launch_blocks(args.header, QuantizeOperandTiles<Source>{tiles}, tiles.tiling.count());
}

template <class Source>
int quantize_source(const TcOperandsArgs& args) {
  bool transposes = false;
  for (const TcForms& forms : args.outputs) transposes |= forms.transposed.scales.data != nullptr;
  if (args.outputs[0].straight.sharing == TC_WHOLE_ROW) {
    return transposes ? TC_REFUSED : QuantizeOperandRows<Source>::launch(args);
  }
  return quantize_by_tiles<Source>(args, transposes);
}

template <class T>
int quantize_normed(const TcOperandsArgs& args) {
  const int dtype = args.matrices[0].dtype;
  if (dtype == TC_F32) return quantize_by_tiles<NormSource<T, float>>(args, true);
  if (dtype != args.outputs[0].wide.dtype) return TC_REFUSED;
  return quantize_by_tiles<NormSource<T, T>>(args, true);
}

static int quantize_operands(const TcOperandsArgs& args) {
  const bool computes = args.source == TC_HIDDEN || args.source == TC_PRE_GRADIENT;
  if (computes && (args.activation < TC_RELU || args.activation >= kActivations)) return TC_REFUSED;
  if (std::max(args.row_partials, args.column_partials) > TC_MOST_PARTIAL_MAXIMA) return TC_REFUSED;
  if (args.source == TC_NORMED) {
    const int dtype = args.outputs[0].wide.dtype;
    if (dtype == TC_BF16) return quantize_normed<__nv_bfloat16>(args);
    return dtype == TC_F16 ? quantize_normed<__half>(args) : TC_REFUSED;
  }
  int status = TC_REFUSED;
  with_type<float>(args.matrices[0].dtype, [&](auto type) {
    using T = decltype(type);
    status = !computes                  ? quantize_source<StackSource<T>>(args)
             : args.source == TC_HIDDEN ? quantize_source<GateSource<T, false>>(args)
                                        : quantize_source<GateSource<T, true>>(args);
  });
  return status;
}

}  // namespace tc

TC_DEFINE_ENTRY(quantize_operands, tc::quantize_operands)
