"""Runs an epilogue on tensors: the CPU reference of every fused op, and its composed form."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from operator import eq
from typing import Any

from torch import Tensor

from ...catalog.epilogues.evaluation import evaluate
from ...catalog.epilogues.graph import COLUMN, PAIRS, ROW, Epilogue, Output
from ...catalog.epilogues.nodes import TRANSCENDENTAL, Node
from .activations import ACTIVATIONS
from .checks import known
from .row_by_row import activated, mapped
from .torch_nodes import torch_ops


def run_epilogue(
    epilogue: Epilogue,
    products: Sequence[Tensor],
    inputs: Mapping[str, Any],
    activation: str | None = None,
    wanted: Collection[str] = (),
) -> list[Tensor]:
    """The outputs that are not optional or are `wanted`, unrounded, in the products' dtype.

    The inputs broadcast against the products, and those that are floats have their dtype. Of the
    first product only the shape counts, if the epilogue has none.
    """
    like, ops = products[0], torch_ops(products[0])
    ops |= {op: partial(mapped, ops[op]) for op in TRANSCENDENTAL}

    def full(x: Any) -> Tensor:
        own = x if isinstance(x, Tensor) else like.new_full((), x)
        is_full = own.dim() == like.dim() and all(map(known, map(eq, own.shape, like.shape)))
        return own if is_full else own.expand_as(like)

    ops["activate"] = lambda x, name=activation: activated(name, full(x))
    ops["activate_grad"] = lambda grad, x, name=activation: ACTIVATIONS[name].backward(
        full(grad), full(x)
    )
    leaves = {Node("product", (), index): product for index, product in enumerate(products)}
    for port in epilogue.inputs:
        x: Any = inputs.get(port.name)
        leaves[port.node] = x.repeat_interleave(2, -1) if port.kind == PAIRS else x
    outputs = [x for x in epilogue.outputs if not x.is_optional or x.name in wanted]
    values = evaluate([output.node for output in outputs], ops, leaves)
    return [_shaped(output, full(value)) for output, value in zip(outputs, values, strict=True)]


def _shaped(output: Output, value: Tensor) -> Tensor:
    if output.kind not in (ROW, COLUMN):
        return value[..., ::2] if output.kind == PAIRS else value
    value, axes = (value, (-1,)) if output.kind == COLUMN else (value[None], range(value.dim()))
    if output.reduction == "max":
        return value.amax(tuple(axes))
    # Without its dtype, autocast would widen the sum.
    return value.sum(tuple(axes), dtype=value.dtype)
