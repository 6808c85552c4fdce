"""The checks of a convolution's tensors against its form."""

import torch
from torch import Tensor

from ...planner.conv.form import Form
from ..dispatch.checks import Checks, shape_of
from ..dispatch.library import Result


def check_convolution(
    form: Form, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Result:
    """All but the dtypes."""
    checks, groups = Checks(form.op), form.groups
    shapes = f"the input has shape {shape_of(x)} and weight has shape {shape_of(weight)}"
    if weight.shape[0] % groups:
        checks.fail(
            f"weight has shape {shape_of(weight)}, but groups={groups} must divide its first axis"
        )
    channels = weight.shape[0] if form.transposed else weight.shape[1] * groups
    if x.shape[1] != channels:
        checks.fail(f"{shapes}, but with groups={groups} the input must have {channels} channels")
    if any(size == 0 for size in (*x.shape[2:], *weight.shape[2:])):
        checks.fail(f"{shapes}, but no spatial axis may be empty")
    shape = form.result_shape(x.shape, weight.shape)
    if any(size < 1 for size in shape[2:]):
        remedy = "use less padding" if form.transposed else "pad the input to the filter's span"
        checks.fail(f"{shapes}, which leaves the result a size of {shape[2:]}; {remedy}")
    if bias is not None:
        checks.exact_shape("bias", bias, shape[1:2], "one value for each channel of the result")
    return Result(shape, dtype, form.result_strides(shape))
