"""`_grouped_gate_grad`: takes a ragged-M `grad @ b` back through `act(gate) * up`.

The gate's gradient is the left half of the result and the up product's the right, so that one GEMM
can read both. Rows past the last group are zero.
"""

import torch
from torch import Tensor

from ..planner.problem import Problem
from ..planner.views import View
from .activations import gate_backward
from .arithmetic import widened
from .grouped_checks import GroupedChecks, ragged_axis
from .grouped_problem import groups_of
from .grouped_reference import group_slices, grouped_product
from .library import Result, TensorOp, declare, implement

GROUPED_GATE_GRAD: TensorOp = declare(
    "_grouped_gate_grad(Tensor grad, Tensor b, Tensor offs, Tensor gate, Tensor up, *, "
    "str activation) -> Tensor",
    copies_other_layouts=True,
)


def _check(
    grad: Tensor, b: Tensor, offs: Tensor, gate: Tensor, up: Tensor, activation: str
) -> list[Result]:
    checks = GroupedChecks("_grouped_gate_grad")
    checks.groups(grad, b, offs)
    checks.only_for("gate", ragged_axis(grad, b), "m")
    dtype = checks.unscaled(None, grad=grad, b=b, gate=gate, up=up)
    m, n = grad.shape[0], b.shape[2]
    for name, saved in (("gate", gate), ("up", up)):
        checks.exact_shape(name, saved, (m, n), "the product's")
    checks.activation(activation, grad)
    return [Result((m, 2 * n), dtype)]


def _reference(
    grad: Tensor, b: Tensor, offs: Tensor, gate: Tensor, up: Tensor, activation: str
) -> list[Tensor]:
    product = grouped_product(widened(grad), widened(b), offs, None)
    joined = torch.cat(gate_backward(product, widened(gate), widened(up), activation), 1)
    joined[max((part.stop for part in group_slices(offs, len(grad))), default=0) :] = 0
    return [joined]


def _problem(grad: View, b: View, offs: View, gate: View, up: View, activation: str) -> Problem:
    return Problem(
        "gate_grad",
        grad,
        b,
        grad.dtype,
        pre=gate,
        pre_up=up,
        activation=activation,
        groups=groups_of(grad, b, offs),
        joins_results=True,
    )


implement(GROUPED_GATE_GRAD, _check, _reference, _problem)
