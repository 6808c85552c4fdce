"""Arithmetic for references, which shares no code with the ops' CPU kernels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


def wide(x: Tensor) -> Tensor:
    """A plain copy in FP64 or complex128 on the CPU, cut off from autograd."""
    dtype = torch.complex128 if x.is_complex() else torch.float64
    return x.detach().resolve_conj().resolve_neg().to("cpu", dtype, copy=True)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """To nearest. Types of one byte saturate, and int32 wraps."""
    if dtype.itemsize == 1 and dtype != torch.float8_e8m0fnu:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        x = (x if dtype.is_floating_point else x.nan_to_num(0).round()).clamp(
            limits.min, limits.max
        )
    return (x.long() if dtype == torch.int32 else x).to(dtype)


def spread(scale: Tensor, shape: Sequence[int], block: int = 128) -> Tensor:
    """A scale for each element. Along an axis it has one for all, for each, or for each block."""
    for axis in range(-scale.dim(), 0):
        if scale.shape[axis] not in (1, shape[axis]):
            scale = scale.repeat_interleave(block, axis).narrow(axis, 0, shape[axis])
    return scale.expand(*shape)


def scaled_product(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, block: int = 128
) -> Tensor:
    return (a * spread(scale_a, a.shape, block)) @ (b * spread(scale_b, b.shape, block))


def dequantized(weight: Tensor, scales: Tensor, zeros: Any) -> Tensor:
    each = partial(spread, shape=weight.shape, block=len(weight) // max(len(scales), 1))
    return (weight - each(torch.as_tensor(zeros, device=weight.device))) * each(scales)
