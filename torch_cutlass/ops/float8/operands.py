"""Quantizes the operands of FP8 training. Nothing here has a gradient.

FP8 tensor cores read both operands along K, and scales may not vary along it within a block. So a
matrix that forward and backward products both take is quantized twice: as it is, and transposed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...catalog.weight_formats import FP8_FORMATS, Group
from ..dispatch.activations import ACTIVATIONS
from ..dispatch.halves import gradient_of_pre, hidden_of
from ..quantized.quantize import QUANTIZE_BOTH, QUANTIZE_ONCE

# Values with K as their last axis, and their scales.
Operand = tuple[Tensor, Tensor]
# For each recipe, the values that share a scale: in activations and gradients, and in the weight.
GROUPS = {k: (x.activations.group, x.group) for k, x in FP8_FORMATS.items() if x.activations}
FP8 = torch.float8_e4m3fn
# The forms in which a matrix is wanted, to be added up. WIDE is before it is quantized.
STRAIGHT, TRANSPOSED, WIDE = 1, 2, 4


class Forms(NamedTuple):
    """One that is not wanted is None."""

    straight: Operand | None
    transposed: Operand | None
    wide: Tensor | None = None


def _forms(x: Tensor, group: Group, wanted: int) -> Forms:
    wide = x if wanted & WIDE else None
    if wanted & STRAIGHT and wanted & TRANSPOSED:
        values, scales, values_t, scales_t = QUANTIZE_BOTH(x, FP8, *group)
        return Forms((values, scales), (values_t, scales_t), wide)
    straight = QUANTIZE_ONCE(x, FP8, *group) if wanted & STRAIGHT else None
    return Forms(straight, QUANTIZE_ONCE(x.T, FP8, *group) if wanted & TRANSPOSED else None, wide)


def of_tokens(x: Tensor, recipe: str, wanted: int) -> Forms:
    """Of a matrix of activations or of gradients."""
    return _forms(x, GROUPS[recipe][0], wanted)


def of_weights(weights: Sequence[Tensor], recipe: str, wanted: int) -> Forms:
    """Of up to three (N, K) matrices of one dtype, one below another."""
    whole = weights[0] if len(weights) == 1 else torch.cat(list(weights))
    return _forms(whole, GROUPS[recipe][1], wanted)


def of_hidden(pre: Tensor, activation: str, halves: str | None, recipe: str, wanted: int) -> Forms:
    """Of an MLP's hidden values, rounded to the dtype of `pre` first."""
    hidden = hidden_of(pre.float(), ACTIVATIONS[activation].forward, halves).to(pre.dtype)
    return of_tokens(hidden, recipe, wanted)


def of_pre_gradient(
    grad: Tensor,
    pre: Tensor,
    activation: str,
    halves: str | None,
    recipe: str,
    wanted: int,
    wants_hidden: bool,
) -> tuple[Forms, Operand | None]:
    """Of the gradient of `pre`, from that of the hidden values; and those values, transposed."""
    whole = gradient_of_pre(grad.float(), pre.float(), activation, halves).to(pre.dtype)
    hidden = of_hidden(pre, activation, halves, recipe, TRANSPOSED) if wants_hidden else None
    return of_tokens(whole, recipe, wanted), hidden and hidden.transposed
