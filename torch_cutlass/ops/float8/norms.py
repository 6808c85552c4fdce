"""A norm whose kernel writes the operand of the FP8 products that read it.

Its result carries that operand. Unless it is wanted wide too, the result has no values of its own,
and only stands in autograd's graph: the caller must know that nothing else will read it. The
products save what the norm saves anyway, and make the transposed form in the backward pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from ...compat import any_requires_grad, caller, hidden_from_dynamo
from ..dispatch.autograd import Context, single_level_apply
from ..dispatch.shortcut import shortcut
from ..rowwise.norm import Norm, Normalize, prepare_backward
from .norm_ops import NORMALIZE_QUANTIZED, QUANTIZE_NORMED
from .operands import TRANSPOSED, Forms, Operand

_normalize, _of_normed = caller(NORMALIZE_QUANTIZED), caller(QUANTIZE_NORMED)
_NORMED = "cutlass_normed"


class _Normed(NamedTuple):
    straight: Operand
    stream: Tensor
    terms: Tensor


def _run(tensors: tuple[Any, ...], settings: tuple[Any, ...], form: tuple[Any, ...]) -> Any:
    x, (dtype, _, is_wide_too) = tensors[0], form
    with shortcut(*tensors):
        y, stream, values, scales, terms = _normalize(*tensors, *settings, *form)
        if not is_wide_too:
            y = x.new_empty_strided(x.shape, (0,) * x.dim(), dtype=dtype)
    vars(y)[_NORMED] = _Normed((values, scales), x if tensors[1] is None else stream, terms)
    return y, stream


class NormalizeQuantized(Normalize):
    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        """Its arguments lie where `Normalize.backward` has their gradients."""
        x, addend, _, weight, bias, settings, form, alias, _ = arguments
        y, stream = _run(tensors := (x, addend, weight, bias), settings, form)
        if addend is None:
            stream = x if alias and x.requires_grad else None
        prepare_backward(ctx, tensors, stream, settings)
        return y, stream


_record = single_level_apply(NormalizeQuantized)


@hidden_from_dynamo
def normalize_quantized(
    x: Tensor,
    norm: Norm,
    form: tuple[torch.dtype, str, bool],
    addend: Tensor | None,
    addend_scale: float,
    alias: bool,
) -> tuple[Tensor, Tensor]:
    """As `normalize`. `form` is the result's dtype, the recipe, and whether it is wide too."""
    weight, bias, eps, centers, offset = norm
    settings = eps, centers, offset, addend_scale
    if is_grad_enabled() and any_requires_grad(x, addend, weight, bias):
        y, stream = _record(x, addend, None, weight, bias, settings, form, alias, None)
        return y, x if stream is None else stream
    y, stream = _run((x, addend, weight, bias), settings, form)
    return y, x if addend is None else stream


def quantized_tokens(x: Tensor, recipe: str, wanted: int) -> Forms | None:
    """Of such a norm's result, or else None. The transposed form is only for `saved_tokens`."""
    normed: _Normed | None = x.__dict__.get(_NORMED)
    return normed and Forms(normed.straight, normed[1:] if wanted & TRANSPOSED else None)


def saved_tokens(saved: Any, recipe: str, dtype: torch.dtype) -> Any:
    """The transposed form of a product's input, which had `dtype`."""
    stream, terms = saved
    if stream.itemsize == 1:
        return saved
    return _of_normed(stream.reshape(-1, stream.shape[-1]), terms, dtype, recipe)
