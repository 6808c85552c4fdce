"""The products of a transformer block, with their biases, adapters, gates and residuals.

Tracers see the ops `_project` and `_feed_forward`, which are made of others. Transforms, DTensors
and unusual dtypes take the composed form of each.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, bfloat16, float32, float64, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from ...catalog.weight_formats import FP8_FORMATS
from ...compat import (
    DispatchKeySet,
    any_autocast_enabled,
    exclude_keys,
    hidden_from_dynamo,
    is_transformed,
)
from ..dense.linear import linear
from ..dispatch.activations import ACTIVATIONS
from ..dispatch.autocast import autocast_of, lowered
from ..dispatch.checks import Checks, either, shape_of
from ..dispatch.halves import Halves, hidden_of
from ..dispatch.library import TensorOp, declare, kernel
from ..dispatch.shortcut import is_plain_call
from ..float8.nodes import Precision
from . import float8
from .adapters import MAX_ADAPTERS
from .mlp import GATED_MLP, MLP
from .projection_nodes import NO_ORIGIN, Origin, bare_mlp, hidden, projected
from .stack import Adapter, Projection, term_of

__all__ = [
    "Adapter",
    "Halves",
    "Precision",
    "Projection",
    "feed_forward",
    "merging_pays",
    "project",
    "project_merged",
]

# Each projection has four tensors, which are its weight, its bias and its adapter's `a` and `b`,
# and three numbers, which are that adapter's scale and dropout, and its place in PRECISIONS.
_ARGUMENTS = "Tensor x, Tensor?[] tensors, float[] numbers, Tensor? residual"
PROJECT: TensorOp = declare(f"_project({_ARGUMENTS}) -> Tensor")
FEED_FORWARD: TensorOp = declare(
    f"_feed_forward({_ARGUMENTS}, str activation, str? halves) -> Tensor"
)
PRECISIONS = (None, *(Precision(x, is_fast) for x in FP8_FORMATS for is_fast in (False, True)))
_HALVES = ("gate_first", "up_first")


def project(
    x: Tensor,
    projection: Projection,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + activation(projection(x))`. `residual` may be FP32 beside 16-bit operands."""
    weight, bias, adapter, precision = projection
    if adapter is None and residual is None and not (precision or has_master(weight)):
        return linear(x, weight, bias, activation=activation)
    if activation is not None:
        return feed_forward(x, projection, None, None, activation, residual=residual)
    if is_dynamo_compiling() or not is_plain_call(x):
        return PROJECT(x, *_flattened([projection]), residual)
    return _project(x, (projection,), residual)


def project_merged(x: Tensor, projections: Sequence[Projection]) -> Tensor:
    """The projections of `x`, side by side along the last axis, from one product."""
    if is_dynamo_compiling() or not is_plain_call(x):
        return PROJECT(x, *_flattened(projections), None)
    return _project(x, projections, None)


def feed_forward(
    x: Tensor,
    first: Projection,
    up: Projection | None,
    down: Projection | None,
    activation: str,
    *,
    halves: Halves | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + down(activation(first(x)) * up(x))`. With `halves`, `first` holds `up` too."""
    if down and halves is None and _is_bare(x, first, up, down, residual):
        return bare_mlp(x, first, up, down, activation, residual)
    if is_dynamo_compiling() or not is_plain_call(x):
        return FEED_FORWARD(x, *_flattened([first, up, down]), residual, activation, halves)
    return _feed_forward(x, first, up, down, residual, activation, halves)


def merging_pays(x: Tensor, projections: Sequence[Projection]) -> bool:
    """Whether `project_merged`, which copies the weights, trains faster than `project` for each."""
    if projections[0].precision:  # Then the input is quantized once.
        return float8.can_stack(x, projections)
    if has_master(projections[0].weight):  # The casts are copies in any case.
        return True
    # The copies then move fewer bytes than adding up the input's gradients would.
    return 2 * x.numel() >= sum(each.weight.numel() for each in projections)


def has_master(weight: Tensor) -> bool:
    """Whether it is trained in FP32 while autocast may multiply by a copy."""
    is_trained = weight.dtype is float32 and weight.requires_grad and is_grad_enabled()
    return is_trained and any_autocast_enabled()


def _is_bare(
    x: Tensor, first: Projection, up: Projection | None, down: Projection, residual: Tensor | None
) -> bool:
    """Whether there is nothing to save, cast or stack, as in decoding."""
    if is_grad_enabled() or is_compiling() or any_autocast_enabled() or type(x) is not Tensor:
        return False
    if first.adapter or down.adapter or down.weight.shape[::-1] != (shape := first.weight.shape):
        return False
    if first.precision or down.precision:
        return False
    if up and (up.adapter or up.precision or up.weight.shape != shape):
        return False
    fits = residual is None or (residual.dtype is x.dtype and residual.shape == x.shape)
    return fits and 0 not in shape


def _flattened(projections: Sequence[Projection | None]) -> tuple[list[Any], list[float]]:
    tensors: list[Any] = []
    numbers: list[float] = []
    for each in projections:
        weight, bias, adapter, precision = (None, None, None, None) if each is None else each
        a, b, scale, dropout = (None, None, 0.0, 0.0) if adapter is None else adapter
        tensors += [weight, bias, a, b]
        numbers += [scale, dropout, float(PRECISIONS.index(precision))]
    return tensors, numbers


def _unflattened(tensors: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
    projections = []
    for index in range(len(tensors) // 4):
        weight, bias, a, b = tensors[4 * index : 4 * index + 4]
        scale, dropout, place = numbers[3 * index : 3 * index + 3]
        adapter = None if a is None else Adapter(a, b, scale, dropout)
        projection = Projection(weight, bias, adapter, PRECISIONS[int(place)])
        projections.append(None if weight is None else projection)
    return projections


def _autocast(x: Tensor) -> tuple[torch.dtype, DispatchKeySet] | None:
    return autocast_of(x) if any_autocast_enabled() and x.dtype is not float64 else None


def _can_fuse(x: Tensor, projections: Sequence[Projection], lowers_to: torch.dtype | None) -> bool:
    """`lowers_to` is autocast's dtype. Whatever is wrong, the composed form raises for."""
    if is_transformed() or x.dim() < 2 or hasattr(x, "placements") or not x.is_floating_point():
        return False
    dtypes = (float32, bfloat16, torch.float16) if lowers_to else (x.dtype,)
    for weight, bias, adapter, precision in projections:
        if precision or weight.dtype not in dtypes or len(shape := weight.shape) != 2 or 0 in shape:
            return False
        if bias is not None and (bias.dtype not in dtypes or bias.shape != (shape[0],)):
            return False
        if adapter is not None:
            a, b, _, _ = adapter
            # FP32 adapters beside fp16 keep their dtype: their small values need its range.
            is_castable = (own := a.dtype) in dtypes or (own is float32 and x.dtype is bfloat16)
            rank = a.shape[0]
            fits = rank and a.shape == (rank, shape[1]) and b.shape == (shape[0], rank)
            if not (is_castable and b.dtype is own and fits and len(projections) <= MAX_ADAPTERS):
                return False
    return True


def _check_inputs(op: str, x: Tensor, projections: Sequence[Projection]) -> None:
    for weight, _, _, _ in projections:
        if weight.shape[1] != x.shape[-1]:
            Checks(op).fail(
                f"x has shape {shape_of(x)} and a weight has shape {shape_of(weight)}, "
                "but they must be (..., K) and (N, K) with one K"
            )


def _plus(residual: Tensor | None, x: Tensor) -> Tensor:
    return x if residual is None else residual + x


@hidden_from_dynamo
def _project(x: Tensor, projections: Sequence[Projection], residual: Tensor | None) -> Tensor:
    autocast = _autocast(x)
    if projections[0].precision and float8.can_stack(x, projections):
        return float8.project(x, projections, autocast[0] if autocast else x.dtype, residual)
    if not _can_fuse(x, projections, autocast[0] if autocast else None):
        outs = [_composed(x, each) for each in projections]
        return _plus(residual, torch.cat(outs, -1) if len(outs) > 1 else outs[0])
    _check_inputs("linear", x, projections)
    if autocast is None:
        return _with_residual(x, projections, False, residual, x.shape[:-1], NO_ORIGIN)
    # A compiler fuses the gradient's cast into its reader, which then has less to read.
    origin = Origin(uncast=x) if x.dtype is float32 and is_plain_call(x) else NO_ORIGIN
    x = lowered(x, autocast[0])
    with exclude_keys(autocast[1]):
        return _with_residual(x, projections, True, residual, x.shape[:-1], origin)


def _with_residual(
    x: Tensor,
    projections: Sequence[Projection],
    casts: bool,
    residual: Tensor | None,
    leading: Sequence[int],
    origin: Origin,
) -> Tensor:
    """Only a single projection comes with a residual."""
    if residual is not None:
        is_addend = residual.dtype is x.dtype or (residual.dtype is float32 and x.itemsize == 2)
        if not (is_addend and residual.shape == (*leading, projections[0].weight.shape[0])):
            return residual + projected(x, projections, casts, None, leading, origin)
    return projected(x, projections, casts, residual, leading, origin)


@hidden_from_dynamo
def _feed_forward(
    x: Tensor,
    first: Projection,
    up: Projection | None,
    down: Projection | None,
    residual: Tensor | None,
    activation: str,
    halves: str | None,
) -> Tensor:
    if halves is not None and (
        halves not in _HALVES or up is not None or first.weight.shape[0] % 2
    ):
        Checks("_feed_forward").fail(
            f"halves is {halves!r}, but must be {either(_HALVES)}, with no `up` and an even "
            f"number of rows in the first weight, which has shape {shape_of(first.weight)}"
        )
    firsts = (first,) if up is None else (first, up)
    autocast = _autocast(x)
    everything = firsts if down is None else (*firsts, down)
    # With another number of outputs, the gate's product would broadcast.
    is_even = up is None or up.weight.shape == first.weight.shape
    order = halves if up is None else "gate_first"
    if is_even and down and _is_float8_mlp(x, firsts, down, order):
        Checks("_feed_forward").activation(activation, x)
        dtype = autocast[0] if autocast else x.dtype
        return float8.feed_forward(x, firsts, down, activation, order, dtype, residual)
    if not (is_even and _can_fuse(x, everything, autocast[0] if autocast else None)):
        return _plus(residual, _composed_mlp(x, first, up, down, activation, halves))
    _check_inputs("linear", x, firsts)
    rest = activation, order, down, residual
    if autocast is None:
        return _fused_mlp(x, firsts, False, *rest)
    x = lowered(x, autocast[0])
    with exclude_keys(autocast[1]):
        return _fused_mlp(x, firsts, True, *rest)


def _is_float8_mlp(
    x: Tensor, firsts: Sequence[Projection], down: Projection, halves: str | None
) -> bool:
    if down.precision is None or down.precision != firsts[0].precision:
        return False
    width = sum(len(each.weight) for each in firsts) // (2 if halves else 1)
    return down.weight.shape[1] == width and float8.can_stack(x, firsts)


def _fused_mlp(
    x: Tensor,
    firsts: Sequence[Projection],
    casts: bool,
    activation: str,
    halves: str | None,
    down: Projection | None,
    residual: Tensor | None,
) -> Tensor:
    values, origin = hidden(x, firsts, casts, activation, halves, down)
    if down is None:
        return _plus(residual, values)
    return _with_residual(values, (down,), casts, residual, x.shape[:-1], origin)


def _composed(x: Tensor, projection: Projection) -> Tensor:
    weight, bias, adapter, precision = projection
    if precision:
        _check_inputs("linear", x, (projection,))
        return float8.project(x, (projection,), (_autocast(x) or (x.dtype,))[0])
    out = linear(x, weight, bias)
    return out if adapter is None else (out + term_of(x, adapter)).to(out.dtype)


def _composed_mlp(
    x: Tensor,
    first: Projection,
    up: Projection | None,
    down: Projection | None,
    activation: str,
    halves: str | None,
) -> Tensor:
    Checks("_feed_forward").activation(activation, x)
    are_plain = not any(each and (each.adapter or each.precision) for each in (first, up, down))
    if down and halves is None and are_plain:
        if up is None:
            return MLP(x, *first[:2], *down[:2], activation=activation)
        has_bias = any(each.bias is not None for each in (first, up, down))
        if not has_bias and up.weight.shape == first.weight.shape:
            return GATED_MLP(x, first.weight, up.weight, down.weight, activation=activation)
    if up and up.weight.shape == first.weight.shape and float8.can_stack(x, (first, up)):
        pre, up, halves = _project(x, (first, up), None), None, "gate_first"
    else:
        pre = _composed(x, first)
    values = hidden_of(pre, ACTIVATIONS[activation].forward, halves)
    values = values if up is None else values * _composed(x, up)
    return values if down is None else _composed(values, down)


def _project_op(x: Tensor, tensors: list[Any], numbers: list[float], residual: Any) -> Tensor:
    return _project(x, _unflattened(tensors, numbers), residual)


def _feed_forward_op(x: Tensor, tensors: list[Any], numbers: list[float], *rest: Any) -> Tensor:
    return _feed_forward(x, *_unflattened(tensors, numbers), *rest)


# Autocast has no kernel for these, so it is still on inside them.
for _key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
    kernel(PROJECT, _key)(_project_op)
    kernel(FEED_FORWARD, _key)(_feed_forward_op)
