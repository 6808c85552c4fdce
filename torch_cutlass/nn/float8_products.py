"""A linear layer's products in FP8.

FP8 tensor cores read both operands along K, and scales may not vary along it within a block. So the
backward products need operands that were quantized for them, transposed.
"""

from typing import NoReturn

import torch
from torch import Tensor

from ..catalog.weight_formats import FP8_FORMATS, Group
from ..ops.dispatch.autograd import Context, Gradients
from ..ops.quantized.quantize import QUANTIZE_BOTH, QUANTIZE_ONCE
from ..ops.quantized.scaled_gemm import scaled_gemm
from ..weights.parts import FP8
from .converted.choice import autocast_dtype

# Values with K as their last axis, and their scales.
Operand = tuple[Tensor, Tensor]


def check_recipe(module: str, recipe: str) -> None:
    if recipe not in FP8_FORMATS:
        raise ValueError(f"nn.{module}: recipe is {recipe!r}, but must be 'row' or 'block'")


def as_matrix(x: Tensor) -> Tensor:
    rank = x.dim()
    return x if rank == 2 else x.flatten(0, -2) if rank > 2 else x[None]


def with_leading_axes(rows: Tensor, x: Tensor) -> Tensor:
    """Autograd must not take the result for a view: one loses its hooks when it is written to."""
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.shape[1]).detach()


def quantized(matrix: Tensor, group: Group) -> Operand:
    """`quantize`, without the host time of its composite kernel."""
    pair: Operand = QUANTIZE_ONCE(matrix, FP8, *group)
    return pair


def multiply(
    a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None, fast_accum: bool = False
) -> Tensor:
    """`a @ b.T + bias`."""
    named = None if dtype == torch.bfloat16 else dtype  # Naming the default costs host time.
    return scaled_gemm(a[0], b[0].T, a[1], b[1].T, bias, out_dtype=named, fast_accum=fast_accum)


def refuse_second_derivatives() -> NoReturn:
    raise RuntimeError(
        "FP8 layers have no second derivatives, so their backward pass cannot run with "
        "create_graph=True; keep the layer in high precision"
    )


def float8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, fast_accum: bool, k_major: bool
) -> Tensor:
    """`k_major` says that `weight` is (out_features, in_features), and not the reverse."""
    if bias is not None and bias.shape != (weight.shape[0 if k_major else 1],):
        out = float8_linear(x, weight, None, recipe, fast_accum, k_major)
        return out + bias.to(out.dtype)
    dtype = autocast_dtype(x) or x.dtype
    if torch.is_grad_enabled():
        arguments = x, weight, bias, recipe, fast_accum, k_major, dtype
        result: Tensor = Float8Product.apply(*arguments)  # type: ignore[no-untyped-call]
        return result
    token_group, weight_group = _groups(recipe)
    weights = quantized(weight if k_major else weight.T, weight_group)
    out = multiply(quantized(as_matrix(x), token_group), weights, dtype, bias, fast_accum)
    return with_leading_axes(out, x)


def _groups(recipe: str) -> tuple[Group, Group]:
    """The values that share a scale: in activations and gradients, and in the weight."""
    format = FP8_FORMATS[recipe]
    assert format.activations is not None
    return format.activations.group, format.group


def _both_ways(x: Tensor, group: Group, plain: bool, transposed: bool) -> tuple[Operand, Operand]:
    """`x` and `x.T` from one pass over `x`. One that is not asked for is a pair of None."""
    absent: Context = None, None
    if plain and transposed:
        values, scales, values_t, scales_t = QUANTIZE_BOTH(x, FP8, *group)
        return (values, scales), (values_t, scales_t)
    return quantized(x, group) if plain else absent, quantized(x.T, group) if transposed else absent


class Float8Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        recipe: str,
        fast_accum: bool,
        k_major: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        token_group, weight_group = _groups(recipe)
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        tokens, tokens_t = _both_ways(as_matrix(x), token_group, True, needs_weight)
        if k_major:
            weights, weights_t = _both_ways(weight, weight_group, True, needs_x)
        else:
            weights_t, weights = _both_ways(weight, weight_group, needs_x, True)
        ctx.save_for_backward(*tokens_t, *weights_t)
        ctx.group, ctx.k_major = token_group, k_major
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        return with_leading_axes(multiply(tokens, weights, dtype, bias, fast_accum), x)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            refuse_second_derivatives()
        saved = ctx.saved_tensors
        tokens_t, weights_t = (saved[0], saved[1]), (saved[2], saved[3])
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        rows = as_matrix(grad)
        grads, grads_t = _both_ways(rows, ctx.group, needs_x, needs_weight)
        grad_x = with_leading_axes(multiply(grads, weights_t, x_dtype), grad) if needs_x else None
        left, right = (grads_t, tokens_t) if ctx.k_major else (tokens_t, grads_t)
        grad_weight = multiply(left, right, weight_dtype) if needs_weight else None
        grad_bias = rows.sum(0, dtype=bias_dtype) if needs_bias else None
        return grad_x, grad_weight, grad_bias, None, None, None, None
