"""An epilogue in FP64 from its launch arguments, and what our kernels ask of its ports."""

import torch

from tests.support.emulator.memory import check_layout, element_bytes
from torch_cutlass.catalog.dtypes import DTYPES
from torch_cutlass.catalog.epilogues import graph
from torch_cutlass.catalog.epilogues.activations import CODES
from torch_cutlass.catalog.epilogues.graph import Epilogue, Output
from torch_cutlass.ops.dispatch import epilogues


def shape_at(port, shape):
    return (*shape[:2], shape[2] // 2) if port.kind == graph.PAIRS else shape


def run_epilogue(memory, epilogue, struct, products, block):
    """A partial covers `block[0]` rows for a row vector, and `block[1]` columns for a column."""
    shape, inputs = products[0].shape, {"alpha": struct.alpha, "beta": struct.beta}
    for port in (port for port in epilogue.inputs if port.kind != graph.SCALAR):
        matrix = epilogue.field(struct, port.name)
        if matrix.data or not port.is_optional:
            assert port.kind != graph.ROW or matrix.row_stride == 0
            read = memory.matrix if port.dtype in graph.INDEX_TYPES else memory.read
            inputs[port.name] = read(matrix, shape_at(port, shape))
    outputs = [
        x for x in epilogue.outputs if epilogue.field(struct, x.name).data or not x.is_optional
    ]
    unreduced = tuple(
        Output(x.name, x.node, graph.MATRIX if x.reduction else x.kind) for x in outputs
    )
    activation = list(CODES)[struct.activation]
    values = epilogues.run_epilogue(
        Epilogue(epilogue.inputs, unreduced), products, inputs, activation
    )
    for output, value in zip(outputs, values, strict=True):
        if output.reduction:
            axis = 1 + (output.kind == graph.COLUMN)
            reduce = torch.amax if output.reduction == "max" else torch.sum
            value = torch.stack([reduce(x, axis) for x in value.split(block[axis - 1], axis)], axis)
            assert element_bytes(epilogue.field(struct, output.name)) >= 4
        memory.write(epilogue.field(struct, output.name), value)


def check_dsl_epilogue(memory, spec, args, shape):
    epilogue, own = spec.epilogue, spec.dtype_out
    assert spec.operation.is_linear or args.epilogue.id == epilogue.id
    assert not any(x.data for x in args.epilogue.ports[len(epilogue.slots) :])
    assert "c" in epilogue.ports or not args.epilogue.c.data
    named = {graph.OPERAND: [own], graph.ACCUMULATOR: ["f32"], graph.RESULT: [own, "f32"]}
    for name, port in epilogue.ports.items():
        matrix, is_output = epilogue.field(args.epilogue, name), isinstance(port, Output)
        if not matrix.data:
            continue
        is_reduced = is_output and port.reduction
        dtypes = ["f32"] if is_reduced else named.get(port.dtype, [port.dtype])
        assert matrix.dtype in [DTYPES[x].code for x in dtypes[: 1 if own == "s32" else None]]
        if port.dtype == graph.RESULT:
            assert (
                matrix.dtype == args.epilogue.out.dtype if is_output else element_bytes(matrix) > 1
            )
        if spec.swaps_operands or port.kind in (graph.ROW, graph.COLUMN):
            continue
        if is_output:
            check_store(memory, spec, args, port, matrix, shape_at(port, shape))
        else:
            check_layout(matrix, shape, tma=True, rows_may_repeat=spec.operation.is_linear)


def check_store(memory, spec, args, port, matrix, shape):
    needs_tma = element_bytes(matrix) == 1 or port.kind == graph.PAIRS
    check_layout(matrix, shape, tma=args.schedule.tma_stores or needs_tma)
    if args.schedule.tma_stores or needs_tma:
        # A row that ends within 16 bytes is taken to spoil the rest of them.
        width = shape[2] + -shape[2] % (16 // element_bytes(matrix))
        spoilt = memory.matrix(matrix, (*shape[:2], width))[..., shape[2] :]
        is_padded = needs_tma or DTYPES[spec.dtype_out].bits == 8 or spec.limited_axis
        assert not spoilt.numel() or is_padded
        spoilt.copy_(torch.tensor(99))
