"""A linear layer's products in FP8.

FP8 tensor cores read both operands along K, and scales may not vary along it within a block. So the
backward products need operands that were quantized for them, transposed.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..catalog.quantized import SCALE_BLOCK
from ..catalog.weight_formats import FP8_FORMATS, WHOLE, ActivationFormat, Group
from ..ops.dispatch.autograd import Context, Gradients
from ..ops.quantized.quantize import QUANTIZE_BOTH, QUANTIZE_ONCE
from ..ops.quantized.scaled_gemm import scaled_gemm
from ..weights.parts import FP8
from .converted.choice import autocast_dtype

# Values with K as their last axis, and their scales.
Operand = tuple[Tensor, Tensor]
# For each recipe, the values that share a scale: in activations and gradients, and in the weight.
GROUPS = {k: (x.activations.group, x.group) for k, x in FP8_FORMATS.items() if x.activations}
_LARGEST = torch.finfo(FP8).max


def check_recipe(module: str, recipe: str) -> None:
    if recipe not in FP8_FORMATS:
        raise ValueError(f"nn.{module}: recipe is {recipe!r}, but must be 'row' or 'block'")


def _as_matrix(x: Tensor) -> Tensor:
    rank = x.dim()
    return x if rank == 2 else x.flatten(0, -2) if rank > 2 else x[None]


def _with_leading_axes(rows: Tensor, x: Tensor) -> Tensor:
    """Autograd must not take the result for a view: one loses its hooks when it is written to."""
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.shape[1]).detach()


def quantized(matrix: Tensor, group: Group) -> Operand:
    """`quantize`, without the host time of its composite kernel."""
    pair: Operand = QUANTIZE_ONCE(matrix, FP8, *group)
    return pair


def _multiply(
    a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None, fast_accum: bool = False
) -> Tensor:
    """`a @ b.T + bias`."""
    named = None if dtype == torch.bfloat16 else dtype  # Naming the default costs host time.
    return scaled_gemm(a[0], b[0].T, a[1], b[1].T, bias, out_dtype=named, fast_accum=fast_accum)


def _refuse_second_derivatives() -> NoReturn:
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
    token_group, weight_group = GROUPS[recipe]
    weights = quantized(weight if k_major else weight.T, weight_group)
    out = _multiply(quantized(_as_matrix(x), token_group), weights, dtype, bias, fast_accum)
    return _with_leading_axes(out, x)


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
        token_group, weight_group = GROUPS[recipe]
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        tokens, tokens_t = _both_ways(_as_matrix(x), token_group, True, needs_weight)
        if k_major:
            weights, weights_t = _both_ways(weight, weight_group, True, needs_x)
        else:
            weights_t, weights = _both_ways(weight, weight_group, needs_x, True)
        ctx.save_for_backward(*tokens_t, *weights_t)
        ctx.group, ctx.k_major = token_group, k_major
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        return _with_leading_axes(_multiply(tokens, weights, dtype, bias, fast_accum), x)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            _refuse_second_derivatives()
        saved = ctx.saved_tensors
        tokens_t, weights_t = (saved[0], saved[1]), (saved[2], saved[3])
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        rows = _as_matrix(grad)
        grads, grads_t = _both_ways(rows, ctx.group, needs_x, needs_weight)
        grad_x = _with_leading_axes(_multiply(grads, weights_t, x_dtype), grad) if needs_x else None
        left, right = (grads_t, tokens_t) if ctx.k_major else (tokens_t, grads_t)
        grad_weight = _multiply(left, right, weight_dtype) if needs_weight else None
        grad_bias = rows.sum(0, dtype=bias_dtype) if needs_bias else None
        return grad_x, grad_weight, grad_bias, None, None, None, None


def inference_product(
    x: Tensor,
    bias: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    input_scale: Tensor | None,
    activations: ActivationFormat,
    fast_accum: bool,
    dtype: torch.dtype,
) -> Tensor:
    tokens = _quantized_input(_as_matrix(x), activations, input_scale)
    return _with_leading_axes(_multiply(tokens, (codes, scales), dtype, bias, fast_accum), x)


def _quantized_input(x: Tensor, format: ActivationFormat, static_scale: Tensor | None) -> Operand:
    if static_scale is not None:
        return (x / static_scale).clamp_(-_LARGEST, _LARGEST).to(FP8), static_scale
    if format.bound is not None and format.bound < torch.finfo(x.dtype).max:
        x = x.clamp(-format.bound, format.bound)
    values, scales = quantized(x, format.group)
    if not format.power_of_two:
        return values, scales
    # Carries any bit of the fraction into the exponent. A scale of NaN must stay one.
    rounded = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    scales = torch.where(scales.isnan(), scales, rounded)
    each = scales if format.group[1] == WHOLE else scales.repeat_interleave(SCALE_BLOCK, 1)
    return (x / each[:, : x.shape[1]]).to(FP8), scales


class Float8InferenceProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> Tensor:
        """Takes the arguments of `inference_product`."""
        x, bias, codes, scales, _, activations, _, _ = arguments
        ctx.save_for_backward(codes, scales)
        ctx.group, ctx.dtypes = activations.group, (x.dtype, None if bias is None else bias.dtype)
        return inference_product(*arguments)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            _refuse_second_derivatives()
        codes, scales = ctx.saved_tensors
        x_dtype, bias_dtype = ctx.dtypes
        rows = _as_matrix(grad)
        grad_bias = rows.sum(0, dtype=bias_dtype) if ctx.needs_input_grad[1] else None
        grad_x = None
        if ctx.needs_input_grad[0]:
            if ctx.group[1] == WHOLE:  # Row scales now vary along the sum, so `rows` takes them.
                rows, scales = rows * scales.T, scales.new_ones(1, 1)
            product = _multiply(quantized(rows, ctx.group), (codes.T, scales.T), x_dtype)
            grad_x = _with_leading_axes(product, grad)
        return grad_x, grad_bias, None, None, None, None, None, None
