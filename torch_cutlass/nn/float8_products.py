"""A linear layer's products in FP8.

FP8 tensor cores read both operands along K, and scales may not vary along it within a block. So the
backward products need operands that were quantized for them, transposed.
"""

from math import prod
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ..catalog.narrow import SCALE_BLOCK
from ..ops.autograd import Context, Gradients
from ..ops.quantize import quantize
from ..ops.scaled_gemm import scaled_gemm
from .choice import autocast_dtype

# Of gradients too: the fast kernels take no other, and a scale to each row makes up for its range.
FP8 = torch.float8_e4m3fn
Block = tuple[int, int]
# Values with K as their last axis, and their scales.
Operand = tuple[Tensor, Tensor]


class Recipe(NamedTuple):
    # Activations and gradients.
    tokens: Block
    weights: Block


RECIPES = {
    "row": Recipe((1, -1), (1, -1)),
    "block": Recipe((1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK)),
}


def check_recipe(module: str, recipe: str) -> None:
    if recipe not in RECIPES:
        raise ValueError(f"nn.{module}: recipe is {recipe!r}, but must be 'row' or 'block'")


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def result_dtype(x: Tensor) -> torch.dtype:
    return autocast_dtype(x.device.type) or x.dtype


def quantized(x: Tensor, block: Block) -> Operand:
    values, scales = quantize(x, FP8, block)
    return values, scales


def multiply(
    a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None, fast_accum: bool = False
) -> Tensor:
    """`a @ b.T + bias`."""
    return scaled_gemm(a[0], b[0].T, a[1], b[1].T, bias, out_dtype=dtype, fast_accum=fast_accum)


def refuse_second_derivatives() -> NoReturn:
    raise RuntimeError(
        "FP8 layers have no second derivatives, so their backward pass cannot run with "
        "create_graph=True; keep the layer in high precision"
    )


def float8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, fast_accum: bool, k_major: bool
) -> Tensor:
    """`k_major` says that `weight` is (out_features, in_features), and not the reverse."""
    rows, dtype = as_matrix(x), result_dtype(x)
    if torch.is_grad_enabled():
        arguments = rows, weight, bias, recipe, fast_accum, k_major, dtype
        out: Tensor = Float8Product.apply(*arguments)  # type: ignore[no-untyped-call]
    else:
        blocks = RECIPES[recipe]
        weights = quantized(weight if k_major else weight.T, blocks.weights)
        out = multiply(quantized(rows, blocks.tokens), weights, dtype, bias, fast_accum)
    return out.view(*x.shape[:-1], out.shape[1])


def _both_ways(x: Tensor, block: Block, plain: bool, transposed: bool) -> tuple[Operand, Operand]:
    """`x` and `x.T` from one pass over `x`. One that is not asked for is a pair of None."""
    absent: Context = None, None
    if plain and transposed:
        values, scales, values_t, scales_t = quantize(x, FP8, block, transposed=True)
        return (values, scales), (values_t, scales_t)
    return (
        quantized(x, block) if plain else absent,
        quantized(x.T, block) if transposed else absent,
    )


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
        blocks = RECIPES[recipe]
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        tokens, tokens_t = _both_ways(x, blocks.tokens, True, needs_weight)
        if k_major:
            weights, weights_t = _both_ways(weight, blocks.weights, True, needs_x)
        else:
            weights_t, weights = _both_ways(weight, blocks.weights, needs_x, True)
        ctx.save_for_backward(*tokens_t, *weights_t)
        ctx.block, ctx.k_major = blocks.tokens, k_major
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        return multiply(tokens, weights, dtype, bias, fast_accum)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            refuse_second_derivatives()
        saved = ctx.saved_tensors
        tokens_t, weights_t = (saved[0], saved[1]), (saved[2], saved[3])
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        grads, grads_t = _both_ways(grad, ctx.block, needs_x, needs_weight)
        grad_x = multiply(grads, weights_t, x_dtype) if needs_x else None
        left, right = (grads_t, tokens_t) if ctx.k_major else (tokens_t, grads_t)
        grad_weight = multiply(left, right, weight_dtype) if needs_weight else None
        grad_bias = grad.sum(0, dtype=bias_dtype) if needs_bias else None
        return grad_x, grad_weight, grad_bias, None, None, None, None
