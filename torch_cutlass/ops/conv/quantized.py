"""`quantized_conv2d`."""

from typing import Any

import torch
from torch import Tensor

from ...planner.conv.form import read, written
from ...runtime.dtypes import FLOAT_DTYPES
from ..dispatch.activations import ACTIVATIONS
from ..dispatch.autograd import differentiate
from ..dispatch.checks import Checks, shape_of
from ..dispatch.describe import describe_by_sample
from ..dispatch.library import Result, TensorOp, declare, implement
from ..dispatch.no_gradient import refusal
from .arguments import Sizes, compose, form_of, overload_for, schema_sizes
from .checks import check_convolution
from .passes import pose, products_of
from .reference import convolved, per_channel

QUANTIZED_CONV: TensorOp = declare(
    "_quantized_conv(Tensor x, Tensor weight, Tensor scale, Tensor? bias, str form, "
    "ScalarType? out_dtype) -> Tensor",
    copies_other_layouts=True,
)
_RESULTS = (torch.int8, *FLOAT_DTYPES)


def quantized_conv2d(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    *,
    transposed: bool = False,
    bits: int = 8,
    out_bits: int = 8,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns `activation(conv2d(x, weight) * scale + bias)`, whose sums are exact in int32.

    Args:
        x, weight: int8. With `bits=4` they hold -8 to 7, and other values saturate to those.
        scale, bias: FP32, with a value for each channel of the result. One scale may serve all.
        padding: Integers or, unless `transposed`, "same" or "valid".
        transposed: As `conv_transpose2d`, whose weight has the input's channels first.
        out_bits: 4 saturates an int8 result to -8 to 7.
        out_dtype: int8 by default, rounded to nearest even; or bfloat16, float16 or float32.
    """
    return overload_for(torch.ops.cutlass.quantized_conv2d, padding)(
        *(x, weight, scale, bias, *schema_sizes(stride, padding, dilation)),
        transposed=transposed,
        bits=bits,
        out_bits=out_bits,
        activation=activation,
        out_dtype=out_dtype,
    )


def _check(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    form: str,
    out_dtype: torch.dtype | None,
) -> list[Result]:
    known, dtype = read(form), out_dtype or torch.int8
    checks = Checks(known.op)
    checks.operands([torch.int8], x=x, weight=weight)
    for name, bits in (("bits", known.bits), ("out_bits", known.out_bits)):
        if bits not in (4, 8):
            checks.fail(f"{name} is {bits}, but must be 4 or 8")
    checks.dtype("out_dtype", dtype, _RESULTS)
    if known.out_bits == 4 and dtype != torch.int8:
        checks.fail(f"out_dtype is {dtype}, but out_bits=4 takes torch.int8")
    for name, row in (("scale", scale), ("bias", bias)):
        if row is not None:
            checks.dtype(name, row.dtype, [torch.float32])
    checks.activation(known.activation, scale)
    result = check_convolution(known, x, weight, bias, dtype)
    if shape_of(scale) not in ((), (1,), result.shape[1:2]):
        checks.fail(
            f"scale has shape {shape_of(scale)}, but must have one value, or one for each "
            f"channel of the result, {result.shape[1:2]}"
        )
    return [result]


def _saturated(values: Tensor, bits: int) -> Tensor:
    limit = 1 << (bits - 1)
    return values.clamp(-limit, limit - 1)


def _reference(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    form: str,
    out_dtype: torch.dtype | None,
) -> list[Tensor]:
    known = read(form)
    sums = convolved(known, *(_saturated(each, known.bits).double() for each in (x, weight)))
    pre = _saturated(sums, 32).float() * per_channel(scale, 4)
    out = ACTIVATIONS[known.activation].forward(pre if bias is None else pre + per_channel(bias, 4))
    is_integer = out_dtype in (None, torch.int8)
    return [_saturated(out.nan_to_num(0).round(), known.out_bits) if is_integer else out]


def _lower(
    op: str,
    x: Any,
    weight: Any,
    scale: Any,
    bias: Any,
    bits: int,
    out_bits: int,
    out_dtype: Any,
    **others: Any,
) -> dict[str, Any]:
    form = written(form_of(op, x, weight, **others)._replace(bits=bits, out_bits=out_bits))
    tensors = {"x": x, "weight": weight, "scale": scale, "bias": bias}
    return {**tensors, "form": form, "out_dtype": out_dtype}


implement(
    QUANTIZED_CONV,
    _check,
    _reference,
    lambda x, weight, scale, bias, form, out_dtype: pose(
        form, x, weight, out_dtype or x.dtype, bias, scale
    ),
)
differentiate(QUANTIZED_CONV, refusal(QUANTIZED_CONV, "detach it", "quantized_conv2d"))
describe_by_sample(QUANTIZED_CONV, products_of)
for _suffix, _padding in (("", "int[2] padding=0"), (".padding", 'str padding="valid"')):
    compose(
        f"quantized_conv2d{_suffix}(Tensor x, Tensor weight, Tensor scale, Tensor? bias=None, "
        f"int[2] stride=1, {_padding}, int[2] dilation=1, *, bool transposed=False, int bits=8, "
        "int out_bits=8, str? activation=None, ScalarType? out_dtype=None) -> Tensor",
        QUANTIZED_CONV,
        _lower,
    )
