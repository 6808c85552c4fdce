"""`_gate_grad`: takes `a @ b` back through `act(gate) * up`."""

from torch import Tensor

from ...planner.problem import Problem
from ...planner.views import View
from ..dense.gemm import gemm
from ..dispatch.arithmetic import wide_product, widened
from ..dispatch.autograd import differentiate
from ..dispatch.checks import Checks
from ..dispatch.describe import describe
from ..dispatch.epilogues import gate_backward
from ..dispatch.library import Result, declare, implement

GATE_GRAD = declare(
    "_gate_grad(Tensor a, Tensor b, Tensor gate, Tensor up, *, str activation)"
    " -> (Tensor grad_gate, Tensor grad_up)"
)


def _check(a: Tensor, b: Tensor, gate: Tensor, up: Tensor, activation: str) -> list[Result]:
    shape = Checks("_gate_grad").backward_product(a, b, activation, gate=gate, up=up)
    return 2 * [Result(shape, a.dtype)]


def _reference(
    a: Tensor, b: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    return gate_backward(wide_product(a, b), widened(gate), widened(up), activation)


def _composed(
    _keyset: object, a: Tensor, b: Tensor, gate: Tensor, up: Tensor, *, activation: str
) -> tuple[Tensor, Tensor]:
    return gate_backward(gemm(a, b), gate, up, activation)


def _problem(a: View, b: View, gate: View, up: View, activation: str) -> Problem:
    return Problem(
        "gate_grad", a, b, a.dtype, inputs={"pre": gate, "pre_up": up}, activation=activation
    )


implement(GATE_GRAD, _check, _reference, _problem)
differentiate(GATE_GRAD, _composed)
describe(GATE_GRAD, "...mk, ...kn, ...mn, ...mn -> ...mn, ...mn")
