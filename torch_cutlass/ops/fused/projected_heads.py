"""From an attention layer's input to its q, k and v: one launch, and one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ...catalog.epilogues.definitions.heads import HEAD_DIMS
from ...compat import (
    any_requires_grad,
    caller,
    dispatch_below_in_place,
    hidden_from_dynamo,
    is_transformed,
)
from ..dispatch.autograd import Context, Gradients, single_level_apply
from ..dispatch.shortcut import shortcut
from ..rowwise.formulas import Norm
from ..rowwise.heads_ops import PREPARE_HEADS_GRAD
from .heads_gemm import HEADS_GEMM
from .stack import PARTS, Backward, Operands, Projection, gemm, joined

_heads_gemm, _heads_grad = caller(HEADS_GEMM), caller(PREPARE_HEADS_GRAD)
_PLAIN = (Tensor, torch.nn.Parameter)
_NO_NORM = Norm(None, None, None)  # type: ignore[arg-type]


@hidden_from_dynamo
def project_heads(
    x: Tensor,
    projections: Sequence[Projection],
    widths: Sequence[int],
    head_dim: int,
    norms: Sequence[Norm | None],
    cos: Tensor | None,
    sin: Tensor | None,
    *,
    out_dtypes: Sequence[torch.dtype],
    interleaved: bool = False,
    heads_first: bool = False,
    half_tables: bool = False,
) -> Sequence[Tensor] | None:
    """`prepare_heads` of three projections, or of one that has three `widths`.

    None unless the kernel computes just that. `x` is plain, and is multiplied in its own dtype.
    """
    dtype, (q_norm, k_norm, *_) = x.dtype, (*norms, None, None)
    q_norm, k_norm = q_norm or _NO_NORM, k_norm or _NO_NORM
    if head_dim not in HEAD_DIMS or interleaved or out_dtypes.count(dtype) < 3:
        return None
    if q_norm.centers or k_norm.centers or not (q_norm.bias is k_norm.bias is None):
        return None
    if cos is not None and cos.shape[-1] * (1 + half_tables) != head_dim:
        return None
    tensors = [q_norm.weight, k_norm.weight, cos, sin]
    for weight, bias, adapter, precision in projections:
        if adapter or precision or weight.shape[1] != x.shape[2] or weight.stride(1) != 1:
            return None
        tensors += weight, bias
    for each in tensors:
        if each is not None and (type(each) not in _PLAIN or each.dtype is not dtype):
            return None
    if is_transformed():
        return None
    settings = q_norm.eps, q_norm.offset, k_norm.eps, k_norm.offset, head_dim, heads_first
    if is_grad_enabled() and any_requires_grad(x, *tensors):
        results: Sequence[Tensor] = _record(settings, widths, x, *tensors)
        return results[:3]
    return _launch(settings, widths, x, tensors, saves=False)[:3]


def _launch(
    settings: Sequence[Any], widths: Sequence[int], x: Tensor, tensors: Sequence[Any], saves: bool
) -> Sequence[Tensor]:
    weights, biases = tensors[4::2], tensors[5::2]
    with dispatch_below_in_place():
        if len(weights) == 1:
            weights = weights[0].split_with_sizes(widths)
            biases = (None,) * 3 if biases[0] is None else biases[0].split_with_sizes(widths)
        results: Sequence[Tensor] = _heads_gemm(
            x, *weights, *biases, *tensors[:4], *settings, saves
        )
        return results


class ProjectedHeads(torch.autograd.Function):
    """The norms' inputs are results too, so that second derivatives pass through them."""

    @staticmethod
    def forward(
        ctx: Context, settings: Sequence[Any], widths: Sequence[int], x: Tensor, *tensors: Any
    ) -> tuple[Tensor | None, ...]:
        q, k, v, q_pre, k_pre = _launch(settings, widths, x, tensors, saves=True)
        pres = None if settings[0] is None else q_pre, None if settings[2] is None else k_pre
        parts: list[Any] = [None] * (PARTS * len(weights := tensors[4::2]))
        parts[::PARTS] = weights
        Operands(x, parts, None).save(ctx, x, *pres, *tensors[:4])
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.widths, ctx.like = settings, widths, (x.dtype, x.device)
        return q, k, v, *pres

    @staticmethod
    def backward(ctx: Context, *grads: Any) -> Gradients:
        _, _, needs_x, needs_q_norm, needs_k_norm, _, _, *needs = ctx.needs_input_grad
        saved, (dtype, device), widths = Backward(ctx), ctx.like, ctx.widths
        (batch, tokens, _), (*others, cos, sin) = saved.x_shape, saved.others
        q_eps, q_offset, k_eps, k_offset, head_dim, _ = ctx.settings
        of_heads = [
            torch.zeros(head_dim, dtype=dtype, device=device).expand(
                batch, n // head_dim, tokens, -1
            )
            if grad is None
            else grad
            for grad, n in zip(grads, widths, strict=False)
        ]
        is_half = cos is not None and cos.shape[-1] < head_dim
        settings = q_eps, False, q_offset, k_eps, False, k_offset, False, is_half
        dtypes = dtype, dtype if needs_q_norm else None, None, dtype if needs_k_norm else None, None
        grad_x, trained = None, [False] * (PARTS * len(needs[::2]))
        trained[::PARTS] = needs[::2]
        with shortcut(*grads, *saved.tensors):
            packed, of_q_norm, _, of_k_norm, _ = _heads_grad(
                *of_heads, *others, cos, sin, *settings, *dtypes
            )
            grad = _plus_direct(packed.view(batch * tokens, -1), grads[3:], widths)
            of_layers: list[Any] = [None] * len(needs)
            of_layers[::2] = saved.gradients(grad, trained)[0][::PARTS]
            if needs_x:
                grad_x = gemm(grad, joined(saved.weights, dtype)).view(*saved.x_shape)
            if True in needs[1::2]:
                sums = grad.sum(0).split_with_sizes(widths if len(needs) > 2 else [sum(widths)])
                of_layers[1::2] = [
                    y if is_needed else None for y, is_needed in zip(sums, needs[1::2], strict=True)
                ]
        of_norms = of_q_norm if needs_q_norm else None, of_k_norm if needs_k_norm else None
        return None, None, grad_x, *of_norms, None, None, *of_layers


def _plus_direct(grad: Tensor, of_pres: Sequence[Tensor | None], widths: Sequence[int]) -> Tensor:
    """With what second derivatives bring to the norms' inputs."""
    if of_pres[0] is of_pres[1] is None:
        return grad
    pieces = list(grad.split_with_sizes(widths, 1))
    for index, direct in enumerate(of_pres):
        if direct is not None:
            pieces[index] = pieces[index] + direct.transpose(1, 2).reshape(pieces[index].shape)
    return torch.cat(pieces, 1)


_record = single_level_apply(ProjectedHeads)
