"""The products of a layer that holds its weight in FP8."""

from typing import Any

import torch
from torch import Tensor

from ..catalog.quantized import SCALE_BLOCK
from ..catalog.weight_formats import FP8_FORMATS, WHOLE, ActivationFormat, Group
from ..ops.dispatch.autograd import Context, Gradients
from ..ops.float8.nodes import refuse_second_derivatives
from ..ops.float8.operands import Operand
from ..ops.quantized.quantize import QUANTIZE_ONCE
from ..ops.quantized.scaled_gemm import scaled_gemm
from ..weights.parts import FP8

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
            refuse_second_derivatives()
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
