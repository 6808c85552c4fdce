"""`_mlp` and `_gated_mlp`, whose backward passes fold the activation's gradient into a GEMM.

They are ops so that `torch.compile` traces those passes with the true strides.
"""

import torch
from torch import Tensor

from ...compat import is_transformed
from ..dense.derivatives import form_of, shared_operand, weight_gradient
from ..dense.gemm import GEMM_SAVING
from ..dense.linear import linear
from ..dispatch.activations import ACTIVATIONS
from ..dispatch.autograd import Context, Gradients, may_be_differentiated, single_level_apply
from ..dispatch.describe import implement_composite
from ..dispatch.library import TensorOp, declare
from ..dispatch.shortcut import shortened
from .gated_gemm import GATED_GEMM_SAVING, gated_gemm
from .mlp_gradients import ACTIVATION_BIAS_GRAD, ACTIVATION_GRAD, GATE_GRAD

MLP: TensorOp = declare(
    "_mlp(Tensor x, Tensor up_weight, Tensor? up_bias, Tensor down_weight, Tensor? down_bias, *, "
    "str activation) -> Tensor"
)
GATED_MLP: TensorOp = declare(
    "_gated_mlp(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor down_weight, *, "
    "str activation) -> Tensor"
)
_activation_grad, _activation_bias_grad, _gate_grad = map(
    shortened, (ACTIVATION_GRAD, ACTIVATION_BIAS_GRAD, GATE_GRAD)
)


class DownProjection(torch.autograd.Function):
    """`linear(hidden, weight, bias)`, whose gradient skips `hidden` for `pre` and its bias."""

    @staticmethod
    def forward(
        ctx: Context,
        activation: str,
        hidden: Tensor,
        pre: Tensor,
        up_bias: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(hidden if weight.requires_grad else None, pre, up_bias, weight)
        return linear(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        hidden, pre, up_bias, weight = ctx.saved_tensors
        *_, needs_up_bias, needs_weight, needs_bias = ctx.needs_input_grad
        if needs_up_bias and torch.is_grad_enabled():
            # `pre` was made from a detached bias, but second derivatives need to reach it.
            pre = pre + (up_bias - up_bias.detach())
            hidden = ACTIVATIONS[ctx.activation].forward(pre)
        operand = shared_operand(grad, readers=1 + needs_weight)
        arguments, activation = (operand, weight, pre), ctx.activation
        if needs_up_bias:
            grad_pre, grad_up_bias = _activation_bias_grad(*arguments, activation=activation)
        else:
            grad_pre, grad_up_bias = _activation_grad(*arguments, activation=activation), None
        grad_weight = weight_gradient(operand, hidden, form_of(weight)) if needs_weight else None
        return None, None, grad_pre, grad_up_bias, grad_weight, grad if needs_bias else None


_project_down = single_level_apply(DownProjection)


def _mlp(
    x: Tensor,
    up_weight: Tensor,
    up_bias: Tensor | None,
    down_weight: Tensor,
    down_bias: Tensor | None,
    *,
    activation: str,
) -> Tensor:
    if is_transformed() or not may_be_differentiated(x, up_weight, up_bias):
        return linear(linear(x, up_weight, up_bias, activation=activation), down_weight, down_bias)
    detached_bias = None if up_bias is None else up_bias.detach()
    hidden, pre = GEMM_SAVING(x, up_weight.t(), detached_bias, activation=activation)
    out: Tensor = _project_down(activation, hidden, pre, up_bias, down_weight, down_bias)
    return out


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
        grad_gate, grad_up = _gate_grad(operand, weight, gate, up, activation=ctx.activation)
        grad_weight = weight_gradient(operand, hidden, form_of(weight)) if needs_weight else None
        return None, None, grad_gate, grad_up, grad_weight


_project_gated = single_level_apply(GatedDownProjection)


def _gated_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, *, activation: str
) -> Tensor:
    operands = x, gate_weight.t(), up_weight.t()
    if is_transformed() or not may_be_differentiated(x, gate_weight, up_weight):
        return linear(gated_gemm(*operands, activation=activation), down_weight)
    hidden, gate, up = GATED_GEMM_SAVING(*operands, activation=activation)
    out: Tensor = _project_gated(activation, hidden, gate, up, down_weight)
    return out


implement_composite(MLP, _mlp)
implement_composite(GATED_MLP, _gated_mlp)
