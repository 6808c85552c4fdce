"""Autograd at the least host time for the commonest call: two operands and perhaps a bias.

Every Python frame and keyword here would show in a small layer's time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ...compat import AFTER_AUTOGRAD, DispatchKeySet, OpOverload, is_transformed, redispatcher
from ..dispatch.autograd import Context, Gradients, may_be_differentiated, single_level_apply
from ..dispatch.library import kernel
from .derivatives import (
    Form,
    form_of,
    left_gradient,
    right_gradient,
    shared_operand,
    weight_gradient,
)


def differentiate_product(op: OpOverload, record: Callable[..., Any], *, b_is_weight: bool) -> None:
    """Like `autograd.differentiate`, but `record` gets only the calls that are not plain.

    `op` multiplies by its second argument, or by the transpose of that if it is a weight.
    """
    redispatch = redispatcher(op)
    b_gradient = weight_gradient if b_is_weight else right_gradient

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(
            ctx: Context, keyset: DispatchKeySet, a: Tensor, b: Tensor, bias: Tensor | None
        ) -> Any:
            needs_a, needs_b = a.requires_grad, b.requires_grad
            ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
            if needs_a != needs_b:
                ctx.unsaved_form = form_of(a if needs_a else b)
            return redispatch(keyset, a, b, bias)

        @staticmethod
        def backward(ctx: Context, grad: Tensor) -> Gradients:
            a, b = ctx.saved_tensors
            _, needs_a, needs_b, needs_bias = ctx.needs_input_grad
            operand = shared_operand(grad, readers=needs_a + needs_b)

            def form(saved: Tensor | None) -> Form:
                return ctx.unsaved_form if saved is None else form_of(saved)

            return (
                None,
                left_gradient(operand, b.t() if b_is_weight else b, form(a)) if needs_a else None,
                b_gradient(operand, a, form(b)) if needs_b else None,
                grad if needs_bias else None,  # Autograd sums it over the rows.
            )

    record_plain = single_level_apply(Product)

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
