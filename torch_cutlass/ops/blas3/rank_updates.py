"""`syrk` and `syr2k`: symmetric products, of which one triangle is computed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat import DispatchKeySet, name_of
from ...planner.standalone import Standalone
from ...planner.views import View
from ..dispatch.arithmetic import emptied, widened
from ..dispatch.autograd import (
    Context,
    Gradients,
    below_autograd,
    differentiate,
    plus,
    primals,
    recorder,
    times,
)
from ..dispatch.checks import Checks
from ..dispatch.library import Result, TensorOp, declare, implement
from ..dispatch.storage import check_storage
from . import operands

_ARGUMENTS = "Tensor? c=None, *, float alpha=1., float beta=1., bool hermitian=False"
SYRK: TensorOp = declare(f"syrk(Tensor a, {_ARGUMENTS}) -> Tensor")
SYR2K: TensorOp = declare(f"syr2k(Tensor a, Tensor b, {_ARGUMENTS}) -> Tensor")


def syrk(
    a: Tensor,
    c: Tensor | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    hermitian: bool = False,
) -> Tensor:
    """Returns `alpha * a @ a.mT + beta * c`, whole and contiguous.

    Args:
        a: Of shape `(..., N, K)` and any strides. It is not read when `alpha` is 0.
        c: Broadcasts to the result, and need not be symmetric. It is not read when `beta` is 0.
        hermitian: Takes `a.mH` in place of `a.mT`.
    """
    return _call(SYRK, (a,), c, alpha, beta, hermitian)


def syr2k(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    hermitian: bool = False,
) -> Tensor:
    """Returns `alpha * (a @ b.mT + b @ a.mT) + beta * c`. The rest is as for `syrk`."""
    return _call(SYR2K, (a, b), c, alpha, beta, hermitian)


def _call(
    op: TensorOp,
    factors: tuple[Tensor, ...],
    c: Tensor | None,
    alpha: complex,
    beta: complex,
    hermitian: bool,
) -> Tensor:
    """The schemas take real scalars, so a complex one is applied outside the op."""
    if not (isinstance(alpha, complex) or isinstance(beta, complex)):
        return op(*factors, c, alpha=alpha, beta=beta, hermitian=hermitian)
    if not (alpha.imag or beta.imag):
        return op(*factors, c, alpha=alpha.real, beta=beta.real, hermitian=hermitian)
    if not factors[0].is_complex():
        Checks(name_of(op)).fail(
            f"alpha is {alpha} and beta is {beta}, but with {factors[0].dtype} factors both must "
            "be real"
        )
    check_storage(name_of(op), c=c)
    product = op(*factors, c, alpha=float(alpha != 0), beta=0, hermitian=hermitian) * alpha
    return product if c is None or beta == 0 else product + beta * c


def _check(op: str, a: Tensor, c: Tensor | None, b: Tensor | None = None, **_: Any) -> list[Result]:
    checks, b = Checks(op), a if b is None else b
    shape = (*operands.check_factors(checks, a, b), a.shape[-2], a.shape[-2])
    if a.shape[-2:] != b.shape[-2:]:
        checks.mismatch(a, b, "both must be (..., N, K) with one N and one K")
    if c is not None:
        checks.addend("c", c, a, shape, a.dtype)
    return [Result(shape, a.dtype)]


def _reference(
    a: Tensor, c: Tensor | None, alpha: float, beta: float, hermitian: bool, b: Tensor | None = None
) -> list[Tensor]:
    if alpha == 0:
        a, b = a[..., :0], None if b is None else b[..., :0]
    product = widened(a) @ operands.mirrored(widened(a if b is None else b), hermitian)
    if b is not None:
        product = product + operands.mirrored(product, hermitian)
    total = alpha * operands.from_lower(product, hermitian)
    return [total if c is None or beta == 0 else total.add(c, alpha=beta)]


def _problem(
    a: View, c: View | None, alpha: float, beta: float, hermitian: bool, b: View | None = None
) -> Standalone:
    if alpha == 0:
        a, b = emptied(a, -1), b and emptied(b, -1)
    return operands.pose("syr2k" if b else "syrk", a, b or a, hermitian, c=c if beta != 0 else None)


class RankUpdate(torch.autograd.Function):
    """Records either op: syrk has no `b`. `keywords` holds those that are not at their default."""

    @staticmethod
    def forward(
        ctx: Context,
        call: tuple[DispatchKeySet, dict[str, Any]],
        a: Tensor,
        b: Tensor | None,
        c: Tensor | None,
    ) -> Any:
        keyset, keywords = call
        op, factors = (SYRK, (a,)) if b is None else (SYR2K, (a, b))
        out = below_autograd(op, keyset, *factors, c, **keywords)
        ctx.save_for_backward(a, b)
        ctx.save_for_forward(a, b)
        ctx.set_materialize_grads(False)
        ctx.shape = out.shape
        ctx.keywords = {"alpha": 1.0, "beta": 1.0, "hermitian": False, **keywords}
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return (None,) * 4
        a, b = ctx.saved_tensors
        _, needs_a, needs_b, needs_c = ctx.needs_input_grad
        alpha, beta, hermitian = ctx.keywords.values()
        both = grad
        if needs_a or needs_b:
            # In fp16 the sum could overflow where the gradients do not.
            both = grad.float() if grad.dtype == torch.float16 else grad
            both = both + (grad.mH if hermitian else grad.mT)

        def gradient(factor: Tensor, partner: Tensor) -> Tensor:
            partner = partner if hermitian else partner.conj()
            return operands.summed_product(both, partner, tuple(factor.shape), alpha)

        # Autograd itself sums the last over the axes that `c` was broadcast along.
        return (
            None,
            gradient(a, a if b is None else b) if needs_a else None,
            gradient(b, a) if needs_b else None,
            times(grad, beta) if needs_c else None,
        )

    @staticmethod
    def jvp(ctx: Context, _: None, *tangents: Tensor | None) -> Tensor | None:
        a_tangent, b_tangent, c_tangent = tangents
        with primals(ctx) as (a, b):
            total = None
            if c_tangent is not None:
                total = times(c_tangent, ctx.keywords["beta"]).expand(ctx.shape)
                total = total.clone(memory_format=torch.contiguous_format)
            for tangent, partner in ((a_tangent, a if b is None else b), (b_tangent, a)):
                if tangent is not None:
                    total = plus(total, SYR2K(tangent, partner, **ctx.keywords))
            return total


_record = recorder(RankUpdate)


def _record_syrk(keyset: DispatchKeySet, a: Tensor, c: Tensor | None = None, **named: Any) -> Any:
    return _record((keyset, named), a, None, c)


def _record_syr2k(
    keyset: DispatchKeySet, a: Tensor, b: Tensor, c: Tensor | None = None, **named: Any
) -> Any:
    return _record((keyset, named), a, b, c)


def _products(a: Tensor, _: Tensor) -> int:
    return operands.triangle_size(a.shape[-2]) * a.shape[-1]


implement(SYRK, partial(_check, "syrk"), _reference, _problem)
differentiate(SYRK, _record_syrk)
operands.describe(SYRK, "...mk, +...mn -> ...mn", _products)

implement(SYR2K, partial(_check, "syr2k"), _reference, _problem)
differentiate(SYR2K, _record_syr2k)
operands.describe(SYR2K, "...mk, ...nk, +...mn -> ...mn", lambda a, b: 2 * _products(a, b))
