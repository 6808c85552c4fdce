"""`_grouped_gate_grad`: takes a ragged-M `grad @ b` back through `act(gate) * up`.

The gate's gradient is the left half of the result and the up product's the right, so that one GEMM
can read both. Rows past the last group are zero.
"""

from typing import Any

import torch
from torch import Tensor

from ...planner.problem import Problem
from ...planner.views import View
from ...runtime.dtypes import REAL_DTYPES
from ..dispatch.activations import gate_backward
from ..dispatch.arithmetic import widened
from ..dispatch.autograd import differentiate_as
from ..dispatch.library import Result, TensorOp, declare, implement
from .checks import GroupedChecks, ragged_axis
from .describe import describe_grouped
from .grouped_gemm import grouped_gemm
from .problem import groups_of
from .reference import grouped_product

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
    dtype = checks.operands(REAL_DTYPES, grad=grad, b=b, gate=gate, up=up)
    m, n = grad.shape[0], b.shape[2]
    for name, saved in (("gate", gate), ("up", up)):
        checks.exact_shape(name, saved, (m, n), "the product's")
    checks.activation(activation, grad)
    return [Result((m, 2 * n), dtype)]


def _reference(
    grad: Tensor, b: Tensor, offs: Tensor, gate: Tensor, up: Tensor, activation: str
) -> list[Tensor]:
    product = grouped_product(widened(grad), widened(b), offs)
    return [_through_gate(product, offs, widened(gate), widened(up), activation)]


def _composed(grad: Tensor, b: Tensor, offs: Tensor, **others: Any) -> Tensor:
    return _through_gate(grouped_gemm(grad, b, offs), offs, **others)


def _through_gate(
    product: Tensor, offs: Tensor, gate: Tensor, up: Tensor, activation: str
) -> Tensor:
    last_end = torch.cat([offs, offs.new_zeros(1)]).amax()
    in_group = offs.new_ones(product.shape[0], 1).cumsum(0) <= last_end
    gate, up = (torch.where(in_group, saved, 0) for saved in (gate, up))
    return torch.cat(gate_backward(product, gate, up, activation), 1)


def _problem(grad: View, b: View, offs: View, gate: View, up: View, activation: str) -> Problem:
    return Problem(
        "gate_grad",
        grad,
        b,
        grad.dtype,
        inputs={"pre": gate, "pre_up": up},
        activation=activation,
        groups=groups_of(grad, b, offs),
        joins_results=True,
    )


implement(GROUPED_GATE_GRAD, _check, _reference, _problem)
differentiate_as(GROUPED_GATE_GRAD, _composed, _check)
describe_grouped(GROUPED_GATE_GRAD)
