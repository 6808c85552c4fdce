"""`_gated_mlp`: `_mlp` with a gate, whose gradient the backward pass folds into a GEMM."""

import torch
from torch import Tensor

from ...compat import is_transformed
from ..dense.derivatives import form_of, shared_operand, weight_gradient
from ..dense.linear import linear
from ..dispatch.autograd import Context, Gradients, may_be_differentiated, single_level_apply
from ..dispatch.describe import implement_composite
from ..dispatch.library import TensorOp, declare
from .gated_gemm import GATED_GEMM_SAVING, gated_gemm
from .mlp_gradients import GATE_GRAD

GATED_MLP: TensorOp = declare(
    "_gated_mlp(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor down_weight, *, "
    "str activation) -> Tensor"
)


class GatedDownProjection(torch.autograd.Function):
    """`linear(hidden, weight)`, whose gradient skips `hidden` for `gate` and `up`."""

    @staticmethod
    def forward(
        ctx: Context, activation: str, hidden: Tensor, gate: Tensor, up: Tensor, weight: Tensor
    ) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(hidden if weight.requires_grad else None, gate, up, weight)
        return linear(hidden, weight)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        hidden, gate, up, weight = ctx.saved_tensors
        needs_weight = ctx.needs_input_grad[-1]
        operand = shared_operand(grad, readers=1 + needs_weight)
        grad_gate, grad_up = GATE_GRAD(operand, weight, gate, up, activation=ctx.activation)
        grad_weight = weight_gradient(operand, hidden, form_of(weight)) if needs_weight else None
        return None, None, grad_gate, grad_up, grad_weight


_project_down = single_level_apply(GatedDownProjection)


def _gated_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, *, activation: str
) -> Tensor:
    operands = x, gate_weight.t(), up_weight.t()
    if is_transformed() or not may_be_differentiated(x, gate_weight, up_weight):
        return linear(gated_gemm(*operands, activation=activation), down_weight)
    hidden, gate, up = GATED_GEMM_SAVING(*operands, activation=activation)
    out: Tensor = _project_down(activation, hidden, gate, up, down_weight)
    return out


implement_composite(GATED_MLP, _gated_mlp)
