"""Quantizes the operands of FP8 training, each in one call. Nothing here has a gradient.

FP8 tensor cores read both operands along K, and scales may not vary along it within a block. So a
matrix that forward and backward products both take is quantized twice: as it is, and transposed.
Values have the bits that `quantize` gives, in rows that are padded so that TMA can read them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat import caller
from ...planner.launcher.forms import STRAIGHT as STRAIGHT
from ...planner.launcher.forms import TRANSPOSED as TRANSPOSED
from ...planner.launcher.forms import WIDE as WIDE
from . import operand_ops
from .operand_ops import FP8 as FP8
from .operand_ops import GROUPS as GROUPS

# Values with K as their last axis, and their scales.
Operand = tuple[Tensor, Tensor]

_of_tokens = caller(operand_ops.QUANTIZE_TOKENS)
_of_weights = caller(operand_ops.QUANTIZE_WEIGHTS)
_of_hidden = caller(operand_ops.QUANTIZE_HIDDEN)
_of_pre_gradient = caller(operand_ops.QUANTIZE_PRE_GRADIENT)


class Forms(NamedTuple):
    """One that is not wanted is None."""

    straight: Operand | None
    transposed: Operand | None
    wide: Tensor | None = None


def _forms(results: Sequence[Tensor], wanted: int, wide: Tensor | None) -> Forms:
    return Forms(
        (results[0], results[1]) if wanted & STRAIGHT else None,
        (results[2], results[3]) if wanted & TRANSPOSED else None,
        wide if wanted & WIDE else None,
    )


def of_tokens(x: Tensor, recipe: str, wanted: int) -> Forms:
    """Of a matrix of activations or of gradients."""
    return _forms(_of_tokens(x, recipe, wanted) if wanted & ~WIDE else (), wanted, x)


def of_weights(weights: Sequence[Tensor], recipe: str, wanted: int) -> Forms:
    """Of up to three (N, K) matrices of one dtype, one below another."""
    wide = torch.cat(list(weights)) if wanted & WIDE and len(weights) > 1 else weights[0]
    return _forms(_of_weights(recipe, wanted, *weights) if wanted & ~WIDE else (), wanted, wide)


def of_hidden(pre: Tensor, activation: str, halves: str | None, recipe: str, wanted: int) -> Forms:
    """Of an MLP's hidden values, rounded to the dtype of `pre` first."""
    results = _of_hidden(pre, activation, halves, recipe, wanted)
    return _forms(results, wanted, results[4])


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
    results = _of_pre_gradient(grad, pre, activation, halves, recipe, wanted, wants_hidden)
    return _forms(results, wanted, results[4]), results[5:] if wants_hidden else None
