"""`symm` and `trmm`: products with a square factor, of which one triangle is read."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..dispatch.arithmetic import widened
from ..dispatch.autograd import differentiate, plus
from ..dispatch.checks import Checks, shape_of
from ..dispatch.derivatives import Derivatives, product_rule, record_by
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


def _square_gradient(
    grad: Tensor, a: Tensor, b: Tensor, left: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """That of a whole matrix in the place of `a`."""
    factors = (grad, b.mH) if left else (b.mH, grad)
    return operands.summed_product(*factors, tuple(a.shape), out_dtype=dtype)


# In both rules, autograd itself sums the gradient of `b` over the axes that it was broadcast along.
def _symm_gradients(
    grad: Tensor, needs: Collection[str], a: Tensor, b: Tensor, **keywords: bool
) -> Derivatives:
    found, hermitian = {}, keywords["hermitian"]
    if "a" in needs:
        dtype = torch.float32 if grad.dtype == torch.float16 else None  # The sum could overflow.
        whole = _square_gradient(grad, a, b, keywords["left"], dtype)
        # An element off the diagonal stands for two. This counts one on it twice.
        both = whole + (whole.mH if hermitian else whole.mT)
        found["a"] = _triangle(both, keywords["upper"], True) + both.tril().triu() / 2
    if "b" in needs:
        found["b"] = SYMM(a if hermitian else a.conj(), grad, **keywords)
    return found


def _trmm_gradients(
    grad: Tensor, needs: Collection[str], a: Tensor, b: Tensor, upper: bool, **keywords: bool
) -> Derivatives:
    found = {}
    if "a" in needs:
        whole = _square_gradient(grad, a, b, keywords["left"])
        found["a"] = _triangle(whole, upper, keywords["unit_diagonal"])
    if "b" in needs:
        found["b"] = TRMM(a.mH, grad, upper=not upper, **keywords)
    return found


def _trmm_tangent(out: Tensor, tangents: Derivatives, **call: Any) -> Tensor | None:
    if not (call["unit_diagonal"] and "a" in tangents):
        return product_rule(TRMM, out, tangents, **call)
    strict = _triangle(tangents["a"], call["upper"], is_strict=True)
    of_b = TRMM(**call | {"b": tangents["b"]}) if "b" in tangents else None
    return plus(TRMM(**call | {"a": strict, "unit_diagonal": False}), of_b)


def _trmm_products(a: Tensor, b: Tensor) -> int:
    return (a.shape[-1] + 1) * b.shape[-2] * b.shape[-1] // 2


_EQUATION = "...ij, ...mn -> ...mn"

implement(SYMM, partial(_check, "symm"), _reference, partial(operands.pose, "symm"))
differentiate(SYMM, record_by(SYMM, _symm_gradients, a=["b"], b=["a"]))
operands.describe(SYMM, _EQUATION, lambda a, b: a.shape[-1] * b.shape[-2] * b.shape[-1])

implement(TRMM, partial(_check, "trmm"), _reference, partial(operands.pose, "trmm"))
differentiate(TRMM, record_by(TRMM, _trmm_gradients, _trmm_tangent, a=["b"], b=["a"]))
operands.describe(TRMM, _EQUATION, _trmm_products)
