"""`symm` and `trmm`: products with a square factor, of which one triangle is read."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat import DispatchKeySet
from ..dispatch.arithmetic import widened
from ..dispatch.autograd import (
    Context,
    Gradients,
    below_autograd,
    differentiate,
    plus,
    primals,
    recorder,
)
from ..dispatch.checks import Checks, shape_of
from ..dispatch.library import Result, TensorOp, declare, implement
from . import operands

_ARGUMENTS = "Tensor a, Tensor b, *, bool left=True, bool upper=False"
SYMM: TensorOp = declare(f"symm({_ARGUMENTS}, bool hermitian=False) -> Tensor")
TRMM: TensorOp = declare(f"trmm({_ARGUMENTS}, bool unit_diagonal=False) -> Tensor")


def symm(
    a: Tensor, b: Tensor, *, left: bool = True, upper: bool = False, hermitian: bool = False
) -> Tensor:
    """Returns `s @ b`, or `b @ s`, where one triangle of `a` stands for the symmetric `s`.

    Args:
        a: Square matrices. Their batch axes broadcast with those of `b`.
        left: Whether `s` is the left factor.
        upper: Whether the upper triangle is read. The other may hold anything.
        hermitian: Conjugates the mirror image, and ignores the diagonal's imaginary part.
    """
    return SYMM(a, b, left=left, upper=upper, hermitian=hermitian)


def trmm(
    a: Tensor, b: Tensor, *, left: bool = True, upper: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """Returns `a.tril() @ b`. `left` and `upper` are as for `symm`.

    With `unit_diagonal`, ones take the place of the diagonal, which is not read.
    """
    return TRMM(a, b, left=left, upper=upper, unit_diagonal=unit_diagonal)


def _check(op: str, a: Tensor, b: Tensor, left: bool, **_: Any) -> list[Result]:
    checks = Checks(op)
    batch = operands.check_factors(checks, a, b)
    if a.shape[-2] != a.shape[-1]:
        checks.fail(f"a has shape {shape_of(a)}, but must be square, (..., N, N)")
    if b.shape[-2 if left else -1] != a.shape[-1]:
        wanted = "(..., N, M)" if left else "(..., M, N)"
        checks.mismatch(a, b, f"with left={left} they must be (..., N, N) and {wanted}")
    return [Result((*batch, *b.shape[-2:]), a.dtype)]


def _reference(
    a: Tensor,
    b: Tensor,
    left: bool,
    upper: bool,
    hermitian: bool | None = None,
    unit_diagonal: bool = False,
) -> list[Tensor]:
    lower, b = widened(a.mT if upper else a), widened(b)
    square = lower.tril() if hermitian is None else operands.from_lower(lower, hermitian)
    if unit_diagonal:
        square.diagonal(0, -2, -1).fill_(1)
    square = square.mT if upper else square
    return [square @ b if left else b @ square]


def _triangle(x: Tensor, upper: bool, is_strict: bool = False) -> Tensor:
    return x.triu(int(is_strict)) if upper else x.tril(-int(is_strict))


class SquareProduct(torch.autograd.Function):
    """Records either op. `keywords` holds those that differ from their defaults."""

    @staticmethod
    def forward(
        ctx: Context, call: tuple[TensorOp, DispatchKeySet, dict[str, bool]], a: Tensor, b: Tensor
    ) -> Any:
        op, keyset, keywords = call
        _, needs_a, needs_b = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.save_for_forward(a, b)
        ctx.set_materialize_grads(False)
        ctx.call = op, {"left": True, "upper": False, **keywords}, tuple(a.shape)
        return below_autograd(op, keyset, a, b, **keywords)

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        (a, b), (op, keywords, a_shape) = ctx.saved_tensors, ctx.call
        upper, hermitian = keywords["upper"], keywords.get("hermitian", False)
        a_grad = b_grad = None
        if grad is not None and b is not None:
            left, right = (grad, b.mH) if keywords["left"] else (b.mH, grad)
            is_doubled = op is SYMM and grad.dtype == torch.float16
            dtype = torch.float32 if is_doubled else None  # The sum below could overflow fp16.
            whole = operands.summed_product(left, right, a_shape, out_dtype=dtype)
            if op is TRMM:
                a_grad = _triangle(whole, upper, keywords.get("unit_diagonal", False))
            else:
                # An element off the diagonal stands for two. This counts one on it twice.
                both = whole + (whole.mH if hermitian else whole.mT)
                a_grad = _triangle(both, upper, True) + both.tril().triu() / 2
        # Autograd itself sums this one over the axes that `b` was broadcast along.
        if grad is not None and a is not None and op is TRMM:
            b_grad = TRMM(a.mH, grad, **{**keywords, "upper": not upper})
        elif grad is not None and a is not None:
            b_grad = SYMM(a if hermitian else a.conj(), grad, **keywords)
        return None, a_grad, b_grad

    @staticmethod
    def jvp(ctx: Context, _: None, a_tangent: Tensor | None, b_tangent: Tensor | None) -> Any:
        op, keywords, _shape = ctx.call
        with primals(ctx) as (a, b):
            of_b = None if b_tangent is None else op(a, b_tangent, **keywords)
            if a_tangent is None:
                return of_b
            if keywords.get("unit_diagonal"):
                a_tangent = _triangle(a_tangent, keywords["upper"], is_strict=True)
                keywords = {**keywords, "unit_diagonal": False}
            return plus(op(a_tangent, b, **keywords), of_b)


_record = recorder(SquareProduct)


def _record_call(op: TensorOp, keyset: DispatchKeySet, a: Tensor, b: Tensor, **named: bool) -> Any:
    return _record((op, keyset, named), a, b)


def _trmm_products(a: Tensor, b: Tensor) -> int:
    return (a.shape[-1] + 1) * b.shape[-2] * b.shape[-1] // 2


_EQUATION = "...ij, ...mn -> ...mn"

implement(SYMM, partial(_check, "symm"), _reference, partial(operands.pose, "symm"))
differentiate(SYMM, partial(_record_call, SYMM))
operands.describe(SYMM, _EQUATION, lambda a, b: a.shape[-1] * b.shape[-2] * b.shape[-1])

implement(TRMM, partial(_check, "trmm"), _reference, partial(operands.pose, "trmm"))
differentiate(TRMM, partial(_record_call, TRMM))
operands.describe(TRMM, _EQUATION, _trmm_products)
