"""A linear layer's product with a quantized weight. Gradients reach the input and the bias."""

from typing import Any

import torch
from torch import Tensor

from ..catalog.quantized import SCALE_BLOCK
from ..catalog.weight_formats import WHOLE, ActivationFormat, WeightFormat
from ..ops.dense.linear import linear
from ..ops.dispatch.autograd import Context, Gradients
from ..ops.quantized.mixed_gemm import mixed_gemm
from ..weights.parts import FP8, WeightParts, dequantize
from .converted.choice import autocast_dtype
from .float8_products import (
    Operand,
    as_matrix,
    multiply,
    quantized,
    refuse_second_derivatives,
    with_leading_axes,
)

_LARGEST = torch.finfo(FP8).max


def quantized_linear(
    x: Tensor, format: WeightFormat, parts: WeightParts, bias: Tensor | None, fast_accum: bool
) -> Tensor:
    if bias is not None and bias.shape != (parts.codes.shape[0],):
        out = quantized_linear(x, format, parts, None, fast_accum)
        return out + bias.to(out.dtype)
    if format.layout == "packed":
        return _packed_product(x, parts, bias)
    dtype = autocast_dtype(x) or x.dtype
    if format.activations is None:
        weight = dequantize(format, parts, x.shape[-1], dtype)
        return linear(x, weight, None if bias is None else bias.to(dtype))
    arguments = x, bias, parts.codes, parts.scales, parts.input_scale
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        result: Tensor = Float8InferenceProduct.apply(
            *arguments, format.activations, fast_accum, dtype
        )  # type: ignore[no-untyped-call]
        return result
    return _float8_product(*arguments, format.activations, fast_accum, dtype)


def _packed_product(x: Tensor, parts: WeightParts, bias: Tensor | None) -> Tensor:
    if autocast_dtype(x) is None:
        if x.dtype == torch.float32:
            return _packed_product(x.bfloat16(), parts, bias).float()
        if bias is not None and bias.dtype != x.dtype:
            bias = bias.to(x.dtype)
    if parts.input_order is not None:
        x = x.index_select(-1, parts.input_order)
    return mixed_gemm(x, parts.codes, parts.scales, parts.zeros, bias)


def _float8_product(
    x: Tensor,
    bias: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    input_scale: Tensor | None,
    activations: ActivationFormat,
    fast_accum: bool,
    dtype: torch.dtype,
) -> Tensor:
    tokens = _quantized_input(as_matrix(x), activations, input_scale)
    return with_leading_axes(multiply(tokens, (codes, scales), dtype, bias, fast_accum), x)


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
        """Takes the arguments of `_float8_product`."""
        x, bias, codes, scales, _, activations, _, _ = arguments
        ctx.save_for_backward(codes, scales)
        ctx.group, ctx.dtypes = activations.group, (x.dtype, None if bias is None else bias.dtype)
        return _float8_product(*arguments)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            refuse_second_derivatives()
        codes, scales = ctx.saved_tensors
        x_dtype, bias_dtype = ctx.dtypes
        rows = as_matrix(grad)
        grad_bias = rows.sum(0, dtype=bias_dtype) if ctx.needs_input_grad[1] else None
        grad_x = None
        if ctx.needs_input_grad[0]:
            if ctx.group[1] == WHOLE:  # Row scales now vary along the sum, so `rows` takes them.
                rows, scales = rows * scales.T, scales.new_ones(1, 1)
            product = multiply(quantized(rows, ctx.group), (codes.T, scales.T), x_dtype)
            grad_x = with_leading_axes(product, grad)
        return grad_x, grad_bias, None, None, None, None, None, None
