"""The derivatives of `a @ b`, as calls of our own ops on views."""

from collections.abc import Callable
from functools import cache
from math import prod

import torch
from torch import Tensor

from ...compat import caller, dispatch_below_in_place
from ...planner.views import TMA_ALIGNMENT_BYTES
from ..dispatch.checks import known
from ..dispatch.shortcut import is_unobserved
from .realign import REALIGN
from .wide_gradients import needs_range, wide_gemm

# An operand's shape and strides: all that its own gradient needs of it.
Form = tuple[tuple[int, ...], tuple[int, ...]]


def form_of(operand: Tensor) -> Form:
    return operand.shape, operand.stride()


def is_column_major(strides: tuple[int, ...]) -> bool:
    return len(strides) > 1 and known(strides[-2] == 1) and not known(strides[-1] == 1)


def shared_operand(grad: Tensor, readers: int) -> Tensor:
    """`grad`, copied once if each of the several GEMMs that read it would have to."""
    if readers < 2 or grad.dim() < 2:
        return grad
    strides = grad.stride()
    pitch, step = strides[-2:]
    if type(pitch) is type(step) is int and step == 1 and pitch and not pitch % TMA_ALIGNMENT_BYTES:
        return grad  # The usual case, with no calls.
    pitch = strides[-1] if is_column_major(strides) else strides[-2]
    is_expanded = any(known(stride == 0) for stride in strides[-2:])
    is_unaligned = grad.itemsize == 2 and known(pitch * 2 % TMA_ALIGNMENT_BYTES != 0)
    return REALIGN(grad) if is_expanded or is_unaligned else grad


def left_gradient(
    grad: Tensor, b: Tensor, a_form: Form, alpha: float = 1.0, onto: Tensor | None = None
) -> Tensor:
    """The gradient of `alpha * a @ b` for `a`, added to `onto`."""
    shape, strides = a_form
    if alpha == 1 and _is_layer(grad, b, a_form, onto):
        with dispatch_below_in_place():
            return _gemm()(grad, b.mT, None, onto)
    grad = _with_both_axes(grad, len(shape), b.dim())
    right = _conjugate(b.mT if b.dim() > 1 else b.unsqueeze(0))
    if len(shape) == 1:
        return _product_in_form(grad, right, ((1, *shape), ()), alpha, onto).squeeze(0)
    return _product_in_form(grad, right, (shape, strides), alpha, onto)


def right_gradient(grad: Tensor, a: Tensor, b_form: Form, alpha: float = 1.0) -> Tensor:
    """The gradient of `alpha * a @ b` for `b`."""
    shape, strides = b_form
    if alpha == 1 and len(shape) == 2 and _are_rows(grad, a):
        if is_column_major(strides):
            return _summed_over_rows(grad, a).mT
        return _summed_over_rows(a, grad)
    grad = _with_both_axes(grad, a.dim(), len(shape))
    left = _conjugate(a.mT if a.dim() > 1 else a.unsqueeze(1))
    if len(shape) == 1:
        return _product_in_form(left, grad, ((*shape, 1), ()), alpha).squeeze(1)
    return _product_in_form(left, grad, (shape, strides), alpha)


def input_gradient(grad: Tensor, weight: Tensor, x_form: Form) -> Tensor:
    """The gradient of `x @ weight.T` for `x`."""
    if not _is_layer(grad, weight, x_form):
        return left_gradient(grad, weight.t(), x_form)
    with dispatch_below_in_place():
        return _gemm()(grad, weight)


def weight_gradient(grad: Tensor, x: Tensor, weight_form: Form) -> Tensor:
    """The gradient of `x @ weight.T` for `weight`."""
    shape, strides = weight_form
    if len(shape) == 2 and _are_rows(grad, x) and strides[1] == 1:
        return _summed_over_rows(grad, x)
    return right_gradient(grad, x, (shape[::-1], strides[::-1])).t()


def product_tangent(
    a: Tensor,
    b: Tensor,
    a_tangent: Tensor | None,
    b_tangent: Tensor | None,
    out: Tensor,
    alpha: float = 1.0,
    addend: Tensor | None = None,
) -> Tensor:
    """The tangent of `out = alpha * a @ b + ...`, where the rest has the tangent `addend`."""
    total = None if addend is None else addend.to(out.dtype, copy=True)
    for left, right in ((a_tangent, b), (a, b_tangent)):
        if left is not None and right is not None:
            total = torch.ops.cutlass.gemm(left, right, c=total, alpha=alpha, out_dtype=out.dtype)
    if total is None:
        return torch.zeros_like(out)
    return total.expand_as(out).contiguous()


@cache
def _gemm() -> Callable[..., Tensor]:
    """It is declared after this module is imported."""
    return caller(torch.ops.cutlass.gemm.default)


def _is_layer(grad: Tensor, matrix: Tensor, x_form: Form, onto: Tensor | None = None) -> bool:
    """Whether the gradient for `x` is one bare product. Views cost the host more than it does."""
    strides = x_form[1]
    return (
        is_unobserved(grad, matrix, onto)
        and matrix.dim() == 2
        and len(strides) > 1
        and strides[-1] == 1
        and _share_real_dtype(grad, matrix)
    )


def _are_rows(grad: Tensor, x: Tensor) -> bool:
    """Whether `_summed_over_rows` takes them."""
    return (
        is_unobserved(grad, x)
        and x.dim() > 1
        and _share_real_dtype(grad, x)
        and (x.dim() == 2 or (x.numel() > 0 and grad.numel() > 0))
    )


def _share_real_dtype(left: Tensor, right: Tensor) -> bool:
    return (dtype := left.dtype) is right.dtype and not dtype.is_complex


def _summed_over_rows(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, with the leading axes of both as rows."""
    with dispatch_below_in_place():
        if left.dim() > 2:
            left, right = left.reshape(-1, left.shape[-1]), right.reshape(-1, right.shape[-1])
        return _gemm()(left.mT, right)


def _conjugate(x: Tensor) -> Tensor:
    """`x.conj()`, without the cost of a dispatch for a real tensor."""
    return x.conj() if x.dtype.is_complex else x


def _with_both_axes(grad: Tensor, a_rank: int, b_rank: int) -> Tensor:
    """Restores the axes that `torch.matmul` drops for a vector."""
    grad = grad.unsqueeze(-1) if b_rank == 1 else grad
    return grad.unsqueeze(-2) if a_rank == 1 else grad


def _product_in_form(
    left: Tensor, right: Tensor, form: Form, alpha: float, onto: Tensor | None = None
) -> Tensor:
    """`alpha * left @ right + onto`, summed over the batch axes that `form` was broadcast along.

    It has the form's layout, so that autograd can keep a weight's gradient without a copy.
    """
    shape, strides = form
    rank = max(left.dim(), right.dim())
    gemm: Callable[..., Tensor] = torch.ops.cutlass.gemm.default
    if left.dtype is not right.dtype and needs_range(left, right):
        gemm = wide_gemm
    if rank > 2 and len(shape) == 2 and hasattr(left, "placements"):  # It is a DTensor.
        gemm = torch.ops.cutlass._summed_gemm.default
    elif rank > 2:
        left, right = batches_folded(left, right, (1,) * (rank - len(shape)) + shape[:-2])
    if onto is not None and onto.dim() > 2:  # Drops the folded axes.
        onto = onto.view(*(size for size in shape[:-2] if size != 1), *shape[-2:])
    if is_column_major(strides):
        product = gemm(right.mT, left.mT, None, None if onto is None else onto.mT, alpha=alpha).mT
    else:
        product = gemm(left, right, None, onto, alpha=alpha)
    return product if product.dim() == len(shape) else product.view(shape)


def batches_folded(left: Tensor, right: Tensor, batch: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Moves into K the batch axes on which `batch` is 1, so that the GEMM itself sums over them."""
    rank = len(batch) + 2
    folded = [axis for axis, size in enumerate(batch) if size == 1]
    if not folded:
        return left, right
    left, right = (x if x.dim() == rank else x[(None,) * (rank - x.dim())] for x in (left, right))
    kept = [axis for axis in range(rank - 2) if axis not in folded]

    def fold(x: Tensor) -> Tensor:
        # The vmap behind `autograd.grad(is_grads_batched=True)` has no rule for `flatten`.
        x = x.permute(*kept, *folded, -2, -1)
        *sizes, columns = x.shape
        return x.reshape(*sizes[: len(kept)], prod(sizes[len(kept) :]), columns)

    return fold(left.mT).mT, fold(right)
