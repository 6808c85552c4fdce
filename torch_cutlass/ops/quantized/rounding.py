"""Rounding to 8 bits and to 4. It gives the bits of csrc/launcher/rounding.cuh and its kin."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...catalog.microscaling import Format
from ...planner.launcher.scale_blocks import WHOLE, scale_shape
from ...runtime.dtypes import FP8_DTYPES
from ..dispatch.microscaling import FP4, in_atoms

LARGEST = {**{dtype: torch.finfo(dtype).max for dtype in FP8_DTYPES}, torch.int8: 127.0, FP4: 6.0}
# The least scale whose reciprocal is finite.
SMALLEST_SCALE = torch.finfo(torch.float32).smallest_normal

_SMALLEST_E4M3 = 2.0**-9
# Halfway from 448 to the next step, which e4m3 lacks.
_E4M3_OVERFLOW = 464.0
_E8M0_BIAS = 127


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """By way of FP32 to the nearest finite value of an 8-bit type. NaN gives 0 in int8."""
    if dtype.is_floating_point:
        return x.float().clamp(-LARGEST[dtype], LARGEST[dtype]).to(dtype)
    limits = torch.iinfo(dtype)
    return x.float().nan_to_num(0).round().clamp(limits.min, limits.max).to(dtype)


def scaled_pair(x: Tensor, dtype: torch.dtype, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The values of an FP32 matrix and their FP32 scales, rounded just where the kernels round."""
    (m, n), (down, across) = x.shape, scale_shape(tuple(x.shape), block)
    rows, columns = (max(s, 1) if e == WHOLE else e for s, e in zip(x.shape, block, strict=True))
    blocks = F.pad(x, (0, across * columns - n, 0, down * rows - m))
    blocks = blocks.reshape(down, rows, across, columns)
    maxima = blocks.abs().amax((1, 3), keepdim=True)
    # Division by a Python number may multiply by its reciprocal.
    scales = (maxima / torch.full_like(maxima, LARGEST[dtype])).clamp(min=SMALLEST_SCALE)
    is_lost = ~maxima.isfinite()
    values = blocks * scales.reciprocal()
    if dtype.is_floating_point:
        values = values.masked_fill(is_lost, torch.nan)
    else:
        values = values.round().masked_fill(is_lost, 0)
    values = values.reshape(down * rows, across * columns)[:m, :n]
    return values.to(dtype), scales.masked_fill(is_lost, torch.nan).view(down, across)


def microscaled_pair(
    x: Tensor, dtype: torch.dtype, recipe: Format, global_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The values of an FP32 matrix, with FP4 as bytes, and their scales."""
    m, n = x.shape
    padded = F.pad(x, (0, -n % recipe.block))
    blocks = padded.reshape(m, padded.shape[1] // recipe.block, recipe.block)
    maxima = blocks.abs().amax(2)
    if recipe.scale_type == "e8m0":
        scales, divisors = _mx_scales(maxima, LARGEST[dtype])
    else:
        scales, divisors = _nvfp4_scales(maxima, global_scale)
    values = blocks * divisors.reciprocal()[..., None]
    lost = 0 if dtype == FP4 else torch.nan
    values = values.masked_fill(divisors.isnan()[..., None], lost).flatten(1)
    q = _fp4_pairs(values[:, : n + n % 2]) if dtype == FP4 else saturated(values[:, :n], dtype)
    return q, in_atoms(scales)


def _mx_scales(maxima: Tensor, largest: float) -> tuple[Tensor, Tensor]:
    """Each is the least power of two that brings its block into range. Then come FP32 copies."""
    needed = (maxima.double() / torch.full_like(maxima, largest)).clamp(min=2.0**-_E8M0_BIAS)
    fraction, exponent = needed.frexp()
    codes = (exponent - (fraction == 0.5).int() + _E8M0_BIAS).masked_fill(~maxima.isfinite(), 0xFF)
    scales = codes.to(torch.uint8).view(torch.float8_e8m0fnu)
    return scales, scales.float()


def _nvfp4_scales(maxima: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The scales, and their products with the global one."""
    given = maxima.new_ones(()) if global_scale is None else global_scale.detach().reshape(())
    is_lost = ~(maxima.isfinite() & given.isfinite() & (given >= 0))
    # Division by one number may multiply by its reciprocal.
    common = given.clamp(min=SMALLEST_SCALE).expand_as(maxima).contiguous()
    wanted = (maxima / torch.full_like(maxima, LARGEST[FP4]) / common).clamp(min=_SMALLEST_E4M3)
    is_lost |= wanted > _E4M3_OVERFLOW
    scales = saturated(wanted.masked_fill(is_lost, torch.nan), torch.float8_e4m3fn)
    return scales, (scales.float() * common).clamp(min=SMALLEST_SCALE)


def default_global_scale(x: Tensor) -> Tensor:
    """1, or NaN if all of `x` is so small that NVFP4's scales alone would lose it."""
    largest = torch.linalg.vector_norm(x.detach(), torch.inf).float()
    is_lost = (largest > 0) & (largest < 2 * _SMALLEST_E4M3 * LARGEST[FP4])
    return torch.ones_like(largest).masked_fill(is_lost, torch.nan)


def _fp4_pairs(x: Tensor) -> Tensor:
    size = x.abs()
    # Neighbouring codes are 0.5 apart up to 2, then 1 apart up to 4, and then 2.
    by_spacing = torch.stack(((size * 2).round(), size.round() + 2, (size / 2).round() + 4))
    codes = by_spacing.amin(0).clamp(max=7).to(torch.uint8) | x.signbit().to(torch.uint8) << 3
    return codes[:, 0::2] | codes[:, 1::2] << 4
