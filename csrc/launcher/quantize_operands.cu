// Quantizes the operands of FP8 training: stacked matrices, hidden values and their gradients.
#include "launcher/quantize_operand_rows.cuh"
#include "launcher/quantize_operand_tiles.cuh"
#include "launcher/runs.cuh"

namespace tc {

template <class Source>
int quantize_source(const TcOperandsArgs& args) {
  bool transposes = false;
  for (const TcForms& forms : args.outputs) transposes |= forms.transposed.scales.data != nullptr;
  if (args.outputs[0].straight.sharing == TC_WHOLE_ROW) {
    return transposes ? TC_REFUSED : QuantizeOperandRows<Source>::launch(args);
  }
  // Each pass starts with the data that was touched last, which is still in L2.
  const int finding_blocks = args.row_partials * args.column_partials;
  const OperandTiles<Source> tiles{args, {args.m, args.n, transposes, finding_blocks == 0}};
  const int status = launch_blocks(args.header, FindPartialMaxima<Source>{tiles}, finding_blocks);
  if (status != TC_SUCCESS) return status;
  return launch_blocks(args.header, QuantizeOperandTiles<Source>{tiles}, tiles.tiling.count());
}

static int quantize_operands(const TcOperandsArgs& args) {
  const bool computes = args.source == TC_HIDDEN || args.source == TC_PRE_GRADIENT;
  if (computes && (args.activation < TC_RELU || args.activation >= kActivations)) return TC_REFUSED;
  if (std::max(args.row_partials, args.column_partials) > TC_MOST_PARTIAL_MAXIMA) return TC_REFUSED;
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
