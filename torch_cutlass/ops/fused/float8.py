"""Projections that train in FP8. Adapters keep their precision, so their terms are added after."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.dtypes import FLOAT_DTYPES
from ..float8 import nodes
from .stack import Projection, term_of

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


def _terms(x: Tensor, projections: Sequence[Projection]) -> Tensor | None:
    """Those of their adapters, side by side."""
    terms = [each.adapter and term_of(x, each.adapter) for each in projections]
    given = next((term for term in terms if term is not None), None)
    if given is None or len(terms) == 1:
        return given
    zero = given.new_zeros(())
    pairs = zip(terms, projections, strict=True)
    return torch.cat(
        [zero.expand(*x.shape[:-1], len(p.weight)) if y is None else y for y, p in pairs], -1
    )


def project(x: Tensor, projections: Sequence[Projection], dtype: torch.dtype) -> Tensor:
    precision: Any = projections[0].precision
    weights, bias = [each.weight for each in projections], _bias_of(projections)
    out: Tensor = nodes.projected(x, weights, bias, precision, dtype)
    return out if (terms := _terms(x, projections)) is None else (out + terms).to(dtype)


def feed_forward(
    x: Tensor,
    firsts: Sequence[Projection],
    down: Projection,
    activation: str,
    halves: str | None,
    dtype: torch.dtype,
) -> Tensor:
    precision: Any = down.precision
    mlp = nodes.Mlp(precision, dtype, activation, halves, down.adapter is not None)
    tensors = x, _bias_of(firsts), _terms(x, firsts), down.bias, down.weight
    out, hidden = nodes.feed_forward(mlp, *tensors, *(each.weight for each in firsts))
    whole: Tensor = out if down.adapter is None else (out + term_of(hidden, down.adapter)).to(dtype)
    return whole
