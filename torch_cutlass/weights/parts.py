"""The tensors that store a quantized weight, and the values that they mean."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..catalog.quantized import DEFAULT_ZEROS
from ..catalog.weight_formats import WHOLE, WeightFormat
from ..ops.quantized.pack_weight import unpack_weight

# Gradients use it too: the fast kernels take no other type, and row scales make up for its range.
FP8 = torch.float8_e4m3fn


class WeightParts(NamedTuple):
    """Their shapes follow the format's `layout`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    # With act-order: the input feature that each place along K multiplies.
    input_order: Tensor | None = None
    # One scale for all activations. Without it, each call finds theirs.
    input_scale: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "WeightParts":
        codes, scales, *others = self
        mapped = (None if x is None else function(x) for x in others)
        return WeightParts(function(codes), function(scales), *mapped)


def dequantize(format: WeightFormat, parts: WeightParts, k: int, dtype: torch.dtype) -> Tensor:
    """The `(N, K)` weight, contiguous, and rounded once."""
    codes, scales, zeros, order, _ = parts
    if format.layout == "packed":
        codes, scales = unpack_weight(codes, k).T, scales.T
        zeros = None if zeros is None else zeros.T
    values = codes.float()
    if zeros is not None:
        values = values - _for_each_value(zeros, format, values)
    elif format.element in DEFAULT_ZEROS:
        values = values - DEFAULT_ZEROS[format.element]
    values = (values * _for_each_value(scales, format, values)).to(dtype)
    return (values if order is None else values.index_select(1, order.argsort())).contiguous()


def _for_each_value(groups: Tensor, format: WeightFormat, values: Tensor) -> Tensor:
    for axis, size in enumerate(format.group):
        if size not in (1, WHOLE):
            groups = groups.repeat_interleave(size, axis).narrow(axis, 0, values.shape[axis])
    return groups
