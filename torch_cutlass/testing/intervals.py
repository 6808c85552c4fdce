"""Runs an epilogue on intervals in FP64, to bound what a right kernel may compute.

A step widens its interval only where FP32 may round it. So with exact operands, a graph that has
only exact arithmetic allows a single result.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..catalog.epilogues.evaluation import evaluate
from ..catalog.epilogues.graph import COLUMN, PAIRS, Output
from ..catalog.epilogues.nodes import TRANSCENDENTAL, Node
from ..ops.dispatch.torch_nodes import torch_ops

# One value, or the least and the greatest. A NaN in either of two allows any value.
Interval = tuple[Tensor, ...]

# The error of a kernel's fast functions, by the operands' bytes. 16-bit kernels use fits.
_FUNCTION_ERROR = {2: 2.0**-16, 4: 2.0**-19, 8: 2.0**-48}
# That error is relative for these, and absolute too for the other transcendental ones.
_RELATIVE = ("div", "pow", "sqrt", "rsqrt", "exp", "exp2")


def bounds(
    outputs: Sequence[Output], known: Mapping[Node, Tensor], dtype: torch.dtype, activation: Any
) -> list[Interval]:
    """Unrounded. `known` has the first product first, and `dtype` is that of the operands."""
    like, sums = next(iter(known.values())), torch.finfo(torch.promote_types(dtype, torch.float32))

    def step(op: str, function: Callable[..., Any], *args: Any) -> Interval:
        samples = [x if isinstance(x, tuple) else (x,) for x in args]
        if op in ("abs", "div", "pow"):  # They turn at zero.
            samples = [x if len(x) == 1 else (*x, x[0].clamp(min=0).minimum(x[1])) for x in samples]
        ends = _hull([function(*each) for each in product(*samples)])
        if op in _RELATIVE or op in TRANSCENDENTAL:
            floor = sums.tiny if op in _RELATIVE else _FUNCTION_ERROR[dtype.itemsize]
            return _widened(ends, [_FUNCTION_ERROR[dtype.itemsize] * x.abs() + floor for x in ends])
        if op not in ("add", "sub", "mul", "constant") or all(x.float().eq(x).all() for x in ends):
            return ends
        return _widened(ends, [(sums.eps * x.abs()).where(x.float() != x, 0) for x in ends])

    functions = torch_ops(like) | {"constant": like.new_tensor}
    ops: dict[str, Any] = {op: partial(step, op, function) for op, function in functions.items()}
    ops["narrow"] = lambda x: _hull([*x, *(y.to(dtype).double() for y in x)])
    points = {node: (x,) for node, x in known.items()}
    results = evaluate([output.node for output in outputs], ops, points, activation)
    full = ([end.expand_as(like) for end in ends] for ends in results)
    return [_shaped(*pair, sums.eps) for pair in zip(outputs, full, strict=True)]


def _hull(values: Sequence[Tensor]) -> Interval:
    low, high = reduce(torch.minimum, values), reduce(torch.maximum, values)
    return (low,) if low is high or low.equal(high) else (low, high)


def _widened(ends: Sequence[Tensor], errors: Sequence[Tensor]) -> Interval:
    return _hull([ends[0] - errors[0], ends[-1] + errors[-1]])


def _shaped(output: Output, ends: Sequence[Tensor], eps: float) -> Interval:
    if not output.reduction:
        return tuple(x[..., ::2] if output.kind == PAIRS else x for x in ends)
    ends = [x if output.kind == COLUMN else x[None].flatten(0, -2).T for x in ends]
    if output.reduction == "max":
        return tuple(x.amax(-1) for x in ends)
    # FP32 sums in any order are exact if all terms are multiples of the total's last place.
    total = reduce(torch.maximum, map(torch.abs, ends)).sum(-1)
    last_place = 2 ** (total.clamp(min=1).log2().ceil() - 24)[..., None]
    is_inexact = sum(x % last_place for x in ends).any(-1)  # type: ignore[union-attr]
    # Otherwise their errors add up as a random walk, here to eight deviations.
    error = total * is_inexact * eps * (4 + 4 * ends[0].shape[-1] ** 0.5)
    return _widened([x.sum(-1) for x in ends], [error])
