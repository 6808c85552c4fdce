"""`_activation_grad`, `(a @ b) * act'(pre)`, and `_activation_bias_grad`, with its row sum."""

from dataclasses import replace

from torch import Tensor

from ...planner.problem import Problem
from ...planner.views import View
from ..dense.gemm import gemm
from ..dispatch.activations import ACTIVATIONS
from ..dispatch.arithmetic import wide_product, widened
from ..dispatch.autograd import differentiate
from ..dispatch.checks import Checks
from ..dispatch.describe import describe
from ..dispatch.library import Result, declare, implement

_ARGUMENTS = "Tensor a, Tensor b, Tensor pre, *, str activation"
ACTIVATION_GRAD = declare(f"_activation_grad({_ARGUMENTS}) -> Tensor")
ACTIVATION_BIAS_GRAD = declare(f"_activation_bias_grad({_ARGUMENTS}) -> (Tensor, Tensor)")


def _check(a: Tensor, b: Tensor, pre: Tensor, activation: str) -> list[Result]:
    return [Result(Checks("_activation_grad").backward_product(a, b, activation, pre=pre), a.dtype)]


def _check_with_sum(a: Tensor, b: Tensor, pre: Tensor, activation: str) -> list[Result]:
    checks = Checks("_activation_bias_grad")
    shape = checks.backward_product(a, b, activation, pre=pre)
    if b.dim() == 1:
        checks.fail("b is a vector, but must be (..., K, N)")
    return [Result(shape, a.dtype), Result(shape[-1:], a.dtype)]


def _reference(a: Tensor, b: Tensor, pre: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation].backward(wide_product(a, b), widened(pre))


def _composed(_keyset: object, a: Tensor, b: Tensor, pre: Tensor, *, activation: str) -> Tensor:
    return ACTIVATIONS[activation].backward(gemm(a, b), pre)


def _with_sum(grad: Tensor) -> tuple[Tensor, Tensor]:
    # Without its dtype, autocast would widen the sum.
    return grad, grad.unsqueeze(0).sum(tuple(range(grad.dim())), dtype=grad.dtype)


def _problem(a: View, b: View, pre: View, activation: str) -> Problem:
    return Problem("activation_grad", a, b, a.dtype, pre=pre, activation=activation)


implement(ACTIVATION_GRAD, _check, lambda **arguments: [_reference(**arguments)], _problem)
differentiate(ACTIVATION_GRAD, _composed)
describe(ACTIVATION_GRAD, "...mk, ...kn, ...mn -> ...mn")

implement(
    ACTIVATION_BIAS_GRAD,
    _check_with_sum,
    lambda **arguments: _with_sum(_reference(**arguments)),
    lambda **arguments: replace(_problem(**arguments), sums_rows=True),
)
differentiate(ACTIVATION_BIAS_GRAD, lambda *args, **kwargs: _with_sum(_composed(*args, **kwargs)))
describe(
    ACTIVATION_BIAS_GRAD,
    "...mk, ...kn, ...mn -> ...mn, n",
    general=lambda **arguments: _with_sum(ACTIVATION_GRAD(**arguments)),
)
