"""`_conv`, which may be transposed, and `_conv_weight_grad`."""

from collections.abc import Mapping
from math import prod
from typing import Any

from torch import Tensor

from ...catalog.dtypes import DType
from ...planner.conv.form import read
from ...planner.standalone import Standalone
from ...planner.views import View
from ...runtime.dtypes import REAL_DTYPES
from ..dispatch.activations import ACTIVATIONS
from ..dispatch.arithmetic import widened
from ..dispatch.checks import Checks, shape_of
from ..dispatch.describe import describe_by_sample
from ..dispatch.library import Result, TensorOp, declare, implement
from .checks import check_convolution
from .reference import convolved, per_channel, weight_gradient

# The input's name shows in `explain`.
CONV: TensorOp = declare(
    "_conv(Tensor input, Tensor weight, Tensor? bias, str form) -> Tensor",
    copies_other_layouts=True,
)
WEIGHT_GRAD: TensorOp = declare(
    "_conv_weight_grad(Tensor input, Tensor grad, str form) -> Tensor", copies_other_layouts=True
)


def pose(
    form: str,
    x: View,
    other: View,
    out_dtype: DType,
    bias: View | None = None,
    scale: View | None = None,
) -> Standalone:
    from ...planner.conv.problem import Convolution

    return Convolution(read(form), x, other, out_dtype, bias, scale)


def products_of(arguments: Mapping[str, Any]) -> int:
    """The whole weight multiplies at each pixel of the side that is not strided over."""
    x, weight, *_ = arguments.values()
    form = read(arguments["form"])
    batch, _, *sizes = x.shape if form.transposed else form.result_shape(x.shape, weight.shape)
    count: int = batch * prod(sizes) * prod(weight.shape)
    return count


def _check(input: Tensor, weight: Tensor, bias: Tensor | None, form: str) -> list[Result]:
    checks = Checks(read(form).op)
    checks.operands(REAL_DTYPES, input=input, weight=weight)
    if bias is not None and bias.dtype != input.dtype:
        checks.fail(f"bias is {bias.dtype} and input is {input.dtype}; cast them to one dtype")
    checks.activation(read(form).activation, input)
    return [check_convolution(read(form), input, weight, bias, input.dtype)]


def _reference(input: Tensor, weight: Tensor, bias: Tensor | None, form: str) -> list[Tensor]:
    pre = convolved(read(form), widened(input), widened(weight))
    pre = pre if bias is None else pre + per_channel(bias, pre.dim())
    return [ACTIVATIONS[read(form).activation].forward(pre)]


def _check_gradient(input: Tensor, grad: Tensor, form: str) -> list[Result]:
    known = read(form)
    checks = Checks(known.op)
    checks.operands(REAL_DTYPES, input=input, grad=grad)
    shape = known.weight_shape(input.shape, grad.shape)
    if shape_of(grad) != (wanted := known.result_shape(input.shape, shape)):
        checks.fail(f"grad has shape {shape_of(grad)}, but must have the result's, {wanted}")
    return [Result(shape, input.dtype, known.result_strides(shape))]


def _gradient_products(arguments: Mapping[str, Any]) -> int:
    x, grad, form = arguments.values()
    count: int = prod(grad.shape) * prod(read(form).weight_shape(x.shape, grad.shape)[1:])
    return count


implement(
    CONV,
    _check,
    _reference,
    lambda input, weight, bias, form: pose(form, input, weight, input.dtype, bias),
)
describe_by_sample(CONV, products_of)

implement(
    WEIGHT_GRAD,
    _check_gradient,
    lambda input, grad, form: [weight_gradient(read(form), widened(input), widened(grad))],
    lambda input, grad, form: pose(form, input, grad, input.dtype),
)
describe_by_sample(WEIGHT_GRAD, _gradient_products)
