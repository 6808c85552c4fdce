"""The two autograd nodes of fused projections.

`Hidden` is the first layer of an MLP, with its activation or its gate. `Projected` is any other
product. After a `Hidden` it takes its input's gradient on to `pre` in the same GEMM, so the hidden
values get a gradient of their own only from other readers and from second derivatives. A cast
of an FP32 input is passed over in the same way. That GEMM also makes a gate's hidden values again,
so they are not saved.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, is_grad_enabled

from ...compat import (
    any_requires_grad,
    caller,
    has_saved_tensor_hooks,
    hidden_from_dynamo,
    unsafe_view,
)
from ..dense.extended_gemm import EXTENDED_GEMM
from ..dense.linear import LINEAR
from ..dispatch.activations import ACTIVATIONS
from ..dispatch.autograd import Context, Gradients, plus, single_level_apply
from ..dispatch.halves import gradient_of_pre
from ..dispatch.shortcut import is_plain_call, shortcut
from .gated_gemm import GATED_GEMM
from .hidden import HIDDEN, HIDDEN_GRAD, RECOMPUTING_GATE_GRAD
from .mlp_gradients import ACTIVATION_BIAS_GRAD
from .stack import WEIGHT, Backward, Operands, Projection, as_rows, gemm, joined, stack

_linear, _extended_gemm, _gated_gemm = map(caller, (LINEAR, EXTENDED_GEMM, GATED_GEMM))
_hidden, _hidden_grad, _bias_grad = map(caller, (HIDDEN, HIDDEN_GRAD, ACTIVATION_BIAS_GRAD))
_recomputing_grad = caller(RECOMPUTING_GATE_GRAD)
_unsafe_view = caller(unsafe_view)  # type: ignore[arg-type]


class Origin(NamedTuple):
    """How a product's input was made. Its GEMM takes the gradient on to `pre` or `uncast`."""

    activation: str | None = None
    halves: str | None = None
    pre: Tensor | None = None
    # The bias in `pre`, if its gradient is left to the next product.
    bias: Tensor | None = None
    # Or the FP32 tensor that it was cast from.
    uncast: Tensor | None = None


NO_ORIGIN = Origin()


def _unfolded(rows: Tensor, leading: Sequence[int]) -> Tensor:
    """Fresh `rows`, with these leading axes."""
    return rows if len(leading) == 1 else _unsafe_view(rows, (*leading, rows.shape[1]))


def _whole(weights: Sequence[Tensor]) -> Tensor:
    """A copy of several is made again for the backward pass, so that it need not be kept."""
    return weights[0] if len(weights) == 1 else joined(weights, weights[0].dtype)


def _input_gradient(grad: Tensor, weight: Tensor, back: Tensor | None, a: Tensor | None) -> Any:
    return gemm(grad, weight) if back is None else _extended_gemm(grad, weight, back, a)


def _run_hidden(
    rows: Tensor, operands: Operands, bias: Tensor | None, activation: str, halves: str | None
) -> Any:
    weights, b = operands.weights, operands.b
    factors = weights[0].mT, weights[1].mT if len(weights) > 1 else None
    extension = operands.thin, None if b is None else b.mT
    return _hidden(rows, *factors, bias, *extension, activation=activation, halves=halves)


class Hidden(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, settings: tuple[Any, ...], x: Tensor, bias: Tensor | None, *parts: Any
    ) -> tuple[Tensor, Tensor]:
        sharing, activation, halves, leading = settings
        with shortcut(x, bias, *parts):
            rows = as_rows(x)
            operands = Operands(rows, parts, sharing)
            hidden, pre = _run_hidden(rows, operands, bias, activation, halves)
            hidden = _unfolded(hidden, leading)
        operands.save(ctx, x, pre)
        ctx.set_materialize_grads(False)
        ctx.activation = activation, halves
        return hidden, pre

    @staticmethod
    def backward(ctx: Context, grad_hidden: Tensor | None, grad: Tensor | None) -> Gradients:
        _, needs_x, needs_bias, *needs = ctx.needs_input_grad
        saved = Backward(ctx)
        if grad_hidden is not None:
            pre = saved.others[0]
            grad = plus(grad, gradient_of_pre(as_rows(grad_hidden), pre, *ctx.activation))
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        with shortcut(grad, *saved.tensors):
            grad = saved.operand(grad)
            grads, back, a = saved.gradients(grad, needs)
            grad_x = None
            if needs_x and len(saved.weights) == 1:
                grad_x = _input_gradient(grad, saved.weights[0], back, a).view(*saved.x_shape)
            elif needs_x:
                (of_gate, of_up), (gate, up) = grad.chunk(2, 1), saved.weights
                grad_x = gemm(of_up, up, None, _input_gradient(of_gate, gate, back, a))
                grad_x = grad_x.view(*saved.x_shape)
        # Autograd sums the bias's over the rows.
        return None, grad_x, grad if needs_bias else None, *grads


def _run_projected(
    rows: Tensor,
    operands: Operands,
    bias: Tensor | None,
    residual: Tensor | None,
    leading: Sequence[int],
) -> Tensor:
    weight, c = _whole(operands.weights), None if residual is None else as_rows(residual)
    if operands.b is not None:
        out = _extended_gemm(rows, weight.mT, operands.thin, operands.b.mT, bias, c)
    elif c is None:
        out = _linear(rows, weight, bias)
    elif c.dtype is rows.dtype:
        out = gemm(rows, weight.mT, bias, c)
    else:
        out = gemm(rows, weight.mT, bias, c, out_dtype=c.dtype)
    return _unfolded(out, leading)


class Projected(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        settings: tuple[Any, ...],
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        pre: Tensor | None,
        pre_bias: Tensor | None,
        uncast: Tensor | None,
        *parts: Any,
    ) -> Tensor:
        """If `postponed` is a list, it gets the product to run, and the result is a blank."""
        sharing, ctx.activation, ctx.halves, leading, postponed = settings
        with shortcut(x, bias, residual, *parts):
            rows = as_rows(x)
            operands = Operands(rows, parts, sharing)
            ctx.recomputes = bool(ctx.halves) and not sharing and parts[WEIGHT].requires_grad
            operands.save(ctx, x, pre, pre_bias, omits_x=ctx.recomputes)
            if postponed is None:
                return _run_projected(rows, operands, bias, residual, leading)
        postponed.append(partial(_run_projected, rows, operands, bias, residual, leading))
        shape = (*leading, sum(weight.shape[0] for weight in operands.weights))
        return (x if residual is None else residual).new_empty_strided(shape, (0,) * len(shape))

    @staticmethod
    def backward(ctx: Context, whole_grad: Tensor) -> Gradients:
        _, needs_x, needs_bias, needs_residual, _, *needs = ctx.needs_input_grad
        needs_pre_bias, needs_uncast, *needs = needs
        saved = Backward(ctx)
        (pre, pre_bias), activation = saved.others, ctx.activation
        if needs_pre_bias and is_grad_enabled():
            # `pre` was made from a detached bias, but second derivatives need to reach it.
            pre = pre + (pre_bias - pre_bias.detach())
            saved.replace_input(ACTIVATIONS[activation].forward(pre))
        grad_x = grad_pre = grad_pre_bias = grad_uncast = None
        with shortcut(whole_grad, *saved.tensors):
            grad, weights = saved.operand(whole_grad), saved.weights
            if ctx.recomputes:
                grad_pre, x = _recomputing_grad(
                    grad, weights[0], pre, activation=activation, halves=ctx.halves
                )
                saved.replace_input(x)
            grads, back, a = saved.gradients(grad, needs)
            if needs_pre_bias:
                grad_pre, grad_pre_bias = _bias_grad(grad, weights[0], pre, activation=activation)
            elif pre is not None:
                if not ctx.recomputes:
                    factors = grad, weights[0], pre, back, a
                    grad_pre = _hidden_grad(*factors, activation=activation, halves=ctx.halves)
            elif needs_uncast:
                grad_uncast = gemm(grad, _whole(weights), out_dtype=float32).view(*saved.x_shape)
            elif needs_x:
                grad_x = _input_gradient(grad, _whole(weights), back, a).view(*saved.x_shape)
        addends = grad if needs_bias else None, whole_grad if needs_residual else None
        return None, grad_x, *addends, grad_pre, grad_pre_bias, grad_uncast, *grads


_record_hidden, _record_projected = map(single_level_apply, (Hidden, Projected))


def hidden(
    x: Tensor,
    projections: Sequence[Projection],
    casts: bool,
    activation: str,
    halves: str | None,
    down: Projection | None,
) -> tuple[Tensor, Origin]:
    """The hidden values, and what `projected` needs if `down` is their only reader.

    For `down`, they are left as rows.
    """
    parts, bias, sharing = stack(x, projections, casts, down is not None)
    leading = (-1,) if down else x.shape[:-1]
    if not (is_grad_enabled() and any_requires_grad(x, bias, *parts)):
        with shortcut(x, bias, *parts):
            rows = as_rows(x)
            out = _only_hidden(rows, Operands(rows, parts, sharing), bias, activation, halves)
            return _unfolded(out, leading), Origin(activation)
    # An adapter that drops its inputs is a second reader.
    is_read_once = down is not None and not (down.adapter and down.adapter.dropout)
    # That GEMM's epilogue can sum the rows too.
    left = bias if down and halves is None and down.adapter is None else None
    bias = bias if left is None else left.detach()
    out, pre = _record_hidden((sharing, activation, halves, leading), x, bias, *parts)
    return out, Origin(activation, halves, pre, left) if is_read_once else Origin(activation)


def _only_hidden(
    rows: Tensor, operands: Operands, bias: Tensor | None, activation: str, halves: str | None
) -> Any:
    """With no adapter, there are kernels that do not write `pre`."""
    weights = operands.weights
    if operands.thin is not None:
        return _run_hidden(rows, operands, bias, activation, halves)[0]
    if halves is None:
        return _linear(rows, weights[0], bias, activation=activation)
    order = 1 if halves == "gate_first" else -1
    gate, up = (weights if len(weights) == 2 else weights[0].chunk(2))[::order]
    biases = () if bias is None else bias.chunk(2)[::order]
    return _gated_gemm(rows, gate.mT, up.mT, *biases, activation=activation)


@hidden_from_dynamo
def bare_mlp(
    x: Tensor,
    first: Projection,
    up: Projection | None,
    down: Projection,
    activation: str,
    residual: Tensor | None,
) -> Tensor:
    """With no gradients, adapters or casts. The launcher folds the leading axes itself."""
    (weight, bias, _, _), (last, last_bias, _, _) = first, down
    with shortcut(x, weight, bias, last, last_bias, residual, *(up or ())[:2]):
        if up is None:
            values = _linear(x, weight, bias, activation=activation)
        else:
            values = _gated_gemm(x, weight.mT, up.weight.mT, bias, up.bias, activation=activation)
        if residual is None:
            out: Tensor = _linear(values, last, last_bias)
            return out
        return _unfolded(gemm(as_rows(values), last.mT, last_bias, as_rows(residual)), x.shape[:-1])


def projected(
    x: Tensor,
    projections: Sequence[Projection],
    casts: bool,
    residual: Tensor | None,
    leading: Sequence[int],
    origin: Origin,
) -> Tensor:
    """The result has the `leading` axes, which may be folded in `x`."""
    parts, bias, sharing = stack(x, projections, casts, origin.activation is not None)
    activation, halves, pre, pre_bias, uncast = origin
    # An extended product has no FP32 result of its own.
    tensors = x, bias, residual, pre, pre_bias, None if sharing else uncast, *parts
    if not (is_grad_enabled() and any_requires_grad(*tensors)):
        with shortcut(x, bias, residual, *parts):
            rows = as_rows(x)
            return _run_projected(rows, Operands(rows, parts, sharing), bias, residual, leading)
    # Checkpointing stops recomputing at the last tensor that is saved. Autograd saves only after
    # `forward`, so the product follows that, and a block's last one is not computed again.
    postponed: list[Callable[[], Tensor]] | None = None
    if has_saved_tensor_hooks() and is_plain_call(x):
        postponed = []
    out: Tensor = _record_projected((sharing, activation, halves, leading, postponed), *tensors)
    if postponed:
        with torch.no_grad():
            with shortcut(x, bias, residual, *parts):
                values = postponed[0]()
            out.data = values
    return out
