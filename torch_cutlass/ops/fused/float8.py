"""Projections that train in FP8. Residuals and adapters' terms join their products as `c`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.dtypes import FLOAT_DTYPES
from ..float8 import nodes
from .adapter_terms import plus_terms
from .stack import Projection

# The most weights that are quantized as one.
MAX_STACKED = 3


def can_stack(x: Tensor, projections: Sequence[Projection]) -> bool:
    """Whether they are FP8 layers of one kind, whose input has the dtype and the K of `x`."""
    first = projections[0]
    if x.dim() == 0 or x.dtype not in FLOAT_DTYPES or len(projections) > MAX_STACKED:
        return False
    for weight, _, _, precision in projections:
        is_alike = precision == first.precision and weight.dtype is first.weight.dtype
        if precision is None or not is_alike or weight.shape[1] != x.shape[-1]:
            return False
    return True


def _bias_of(projections: Sequence[Projection]) -> Tensor | None:
    if len(projections) == 1:
        return projections[0].bias
    given = next((each.bias for each in projections if each.bias is not None), None)
    if given is None:
        return None
    return torch.cat(
        [given.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in projections]
    )


def _joins(residual: Tensor, x: Tensor, last: Sequence[Projection], dtype: torch.dtype) -> bool:
    """Whether it can be the `c` of the product by `last`."""
    is_wide_enough = residual.dtype is dtype or residual.dtype is torch.float32
    return is_wide_enough and residual.shape == (*x.shape[:-1], sum(len(y.weight) for y in last))


def project(
    x: Tensor, projections: Sequence[Projection], dtype: torch.dtype, residual: Tensor | None = None
) -> Tensor:
    if residual is not None and not _joins(residual, x, projections, dtype):
        return residual + project(x, projections, dtype)
    precision: Any = projections[0].precision
    weights, bias = [each.weight for each in projections], _bias_of(projections)
    addend = plus_terms(residual, x, projections, dtype)
    out: Tensor = nodes.projected(x, weights, bias, precision, dtype, addend)
    return out


def feed_forward(
    x: Tensor,
    firsts: Sequence[Projection],
    down: Projection,
    activation: str,
    halves: str | None,
    dtype: torch.dtype,
    residual: Tensor | None = None,
) -> Tensor:
    if residual is not None and not _joins(residual, x, (down,), dtype):
        return residual + feed_forward(x, firsts, down, activation, halves, dtype)
    precision: Any = down.precision
    mlp = nodes.Mlp(precision, dtype, activation, halves, down.adapter is not None)
    tensors = x, _bias_of(firsts), plus_terms(None, x, firsts, dtype), down.bias, residual
    out, hidden = nodes.feed_forward(mlp, *tensors, down.weight, *(each.weight for each in firsts))
    whole: Tensor = plus_terms(out, hidden, (down,), dtype)
    return whole
