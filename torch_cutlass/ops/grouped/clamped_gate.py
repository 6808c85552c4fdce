"""`_clamped_gate`, for the experts whose gate no GEMM's epilogue has, and its gradient."""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...planner.standalone import LauncherProblem
from ...planner.views import View
from ...runtime.dtypes import REAL_DTYPES
from ..dispatch.arithmetic import wide_dtype, widened
from ..dispatch.autograd import differentiate_as
from ..dispatch.checks import Checks, shape_of
from ..dispatch.describe import describe_by_sample
from ..dispatch.library import Result, TensorOp, declare, implement
from ..dispatch.row_by_row import mapped

FORM = "float alpha, float limit, float offset, bool is_interleaved"
CLAMPED_GATE: TensorOp = declare(f"_clamped_gate(Tensor pre, *, {FORM}) -> Tensor")
# The results of `_grouped_gate_grad`, from its product `grad`. `grad_pre` lies as `pre` does.
CLAMPED_GATE_GRAD = declare(
    f"_clamped_gate_grad(Tensor grad, Tensor pre, Tensor weights, *, {FORM})"
    " -> (Tensor grad_pre, Tensor dots, Tensor hidden)"
)


class ClampedGate(NamedTuple):
    """`g * sigmoid(alpha * g) * (u + offset)`, with `g = min(gate, limit)` and `|u| <= limit`."""

    alpha: float = 1.0
    limit: float = inf
    offset: float = 0.0
    # Whether the gate has the even columns and `up` the odd ones. If not, each has a half.
    is_interleaved: bool = False

    def forward(self, pre: Tensor) -> Tensor:
        """In PyTorch's ops, as is `backward`."""
        gate, up, sigmoid = self._factors(pre)
        return gate * sigmoid * up

    def backward(self, grad: Tensor, pre: Tensor) -> Tensor:
        (given_gate, given_up), (gate, up, sigmoid) = self._split(pre), self._factors(pre)
        slope = sigmoid + self.alpha * gate * (sigmoid - sigmoid * sigmoid)
        grads = [
            torch.where(given_gate <= self.limit, grad * up * slope, 0),
            torch.where(given_up.abs() <= self.limit, grad * gate * sigmoid, 0),
        ]
        return torch.stack(grads, 2).flatten(1) if self.is_interleaved else torch.cat(grads, 1)

    def _split(self, pre: Tensor) -> tuple[Tensor, Tensor]:
        half = pre.shape[1] // 2
        return (
            (pre[:, ::2], pre[:, 1::2]) if self.is_interleaved else (pre[:, :half], pre[:, half:])
        )

    def _factors(self, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gate, up = self._split(pre)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate, up + self.offset, mapped(torch.sigmoid, self.alpha * gate)


def _check(pre: Tensor, **_: Any) -> list[Result]:
    checks = Checks("_clamped_gate")
    checks.dtype("pre", pre.dtype, REAL_DTYPES)
    if pre.dim() != 2 or pre.shape[1] % 2:
        checks.fail(f"pre has shape {shape_of(pre)}, but must be (rows, 2I)")
    return [Result((pre.shape[0], pre.shape[1] // 2), pre.dtype)]


def _check_grad(grad: Tensor, pre: Tensor, weights: Tensor, **_: Any) -> list[Result]:
    checks, (hidden,), wide = Checks("_clamped_gate_grad"), _check(pre), wide_dtype(pre.dtype)
    checks.operands(REAL_DTYPES, grad=grad, pre=pre)
    checks.exact_shape("grad", grad, hidden.shape, "half of pre's columns")
    checks.exact_shape("weights", weights, hidden.shape[:1], "one for each row")
    checks.dtype("weights", weights.dtype, (wide,))
    return [Result(shape_of(pre), pre.dtype), Result(hidden.shape[:1], wide), hidden]


def _composed(pre: Tensor, **form: Any) -> Tensor:
    return ClampedGate(**form).forward(widened(pre)).to(pre.dtype)


def _composed_grad(grad: Tensor, pre: Tensor, weights: Tensor, **form: Any) -> tuple[Tensor, ...]:
    gate, flow, wide, column = ClampedGate(**form), widened(grad), widened(pre), weights[:, None]
    grad_pre, hidden = gate.backward(flow * column, wide), gate.forward(wide)
    return grad_pre.to(pre.dtype), (flow * hidden).sum(1), (hidden * column).to(pre.dtype)


def _gating(
    pre: View,
    is_interleaved: bool,
    grad: View | None = None,
    weights: View | None = None,
    **_: float,
) -> LauncherProblem:
    from ...planner.launcher.gate import Gating

    return Gating(pre, is_interleaved, grad, weights)


implement(CLAMPED_GATE, _check, lambda **arguments: [_composed(**arguments)], _gating)
implement(CLAMPED_GATE_GRAD, _check_grad, _composed_grad, _gating)
differentiate_as(CLAMPED_GATE, _composed, _check)
differentiate_as(CLAMPED_GATE_GRAD, _composed_grad, _check_grad)
for _op in (CLAMPED_GATE, CLAMPED_GATE_GRAD):
    describe_by_sample(_op)
