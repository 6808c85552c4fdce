"""`_activation_grad`, `(a @ b) * act'(pre)`, and `_activation_bias_grad`, with its row sum."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...catalog.epilogues.definitions import mlp
from ...compat import OpOverload
from ...planner.problem import Problem
from ...planner.views import View
from ..dense.gemm import gemm
from ..dispatch.arithmetic import wide_product, widened
from ..dispatch.autograd import differentiate
from ..dispatch.checks import Checks
from ..dispatch.describe import describe
from ..dispatch.epilogues import run_epilogue
from ..dispatch.library import Result, declare, implement, returned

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


def _run(product: Tensor, pre: Tensor, activation: str, wanted: Sequence[str]) -> list[Tensor]:
    return run_epilogue(mlp.ACTIVATION_GRAD, [product], {"pre": pre}, activation, wanted)


def _install(op: OpOverload, check: Callable[..., list[Result]], *wanted: str) -> None:
    def reference(a: Tensor, b: Tensor, pre: Tensor, activation: str) -> list[Tensor]:
        return _run(wide_product(a, b), widened(pre), activation, wanted)

    def composed(_keyset: object, a: Tensor, b: Tensor, pre: Tensor, *, activation: str) -> Any:
        return returned(_run(gemm(a, b), pre, activation, wanted))

    def problem(a: View, b: View, pre: View, activation: str) -> Problem:
        given: dict[str, Any] = {"inputs": {"pre": pre}, "wanted": wanted, "activation": activation}
        return Problem("activation_grad", a, b, a.dtype, **given)

    implement(op, check, reference, problem)
    differentiate(op, composed)


def _with_sum(grad: Tensor) -> tuple[Tensor, Tensor]:
    # Without its dtype, autocast would widen the sum.
    return grad, grad.unsqueeze(0).sum(tuple(range(grad.dim())), dtype=grad.dtype)


_install(ACTIVATION_GRAD, _check)
describe(ACTIVATION_GRAD, "...mk, ...kn, ...mn -> ...mn")

_install(ACTIVATION_BIAS_GRAD, _check_with_sum, "sums_rows")
describe(
    ACTIVATION_BIAS_GRAD,
    "...mk, ...kn, ...mn -> ...mn, n",
    general=lambda **arguments: _with_sum(ACTIVATION_GRAD(**arguments)),
)
