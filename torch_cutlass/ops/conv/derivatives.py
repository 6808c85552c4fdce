"""A convolution, its transpose and its weight gradient are each other's derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat import DispatchKeySet
from ...planner.conv.form import Form, is_channels_last, read, written
from ..dispatch.activations import ACTIVATIONS
from ..dispatch.autograd import (
    Context,
    Gradients,
    below_autograd,
    differentiate,
    plus,
    primals,
    recorder,
)
from .passes import CONV, WEIGHT_GRAD
from .reference import per_channel


def _exact(form: Form, sizes: Sequence[int], taps: Sequence[int]) -> Form:
    """Takes off the padding what no window reaches, so that the transpose has these sizes."""
    if form.transposed:
        return form
    axes = zip(sizes, form.spans(taps), form.stride, form.before, form.after, strict=True)
    after = tuple(hi - int((size + lo + hi - span) % step) for size, span, step, lo, hi in axes)
    return form._replace(after=after)


def _convolve(form: Form, x: Tensor, weight: Tensor, transposed: bool, last: bool) -> Tensor:
    form = form._replace(transposed=transposed, channels_last=last, filter_size=())
    return CONV(x, weight, None, written(form))


class Conv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        call: tuple[DispatchKeySet, str],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Any:
        keyset, ctx.form = call
        out = below_autograd(CONV, keyset, x, weight, bias, ctx.form)
        _, needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.save_for_forward(x, weight, out)
        ctx.set_materialize_grads(False)
        ctx.sizes, ctx.taps = x.shape[2:], weight.shape[2:]
        ctx.layouts = is_channels_last(x.stride()), is_channels_last(weight.stride())
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return (None,) * 4
        x, weight = ctx.saved_tensors
        _, needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        form, (x_layout, weight_layout) = _exact(read(ctx.form), ctx.sizes, ctx.taps), ctx.layouts
        x_grad = weight_grad = bias_grad = None
        if needs_x:
            x_grad = _convolve(form, grad, weight, not form.transposed, x_layout)
        if needs_weight:
            taps = tuple(map(int, ctx.taps))
            own = form._replace(transposed=False, channels_last=weight_layout, filter_size=taps)
            weight_grad = WEIGHT_GRAD(*((grad, x) if form.transposed else (x, grad)), written(own))
        if needs_bias:
            # Without its dtype, autocast would widen the sum.
            bias_grad = grad.sum((0, *range(2, grad.dim())), dtype=grad.dtype)
        return None, x_grad, weight_grad, bias_grad

    @staticmethod
    def jvp(ctx: Context, _: None, *tangents: Tensor | None) -> Tensor:
        x_tangent, weight_tangent, bias_tangent = tangents
        with primals(ctx) as (x, weight, out):
            total = torch.zeros_like(out)
            for left, right in ((x_tangent, weight), (x, weight_tangent)):
                if left is not None and right is not None:
                    total = total + CONV(left, right, None, ctx.form)
            return total if bias_tangent is None else total + per_channel(bias_tangent, out.dim())


class WeightGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, call: tuple[DispatchKeySet, str], x: Tensor, y: Tensor) -> Any:
        keyset, ctx.form = call
        ctx.save_for_backward(x, y)
        ctx.save_for_forward(x, y)
        ctx.set_materialize_grads(False)
        return below_autograd(WEIGHT_GRAD, keyset, x, y, ctx.form)

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return (None,) * 3
        (x, y), form = ctx.saved_tensors, read(ctx.form)
        _, needs_x, needs_y = ctx.needs_input_grad
        return (
            None,
            _convolve(form, y, grad, True, is_channels_last(x.stride())) if needs_x else None,
            _convolve(form, x, grad, False, is_channels_last(y.stride())) if needs_y else None,
        )

    @staticmethod
    def jvp(
        ctx: Context, _: None, x_tangent: Tensor | None, y_tangent: Tensor | None
    ) -> Tensor | None:
        with primals(ctx) as (x, y):
            return plus(
                None if x_tangent is None else WEIGHT_GRAD(x_tangent, y, ctx.form),
                None if y_tangent is None else WEIGHT_GRAD(x, y_tangent, ctx.form),
            )


_record_conv, _record_weight_grad = recorder(Conv), recorder(WeightGrad)


def _record(
    keyset: DispatchKeySet, x: Tensor, weight: Tensor, bias: Tensor | None, form: str
) -> Any:
    """The activation's derivative needs its input, so here it runs on its own."""
    activation = read(form).activation
    if activation is None or activation not in ACTIVATIONS:  # The op's check refuses others.
        return _record_conv((keyset, form), x, weight, bias)
    linear = written(read(form)._replace(activation=None))
    return ACTIVATIONS[activation].forward(_record_conv((keyset, linear), x, weight, bias))


def differentiate_convolutions() -> None:
    differentiate(CONV, _record)
    differentiate(WEIGHT_GRAD, lambda keyset, x, y, form: _record_weight_grad((keyset, form), x, y))
