"""Autograd at the least host time for the commonest call: two operands and perhaps a bias.

Every Python frame and keyword here would show in a small layer's time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ...compat import (
    AFTER_AUTOGRAD,
    DispatchKeySet,
    OpOverload,
    any_autocast_enabled,
    caller,
    dispatch_below_in_place,
    exclude_keys,
    hidden_from_dynamo,
    is_transformed,
    redispatcher,
)
from ..dispatch.autocast import autocast_of, lowered
from ..dispatch.autograd import Context, Gradients, may_be_differentiated, single_level_apply
from ..dispatch.library import kernel
from ..dispatch.shortcut import is_plain_call
from .derivatives import (
    form_of,
    input_gradient,
    left_gradient,
    right_gradient,
    shared_operand,
    weight_gradient,
)

PlainCall = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def differentiate_product(
    op: OpOverload, record: Callable[..., Any], *, b_is_weight: bool
) -> PlainCall:
    """Like `autograd.differentiate`, but `record` gets only the calls that are not plain.

    `op` multiplies by its second argument, or by the transpose of that if it is a weight. Returns
    a quicker way to make a plain call.
    """
    redispatch = redispatcher(op)
    record_plain = single_level_apply(_node(op, b_is_weight))

    @kernel(op, "Autograd", with_keyset=True)
    def on_autograd(
        keyset: DispatchKeySet,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        *rest: Tensor,
        **keywords: Any,
    ) -> Any:
        keyset &= AFTER_AUTOGRAD
        if rest or keywords or is_transformed():
            run = record if may_be_differentiated(a, b, bias, *rest) else redispatch
            return run(keyset, a, b, bias, *rest, **keywords)
        if is_grad_enabled() and (
            b.requires_grad or a.requires_grad or (bias is not None and bias.requires_grad)
        ):
            return record_plain(keyset, a, b, bias)
        return redispatch(keyset, a, b, bias)

    return _shortcut(op, record_plain)


def _node(op: OpOverload, b_is_weight: bool) -> type[torch.autograd.Function]:
    """It gets no keyset from a call that has not been through the dispatcher."""
    redispatch, call = redispatcher(op), caller(op)
    a_gradient = input_gradient if b_is_weight else left_gradient
    b_gradient = weight_gradient if b_is_weight else right_gradient

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(
            ctx: Context, keyset: DispatchKeySet | None, a: Tensor, b: Tensor, bias: Tensor | None
        ) -> Any:
            needs_a, needs_b = a.requires_grad, b.requires_grad
            ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
            if needs_a != needs_b:
                ctx.unsaved_form = form_of(a if needs_a else b)
            if keyset is not None:
                return redispatch(keyset, a, b, bias)
            with dispatch_below_in_place():
                return call(a, b, bias)

        @staticmethod
        def backward(ctx: Context, grad: Tensor) -> Gradients:
            a, b = ctx.saved_tensors
            _, needs_a, needs_b, needs_bias = ctx.needs_input_grad
            operand = shared_operand(grad, readers=needs_a + needs_b)
            grad_a = grad_b = None
            if needs_a:
                grad_a = a_gradient(operand, b, ctx.unsaved_form if a is None else form_of(a))
            if needs_b:
                grad_b = b_gradient(operand, a, ctx.unsaved_form if b is None else form_of(b))
            # Autograd sums the bias's over the rows.
            return None, grad_a, grad_b, grad if needs_bias else None

    return Product


def _shortcut(op: OpOverload, record_plain: Callable[..., Any]) -> PlainCall:
    call = caller(op)

    def run(a: Tensor, b: Tensor, bias: Tensor | None) -> Any:
        if is_grad_enabled() and (
            b.requires_grad or a.requires_grad or (bias is not None and bias.requires_grad)
        ):
            return record_plain(None, a, b, bias)
        with dispatch_below_in_place():
            return call(a, b, bias)

    @hidden_from_dynamo
    def eagerly(a: Tensor, b: Tensor, bias: Tensor | None) -> Any:
        if a is None or b is None or not is_plain_call(a, b, bias):
            return call(a, b, bias)
        if not any_autocast_enabled():
            return run(a, b, bias)
        if not (autocast := autocast_of(a)):
            return call(a, b, bias)
        dtype, keys = autocast
        cast = lowered(a, dtype), lowered(b, dtype), None if bias is None else lowered(bias, dtype)
        with exclude_keys(keys):
            return run(*cast)

    def plain_call(a: Tensor, b: Tensor, bias: Tensor | None) -> Any:
        return op(a, b, bias) if is_dynamo_compiling() else eagerly(a, b, bias)

    return plain_call
