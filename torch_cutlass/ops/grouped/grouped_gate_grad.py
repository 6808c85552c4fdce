"""`_grouped_gate_grad`: takes a ragged-M `grad @ b` back through `act(gate) * up * weights`.

The gate's gradient is the left half of `joined` and the up product's the right, so that one GEMM
can read both. `dots` is the gradient of `weights`, which has one value for each row, and `hidden`
is the forward result. Rows past the last group are zero in all three.
"""

from typing import Any

import torch
from torch import Tensor

from ...catalog.epilogues.definitions.mlp import ROUTED_GATE_GRAD
from ...planner.problem import Problem
from ...planner.views import View
from ...runtime.dtypes import REAL_DTYPES
from ..dispatch.activations import ACTIVATIONS, gate_backward
from ..dispatch.arithmetic import wide_dtype, widened
from ..dispatch.autograd import differentiate_as
from ..dispatch.library import Result, declare, implement
from .checks import GroupedChecks, ragged_axis
from .describe import describe_grouped
from .grouped_gemm import grouped_gemm
from .problem import groups_of
from .reference import grouped_product

GROUPED_GATE_GRAD = declare(
    "_grouped_gate_grad(Tensor grad, Tensor b, Tensor offs, Tensor gate, Tensor up, "
    "Tensor weights, *, str activation) -> (Tensor joined, Tensor dots, Tensor hidden)",
    copies_other_layouts=True,
)


def _check(
    grad: Tensor,
    b: Tensor,
    offs: Tensor,
    gate: Tensor,
    up: Tensor,
    weights: Tensor,
    activation: str,
) -> list[Result]:
    checks = GroupedChecks("_grouped_gate_grad")
    checks.groups(grad, b, offs)
    checks.only_for("gate", ragged_axis(grad, b), "m")
    dtype = checks.operands(REAL_DTYPES, grad=grad, b=b, gate=gate, up=up)
    m, n, wide = grad.shape[0], b.shape[2], wide_dtype(dtype)
    for name, saved in (("gate", gate), ("up", up)):
        checks.exact_shape(name, saved, (m, n), "the product's")
    checks.exact_shape("weights", weights, (m,), "one for each row")
    checks.dtype("weights", weights.dtype, (wide,))
    checks.activation(activation, grad)
    return [Result((m, 2 * n), dtype), Result((m,), wide), Result((m, n), dtype)]


def _reference(grad: Tensor, b: Tensor, offs: Tensor, **others: Any) -> tuple[Tensor, ...]:
    return _through_gate(grouped_product(widened(grad), widened(b), offs), offs, **others)


def _composed(grad: Tensor, b: Tensor, offs: Tensor, **others: Any) -> tuple[Tensor, ...]:
    joined, dots, hidden = _through_gate(widened(grouped_gemm(grad, b, offs)), offs, **others)
    return joined.to(grad.dtype), dots, hidden.to(grad.dtype)


def _through_gate(
    product: Tensor, offs: Tensor, gate: Tensor, up: Tensor, weights: Tensor, activation: str
) -> tuple[Tensor, ...]:
    last_end = torch.cat([offs, offs.new_zeros(1)]).amax()
    in_group = offs.new_ones(product.shape[0], 1).cumsum(0) <= last_end
    gate, up, weights = (torch.where(in_group, widened(x), 0) for x in (gate, up, weights[:, None]))
    hidden = ACTIVATIONS[activation].forward(gate) * up
    joined = torch.cat(gate_backward(product * weights, gate, up, activation), 1)
    return joined, (product * hidden).sum(1), hidden * weights


def _problem(
    grad: View, b: View, offs: View, gate: View, up: View, weights: View, activation: str
) -> Problem:
    return Problem(
        "gate_grad",
        grad,
        b,
        grad.dtype,
        inputs={"pre": gate, "pre_up": up, "weight": weights},
        custom=ROUTED_GATE_GRAD,
        activation=activation,
        groups=groups_of(grad, b, offs),
        joined=("out", "out_up"),
    )


implement(GROUPED_GATE_GRAD, _check, _reference, _problem)
differentiate_as(GROUPED_GATE_GRAD, _composed, _check)
describe_grouped(GROUPED_GATE_GRAD)
