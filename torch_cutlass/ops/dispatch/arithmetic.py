"""The arithmetic that the CPU references and the planner's problems share."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...catalog.dtypes import DTYPES, RESULT_TYPES, DType
from ...catalog.epilogues.definitions.linear import LINEAR
from ...catalog.epilogues.evaluation import Factor
from ...planner.views import View
from .epilogues import run_epilogue
from .row_by_row import matmul


def is_integer(x: Tensor) -> bool:
    return not (x.dtype.is_floating_point or x.dtype.is_complex)


def wide_dtype(operand: torch.dtype) -> torch.dtype:
    return torch.float64 if operand == torch.float64 else torch.float32


def widened(x: Tensor) -> Tensor:
    """`x` in the type that its products accumulate in. Integers wrap only when stored."""
    return x.long() if is_integer(x) else x.to(torch.promote_types(x.dtype, torch.float32))


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    return matmul(widened(a), widened(b))


def pre_activation(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Tensor:
    """`alpha * a @ b + beta * c + bias`, unrounded."""
    number = int if is_integer(a) else float
    if alpha == 0:  # As in BLAS, the operands are not read.
        a, b = a.narrow(-1, 0, 0), b.narrow(-min(b.dim(), 2), 0, 0)
    terms: dict[str, Any] = {"bias": bias, "c": c if beta != 0 else None}
    inputs: dict[str, Any] = {name: widened(x) for name, x in terms.items() if x is not None}
    for name, scalar in (("alpha", alpha or 1), ("beta", beta)):
        inputs[name] = Factor if scalar == 1 else number(scalar)
    return run_epilogue(LINEAR, [wide_product(a, b)], inputs)[0]


def linear_epilogue(product: Tensor, bias: Tensor | None, activation: str | None) -> list[Tensor]:
    """`activation(product + bias)`, and then the activation's input, in the product's dtype."""
    inputs = {"alpha": Factor, "bias": None if bias is None else bias.to(product.dtype)}
    return run_epilogue(LINEAR, [product], inputs, activation, wanted=["pre"])


def factors(a: View, b: View, alpha: float) -> tuple[View, View]:
    """What a plan reads of `alpha * a @ b`: with an `alpha` of 0, none of K."""
    return (a, b) if alpha != 0 else (emptied(a, -1), emptied(b, -min(len(b.shape), 2)))


def emptied(x: View, axis: int) -> View:
    shape = list(x.shape)
    shape[axis] = 0
    return replace(x, shape=tuple(shape))


def default_result(operand: View) -> DType:
    return DTYPES[RESULT_TYPES[operand.dtype.name][0]]
