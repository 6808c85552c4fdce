"""`_extended_gemm`: `a @ b + a2 @ b2 + bias + c` of matrices, as one sum along K.

The result has the dtype of `c`, which may be FP32 beside 16-bit operands.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...compat import OpOverload, schema_of
from ...planner.problem import Extension, Problem
from ...planner.views import View
from ...runtime.dtypes import REAL_DTYPES
from ..dispatch.arithmetic import pre_activation
from ..dispatch.autocast import follow_autocast
from ..dispatch.autograd import differentiate_as
from ..dispatch.checks import Checks, shape_of
from ..dispatch.describe import describe_by_sample
from ..dispatch.flops import Products
from ..dispatch.library import Result, TensorOp, declare, implement
from .gemm import gemm

EXTENDED_GEMM: TensorOp = declare(
    "_extended_gemm(Tensor a, Tensor b, Tensor a2, Tensor b2, Tensor? bias=None, Tensor? c=None)"
    " -> Tensor"
)


def check_matrices(checks: Checks, **operands: Tensor | None) -> None:
    given = {name: x for name, x in operands.items() if x is not None}
    checks.operands(REAL_DTYPES, **given)
    for name, x in given.items():
        if x.dim() != 2:
            checks.fail(f"{name} has shape {shape_of(x)}, but must be a matrix")


def check_extension(
    checks: Checks, a2: Tensor | None, b2: Tensor | None, shape: tuple[int, ...]
) -> None:
    """`shape` is that of the product."""
    if a2 is not None and b2 is not None:
        checks.exact_shape("a2", a2, (shape[0], b2.shape[0]), "the product's rows by those of b2")
        checks.exact_shape("b2", b2, (a2.shape[1], shape[1]), "the product's columns")
    elif a2 is not None or b2 is not None:
        checks.fail("a2 and b2 must be given together")


def along_k(a: Tensor, b: Tensor, a2: Tensor | None, b2: Tensor | None) -> tuple[Tensor, Tensor]:
    """Copies that hold both parts."""
    return (a, b) if a2 is None or b2 is None else (torch.cat([a, a2], 1), torch.cat([b, b2]))


def extended(problem: Problem, a2: View | None, b2: View | None, b2_up: View | None) -> Problem:
    """A kernel takes no empty part."""
    if not (a2 and b2 and a2.shape[1]):
        return problem
    if not problem.a.shape[1]:
        return replace(problem, a=a2, b=b2, b_up=b2_up)
    return replace(problem, extension=Extension(a2, b2, b2_up))


def describe_inner(op: OpOverload, products: Products) -> None:
    """For an op that only autograd functions call, on operands that they have cast."""
    describe_by_sample(op, products)
    follow_autocast(op, kept=[x.name for x in schema_of(op).arguments])


def products_of(arguments: Mapping[str, Any]) -> int:
    """Of every matrix whose name starts with b, and the rows of `a`."""
    weights = (arguments.get(name) for name in ("b", "b_up", "b2"))
    count: int = arguments["a"].shape[0] * sum(x.numel() for x in weights if x is not None)
    return count


def _check(
    a: Tensor, b: Tensor, a2: Tensor, b2: Tensor, bias: Tensor | None, c: Tensor | None
) -> list[Result]:
    checks = Checks("_extended_gemm")
    check_matrices(checks, a=a, b=b, a2=a2, b2=b2)
    shape, dtype = checks.product(a, b), a.dtype if c is None else c.dtype
    check_extension(checks, a2, b2, shape)
    if c is not None:
        checks.result_dtype("c", dtype, a)
        checks.exact_shape("c", c, shape, "the product's")
    if bias is not None:
        checks.exact_shape("bias", bias, shape[1:], "one value for each column")
        checks.addend("bias", bias, a, shape, dtype)
    return [Result(shape, dtype)]


def _reference(bias: Tensor | None, c: Tensor | None, **operands: Tensor) -> list[Tensor]:
    return [pre_activation(*along_k(**operands), bias, c)]


def _composed(bias: Tensor | None, c: Tensor | None, **operands: Tensor) -> Tensor:
    return gemm(*along_k(**operands), bias, c, out_dtype=None if c is None else c.dtype)


def _problem(a: View, b: View, a2: View, b2: View, bias: View | None, c: View | None) -> Problem:
    plain = Problem("gemm", a, b, (c or a).dtype, inputs={"bias": bias, "c": c})
    return extended(plain, a2, b2, None)


implement(EXTENDED_GEMM, _check, _reference, _problem)
differentiate_as(EXTENDED_GEMM, _composed, _check)
describe_inner(EXTENDED_GEMM, products_of)
