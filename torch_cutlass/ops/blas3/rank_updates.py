"""`syrk` and `syr2k`: symmetric products, of which one triangle is computed."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat import name_of
from ...planner.standalone import Standalone
from ...planner.views import View
from ..dispatch.arithmetic import emptied, widened
from ..dispatch.autograd import differentiate, plus, times
from ..dispatch.checks import Checks
from ..dispatch.derivatives import Derivatives, record_by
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


def _partners(a: Tensor, b: Tensor | None) -> dict[str, Tensor]:
    """What each factor is multiplied by. syrk has no `b`."""
    return {"a": a} if b is None else {"a": b, "b": a}


def _gradients(grad: Tensor, needs: Collection[str], **call: Any) -> Derivatives:
    # Autograd itself sums this one over the axes that `c` was broadcast along.
    found = {"c": times(grad, call["beta"])} if "c" in needs else {}
    if "a" in needs or "b" in needs:
        # In fp16 the sum could overflow where the gradients do not.
        both = grad.float() if grad.dtype == torch.float16 else grad
        both = both + (grad.mH if call["hermitian"] else grad.mT)
        for name, partner in _partners(call["a"], call.get("b")).items():
            if name in needs:
                right, shape = partner if call["hermitian"] else partner.conj(), call[name].shape
                found[name] = operands.summed_product(both, right, tuple(shape), call["alpha"])
    return found


def _tangent(
    out: Tensor,
    tangents: Derivatives,
    a: Tensor,
    c: object,
    b: Tensor | None = None,
    **keywords: Any,
) -> Tensor | None:
    total = None
    if "c" in tangents:
        total = times(tangents["c"], keywords["beta"]).expand(out.shape)
        total = total.clone(memory_format=torch.contiguous_format)
    for name, partner in _partners(a, b).items():
        if name in tangents:
            total = plus(total, SYR2K(tangents[name], partner, **keywords))
    return total


def _products(a: Tensor, _: Tensor) -> int:
    return operands.triangle_size(a.shape[-2]) * a.shape[-1]


implement(SYRK, partial(_check, "syrk"), _reference, _problem)
differentiate(SYRK, record_by(SYRK, _gradients, _tangent, a=["a"]))
operands.describe(SYRK, "...mk, +...mn -> ...mn", _products)

implement(SYR2K, partial(_check, "syr2k"), _reference, _problem)
differentiate(SYR2K, record_by(SYR2K, _gradients, _tangent, a=["b"], b=["a"]))
operands.describe(SYR2K, "...mk, ...nk, +...mn -> ...mn", lambda a, b: 2 * _products(a, b))
