"""The derivatives of the grouped ops, as calls of `grouped_gemm`'s other forms.

Those read nothing past the last group, so whatever a gradient holds there needs no mask.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import DispatchKeySet, OpOverload
from ...planner.views import TMA_ALIGNMENT_BYTES
from ..dense.derivatives import Form, form_of, is_column_major, shared_operand
from ..dense.wide_gradients import (
    as_operand,
    needs_range,
    split_product,
    terms_of,
    wide_gemm,
    without_autocast,
)
from ..dispatch.activations import ACTIVATIONS, gate_backward
from ..dispatch.autograd import Context, Gradients, below_autograd, plus, primals
from .checks import ragged_axis
from .rows import SUM_ROWS, TAKE_ROWS


class Call(NamedTuple):
    op: OpOverload
    keyset: DispatchKeySet
    activation: str | None
    out_dtype: torch.dtype | None


def _product(*args: Tensor | None, **keywords: Any) -> Tensor:
    out: Tensor = torch.ops.cutlass.grouped_gemm.default(*args, **keywords)
    return out


def product_in_form(
    left: Tensor, right: Tensor, offs: Tensor | None, form: Form, dtype: torch.dtype | None = None
) -> Tensor:
    """In the form's layout, so that autograd can keep a weight's gradient without a copy."""
    product: Callable[..., Tensor] = _wide_product if left.dtype is not right.dtype else _product
    if dtype not in (None, left.dtype):
        product = partial(_product, out_dtype=dtype)
    if is_column_major(form[1]):
        return product(right.mT, left.mT, offs).mT
    return product(left, right, offs)


def _wide_product(left: Tensor, right: Tensor, offs: Tensor | None) -> Tensor:
    if not needs_range(left, right):  # Autocast is on, and gives them one dtype.
        return _product(left, right, offs)
    if offs is None:
        return wide_gemm(left, right)
    return split_product(partial(_product, offs=offs), left, right)


def _bias_gradient(grad: Tensor, operand: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of each group's rows of `grad`. `operand` is its copy for products in `dtype`."""
    if grad.dtype == dtype:
        return group_sums([operand], offs, dtype)
    if operand.dtype == dtype:
        return group_sums([operand, (grad - operand).to(dtype)], offs, grad.dtype)
    with without_autocast(grad):
        return group_sums(terms_of(grad, 3), offs, grad.dtype)


def group_sums(terms: list[Tensor], offs: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of each group's rows of all the terms."""
    # Spaced out, since TMA steps along K by multiples of 16 bytes.
    ones = terms[0].new_ones(terms[0].shape[0], TMA_ALIGNMENT_BYTES // terms[0].itemsize)[:, :1].mT
    first, *others = (_product(ones, term, offs, out_dtype=dtype) for term in terms)
    return sum(others, first).squeeze(1)


class GroupedGemm(torch.autograd.Function):
    """Records any of the three ops. The results after the first are the products."""

    @staticmethod
    def forward(
        ctx: Context,
        call: Call,
        offs: Tensor | None,
        index: Tensor | None,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        b_up: Tensor | None,
    ) -> Any:
        tensors = a, b, offs, bias, index, None, None, b_up
        results = below_autograd(
            call.op, call.keyset, *tensors, activation=call.activation, out_dtype=call.out_dtype
        )
        products = results[1:] if isinstance(results, tuple) else ()
        needs_a, *needs_weights = ctx.needs_input_grad[4:]
        weights = (b, b_up) if needs_a else (None, None)
        ctx.save_for_backward(offs, index, a if any(needs_weights) else None, *weights, *products)
        ctx.save_for_forward(offs, index, a, b, b_up, *products)
        ctx.set_materialize_grads(False)
        ctx.call, ctx.dtype, ctx.ragged = call, a.dtype, ragged_axis(a, b)
        ctx.forms = [form_of(x) for x in (a, b, b_up) if x is not None]
        return results

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, *product_grads: Tensor | None) -> Gradients:
        offs, index, a, b, b_up, *products = ctx.saved_tensors
        needs_bias, needs_a, *needs_weights = ctx.needs_input_grad[3:]
        a_form, *weight_forms = ctx.forms
        if a is not None and index is not None:
            a = TAKE_ROWS(a, index)
        grad_bias = grad_a = None
        weight_grads: list[Tensor | None] = [None, None]
        for i, total in enumerate(_before_epilogue(ctx.call, grad, product_grads, products)):
            if total is None:
                continue
            readers = needs_a + needs_weights[i] + needs_bias
            operand = shared_operand(as_operand(total, ctx.dtype), readers)
            if needs_a:
                form = a_form if index is None else ((), ())
                grad_a = plus(grad_a, product_in_form(operand, (b, b_up)[i].mT, offs, form))
            if needs_weights[i]:
                weight_grads[i] = product_in_form(a.mT, operand, offs, weight_forms[i])
            if needs_bias and ctx.ragged == "m":
                grad_bias = _bias_gradient(total, operand, offs, ctx.dtype)
            elif needs_bias:
                grad_bias = total.sum(1)
        if grad_a is not None and index is not None:
            grad_a = SUM_ROWS(grad_a, index, a_form[0][0])
        return None, None, None, grad_bias, grad_a, *weight_grads

    @staticmethod
    def jvp(ctx: Context, *tangents: Tensor | None) -> Tensor | tuple[Tensor, ...]:
        bias_tangent, a_tangent, b_tangent, b_up_tangent = tangents[3:]
        forward, backward = ACTIVATIONS[ctx.call.activation]
        with primals(ctx) as (offs, index, a, b, b_up, *products):

            def tangent_of(weight: Tensor, weight_tangent: Tensor | None) -> Tensor:
                pairs = ((a_tangent, weight), (a, weight_tangent))
                # With neither tangent, an empty K gives the zeros that the bias is added to.
                first, *others = [(x, y) for x, y in pairs if x is not None and y is not None] or [
                    (a.narrow(-1, 0, 0), weight.narrow(-2, 0, 0))
                ]
                dtype = ctx.call.out_dtype
                terms = (_product(*pair, offs, None, index, out_dtype=dtype) for pair in others)
                return sum(terms, _product(*first, offs, bias_tangent, index, out_dtype=dtype))

            tangent = tangent_of(b, b_tangent)
            if b_up is None:
                return (backward(tangent, products[0]), tangent) if products else tangent
            (gate, up), up_tangent = products, tangent_of(b_up, b_up_tangent)
            return backward(tangent, gate) * up + forward(gate) * up_tangent, tangent, up_tangent


def _before_epilogue(
    call: Call, grad: Tensor | None, product_grads: Gradients, products: list[Tensor]
) -> Gradients:
    """Each product's gradient: through the epilogue, plus what reaches it directly."""
    if not products:
        return (grad,)
    if grad is None:
        return product_grads
    if len(products) == 1:
        return (plus(product_grads[0], ACTIVATIONS[call.activation].backward(grad, *products)),)
    gate, up = products
    return tuple(map(plus, product_grads, gate_backward(grad, gate, up, str(call.activation))))
