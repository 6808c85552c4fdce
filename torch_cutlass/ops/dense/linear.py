"""`linear`: `gemm` on a layer's weight, with no transposed view for the host to pay for."""

from typing import Any, TypeVar

from torch import Tensor

from ...compat import DispatchKeySet
from ...planner.problem import Problem
from ...planner.views import View
from ...runtime.operators import MATRIX
from ..dispatch.arithmetic import default_result, pre_activation
from ..dispatch.checks import Checks
from ..dispatch.describe import describe
from ..dispatch.library import Result, TensorOp, declare, implement
from ..dispatch.row_by_row import activated
from .gemm import gemm, record_gemm
from .plain_product import differentiate_product

Array = TypeVar("Array", Tensor, View)

LINEAR: TensorOp = declare(
    "linear(Tensor x, Tensor weight, Tensor? bias=None, *, str? activation=None) -> Tensor"
)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """Returns `activation(torch.nn.functional.linear(x, weight, bias))` from one kernel."""
    if activation is None:
        return plain_linear(x, weight, bias)
    return LINEAR(x, weight, bias, activation=activation)


def check(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> list[Result]:
    checks = Checks("linear")
    dtype = checks.operands(x=x, weight=weight)
    if weight.dim() > 2 or x.shape[-1] != weight.shape[-1]:
        checks.fail(
            f"x has shape {tuple(x.shape)} and weight has shape {tuple(weight.shape)}, "
            "but they must be (..., K) and (N, K) or (K,) with one K"
        )
    shape = (*x.shape[:-1], *weight.shape[:-1])
    if bias is not None:
        checks.addend("bias", bias, x, shape, dtype)
    checks.activation(activation, x)
    return [Result(shape, dtype)]


def _as_bias_and_c(weight: Array, bias: Array | None) -> tuple[Array | None, Array | None]:
    """`gemm` takes one value for each column as its bias, and any other shape as `c`."""
    if bias is not None and len(bias.shape) == 1 and bias.shape == weight.shape[:-1]:
        return bias, None
    return None, bias


def _reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> list[Tensor]:
    return [activated(activation, pre_activation(x, weight.t(), bias))]


def _problem(x: View, weight: View, bias: View | None, activation: str | None) -> Problem:
    bias, c = _as_bias_and_c(weight, bias)
    b = weight.transposed()
    return Problem(
        "gemm", x, b, default_result(x), inputs={"bias": bias, "c": c}, activation=activation
    )


def _as_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return gemm(x, weight.t(), c=bias, activation=activation)


def _record(
    keyset: DispatchKeySet,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None = None,
) -> Any:
    try:
        bias_and_c = _as_bias_and_c(weight, bias)
        return record_gemm(keyset, x, weight.t(), *bias_and_c, activation=activation)
    except RuntimeError:
        check(x, weight, bias, activation)  # Says it in terms of this op's arguments.
        raise


implement(LINEAR, check, _reference, _problem, folds_beside={"weight": MATRIX})
plain_linear = differentiate_product(LINEAR, _record, b_is_weight=True)
describe(LINEAR, "...k, nk, +...n -> ...n", activated=True, general=_as_gemm)
