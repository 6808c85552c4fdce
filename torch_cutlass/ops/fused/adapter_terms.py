"""LoRA's terms beside an FP8 product, whose K cannot go on in 16 bits.

They are those of a stack of weights with no columns, so all its adapters share each thin product.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, bfloat16, float32

from ...compat import any_autocast_enabled, exclude_keys, is_transformed, unsafe_view
from ..dispatch.autocast import autocast_of, lowered
from ..dispatch.autograd import Context, Gradients, single_level_apply
from ..dispatch.shortcut import shortcut
from .stack import Backward, Operands, Projection, as_rows, gemm, stack, term_of


class AdapterTerms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, sharing: Any, x: Tensor, c: Tensor | None, *parts: Any) -> Tensor:
        with shortcut(x, c, *parts):
            operands: Any = Operands(as_rows(x), parts, sharing)
            factors = operands.thin, operands.b.mT
            out = (
                gemm(*factors) if c is None else gemm(*factors, None, as_rows(c), out_dtype=c.dtype)
            )
            out = unsafe_view(out, (*x.shape[:-1], out.shape[1]))
        operands.save(ctx, x)
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        _, needs_x, needs_c, *needs = ctx.needs_input_grad
        saved = Backward(ctx)
        with shortcut(grad, *saved.tensors):
            grads, back, a = saved.gradients(saved.operand(grad), needs)
            grad_x = gemm(back, a).view(*saved.x_shape) if needs_x and back is not None else None
        return None, grad_x, grad if needs_c else None, *grads


_record = single_level_apply(AdapterTerms)


def plus_terms(c: Any, x: Tensor, projections: Sequence[Projection], dtype: torch.dtype) -> Any:
    """`c` and the adapters' terms, side by side. None if there is neither.

    `dtype` is that of the layers' results. `c` has that too, or FP32.
    """
    for each in projections:
        if each.adapter is not None:
            break
    else:
        return c
    autocast = autocast_of(x) if any_autocast_enabled() else None
    if not _can_stack(x, projections, casts=autocast is not None):
        terms = [
            term_of(x, adapter) if adapter else x.new_zeros(*x.shape[:-1], len(weight))
            for weight, _, adapter, _ in projections
        ]
        whole = torch.cat(terms, -1) if len(terms) > 1 else terms[0]
        return whole.to(dtype) if c is None else (c + whole).to(c.dtype)
    x = lowered(x, dtype) if autocast else x
    with exclude_keys(autocast[1]) if autocast else nullcontext():
        bare = [Projection(x.new_empty(len(y.weight), 0), None, y.adapter) for y in projections]
        parts, _, sharing = stack(x, bare, autocast is not None, may_round=True)
        return _record(sharing, x, c, *parts)


def _can_stack(x: Tensor, projections: Sequence[Projection], casts: bool) -> bool:
    for weight, _, adapter, _ in projections:
        if adapter is not None:
            (a, b, _, _), (n, k) = adapter, weight.shape
            # FP32 adapters beside fp16 keep their dtype: their small values need its range.
            is_castable = casts or a.dtype is x.dtype or (a.dtype, x.dtype) == (float32, bfloat16)
            fits = (rank := a.shape[0]) and a.shape == (rank, k) and b.shape == (n, rank)
            if not (is_castable and fits and a.dtype is b.dtype and a.itemsize <= 4):
                return False
    return x.dim() > 1 and not is_transformed()
