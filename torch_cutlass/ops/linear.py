"""`linear`: `gemm` on a layer's weight, with no transposed view for the host to pay for."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKeySet

from ..planner.problem import Problem
from ..planner.views import View
from .activations import ACTIVATIONS
from .arithmetic import default_result, pre_activation
from .autocast import follow_autocast
from .autograd import Context, Gradients, below_autograd, differentiate, is_transformed, recorder
from .checks import Checks
from .derivatives import Form, left_gradient, right_gradient, shared_operand
from .gemm import record_gemm
from .library import Result, declare, implement

Array = TypeVar("Array", Tensor, View)

LINEAR = declare(
    "linear(Tensor x, Tensor weight, Tensor? bias=None, *, str? activation=None) -> Tensor"
)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """Returns `activation(torch.nn.functional.linear(x, weight, bias))` from one kernel."""
    out: Tensor
    if activation is None:
        out = LINEAR(x, weight, bias)  # Parsing keywords is a good part of a call's host time.
    else:
        out = LINEAR(x, weight, bias, activation=activation)
    return out


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> list[Result]:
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
    return [ACTIVATIONS[activation].forward(pre_activation(x, weight.t(), bias))]


def _problem(x: View, weight: View, bias: View | None, activation: str | None) -> Problem:
    bias, c = _as_bias_and_c(weight, bias)
    b = weight.transposed()
    return Problem("gemm", x, b, default_result(x), bias=bias, c=c, activation=activation)


def weight_gradient(grad: Tensor, x: Tensor, weight_form: Form) -> Tensor:
    shape, strides = weight_form
    return right_gradient(grad, x, (shape[::-1], strides[::-1])).t()


class Linear(torch.autograd.Function):
    """The commonest call, at the least host time: no activation and no tangents."""

    @staticmethod
    def forward(
        ctx: Context, keyset: DispatchKeySet, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Any:
        _, needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.forms = (x.shape, x.stride()), (weight.shape, weight.stride())
        return below_autograd(LINEAR, keyset, x, weight, bias)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        x_form, weight_form = ctx.forms
        _, needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        operand = shared_operand(grad, readers=needs_x + needs_weight)
        return (
            None,
            left_gradient(operand, weight.t(), x_form) if needs_x else None,
            weight_gradient(operand, x, weight_form) if needs_weight else None,
            grad if needs_bias else None,
        )


_record = recorder(Linear)


def _record_linear(
    keyset: DispatchKeySet,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Any:
    if activation is None and not is_transformed():
        return _record(keyset, x, weight, bias)
    try:
        bias_and_c = _as_bias_and_c(weight, bias)
        return record_gemm(keyset, x, weight.t(), *bias_and_c, activation=activation)
    except RuntimeError:
        _check(x, weight, bias, activation)  # Says it in terms of this op's arguments.
        raise


implement(LINEAR, _check, _reference, _problem)
differentiate(LINEAR, _record_linear)
follow_autocast(LINEAR)
