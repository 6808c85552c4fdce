"""The cases for convolutions: bf16, channels-last, against cuDNN."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_cutlass.ops.conv import conv2d, conv_transpose2d
from torch_cutlass.planner.conv.form import Form, written
from torch_cutlass.testing.operands import random_tensor

from .cases import BF16, Case

COLUMNS = "batch C H=W filters size stride"


def _channels_last(outer: int, channels: int, size: int, device: torch.device) -> Tensor:
    return random_tensor((outer, size, size, channels), BF16, device).permute(0, 3, 1, 2)


def training(
    batch: int, channels: int, size: int, filters: int, taps: int, stride: int, device: torch.device
) -> Iterator[Case]:
    """Each gradient is the one call that the backward pass makes for it."""
    padding = taps // 2
    steps, unreached = divmod(size + 2 * padding - taps, stride)
    x = _channels_last(batch, channels, size, device)
    weight = _channels_last(filters, channels, taps, device)
    grad = _channels_last(batch, filters, steps + 1, device)
    flops = 2 * grad.numel() * weight[0].numel()
    geometry = (stride,) * 2, (padding,) * 2, (padding - unreached,) * 2, (1, 1)
    form = written(Form("conv2d", *geometry, 1, False, True, filter_size=(taps, taps)))

    def their_gradient(index: int, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        wanted = [index == each for each in range(3)]
        gradients: list[Tensor] = torch.ops.aten.convolution_backward(
            grad, x, weight, None, [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1, wanted
        )
        return gradients[index]

    ours, theirs = (partial(op, stride=stride, padding=padding) for op in (conv2d, F.conv2d))
    yield Case("forward", (x, weight), ours, theirs, flops)
    yield Case(
        "input grad",
        (grad, weight),
        lambda g, w: conv_transpose2d(g, w, None, stride, padding, unreached),
        lambda g, w: their_gradient(0, g, x, w),
        flops,
    )
    yield Case(
        "weight grad",
        (x, grad),
        lambda x, g: torch.ops.cutlass._conv_weight_grad(x, g, form),
        lambda x, g: their_gradient(1, g, x, weight),
        flops,
    )
