"""The CPU references, on operands that are already wide."""

import torch
from torch import Tensor
from torch.nn import functional, grad

from ...planner.conv.form import Form, Ints


def _padded(x: Tensor, before: Ints, after: Ints) -> Tensor:
    pairs = zip(before[::-1], after[::-1], strict=True)
    return functional.pad(x, [max(amount, 0) for pair in pairs for amount in pair])


def _cropped(x: Tensor, starts: Ints, sizes: Ints) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True), 2):
        x = x.narrow(axis, start, size)
    return x


def convolved(form: Form, x: Tensor, weight: Tensor) -> Tensor:
    shape, zeros = form.result_shape(x.shape, weight.shape), (0,) * len(form.stride)
    if not (x.numel() and weight.numel()):
        return x.new_zeros(shape)
    x = x if form.transposed else _padded(x, form.before, form.after)
    steps = (form.stride, zeros, form.dilation)
    whole = torch.convolution(x, weight, None, *steps, form.transposed, zeros, form.groups)
    if not form.transposed:
        return _cropped(whole, zeros, shape[2:])
    whole = _padded(whole, zeros, tuple(-amount for amount in form.after))
    return _cropped(whole, form.before, shape[2:])


def weight_gradient(form: Form, x: Tensor, y: Tensor) -> Tensor:
    shape, zeros = form.weight_shape(x.shape, y.shape), (0,) * len(form.stride)
    if not (x.numel() and y.numel()):
        return x.new_zeros(shape)
    axes = zip(y.shape[2:], form.stride, form.spans(form.filter_size), strict=True)
    seen = tuple((size - 1) * stride + span for size, stride, span in axes)
    x = _cropped(_padded(x, form.before, form.after), zeros, seen)
    of_rank = grad.conv2d_weight if len(zeros) == 2 else grad.conv3d_weight
    result: Tensor = of_rank(x, shape, y, form.stride, 0, form.dilation, form.groups)  # type: ignore[no-untyped-call]
    return result


def per_channel(row: Tensor, rank: int) -> Tensor:
    """Shaped to broadcast against a tensor of so many axes."""
    return row.reshape(row.numel(), *(1,) * (rank - 2))
