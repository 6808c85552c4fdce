"""What the four ops have in common."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...catalog.dtypes import COMPLEX_TYPES
from ...compat import OpOverload
from ...planner.standalone import Standalone
from ...planner.views import View
from ...runtime.dtypes import REAL_DTYPES, torch_dtypes
from ...runtime.tuning import tuned_choices
from ..dense.derivatives import batches_folded
from ..dense.gemm import gemm
from ..dense.wide_gradients import needs_range, wide_gemm
from ..dispatch.axes import Axes, LabelledCall
from ..dispatch.checks import Checks, shape_of
from ..dispatch.describe import describe_axes

DTYPES = (*REAL_DTYPES, *torch_dtypes(COMPLEX_TYPES))


def check_factors(checks: Checks, a: Tensor, b: Tensor) -> tuple[int, ...]:
    """Returns the batch axes of their product."""
    checks.dtype("a", a.dtype, DTYPES)
    if b.dtype != a.dtype:
        checks.fail(f"b is {b.dtype} and a is {a.dtype}; cast them to one dtype")
    for name, factor in (("a", a), ("b", b)):
        if factor.dim() < 2:
            checks.fail(f"{name} has shape {shape_of(factor)}, but must have at least two axes")
    return checks.batch(a, b)


def pose(op: str, a: View, b: View, hermitian: bool = False, **others: Any) -> Standalone:
    from ...planner.blas3.call import Blas3Call
    from ...planner.blas3.problem import Blas3Problem

    hermitian = hermitian and a.dtype.name in COMPLEX_TYPES
    return Blas3Problem(Blas3Call(op, a, b, hermitian=hermitian, **others), tuned_choices)


def mirrored(x: Tensor, hermitian: bool) -> Tensor:
    # Below the dispatcher's key for it, a lazy conjugation would be lost.
    return x.mT.conj_physical() if hermitian else x.mT


def from_lower(x: Tensor, hermitian: bool) -> Tensor:
    """The symmetric or Hermitian matrix that the lower triangle of `x` stands for."""
    whole = x.tril() + mirrored(x.tril(-1), hermitian)
    if hermitian and x.is_complex():
        torch.view_as_real(whole.diagonal(0, -2, -1))[..., 1].zero_()
    return whole


def summed_product(
    left: Tensor,
    right: Tensor,
    shape: tuple[int, ...],
    alpha: float = 1,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`alpha * left @ right`, summed over the batch axes that `shape` was broadcast along."""
    if (rank := max(left.dim(), right.dim())) > 2:
        left, right = batches_folded(left, right, (1,) * (rank - len(shape)) + shape[:-2])
    if needs_range(left, right):
        product = wide_gemm(left, right, alpha=alpha)
    else:
        product = gemm(left, right, alpha=alpha, out_dtype=out_dtype)
    return product.view(shape) if rank > 2 else product


class _BatchAxes(Axes):
    """The axes of a square matrix are tied to each other, so only batches can be split."""

    def label(self, arguments: Mapping[str, Any]) -> LabelledCall:
        call = super().label({**arguments, "n": 1})
        return replace(call, sizes={x: n for x, n in call.sizes.items() if isinstance(x, int)})


def describe(op: OpOverload, equation: str, products: Callable[[Tensor, Tensor], int]) -> None:
    """As the shared one. `products` counts the multiplications of one batch, from `a` and `b`."""
    axes = _BatchAxes(op, equation, activated=False)

    def all_products(arguments: Mapping[str, Any]) -> int:
        a = arguments["a"]
        return prod(axes.label(arguments).sizes.values()) * products(a, arguments.get("b", a))

    describe_axes(axes, all_products)


def triangle_size(side: int) -> int:
    return side * (side + 1) // 2
