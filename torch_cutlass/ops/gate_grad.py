"""`_gate_grad`: takes `a @ b` back through `act(gate) * up`."""

from torch import Tensor

from ..planner.problem import Problem
from ..planner.views import View
from .activations import gate_backward
from .arithmetic import wide_product, widened
from .autograd import differentiate
from .checks import Checks
from .gemm import gemm
from .library import Result, declare, implement
from .machinery import describe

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
    return Problem("gate_grad", a, b, a.dtype, pre=gate, pre_up=up, activation=activation)


implement(GATE_GRAD, _check, _reference, _problem)
differentiate(GATE_GRAD, _composed)
describe(GATE_GRAD, "...mk, ...kn, ...mn, ...mn -> ...mn, ...mn")
