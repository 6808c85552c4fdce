"""The MX and NVFP4 formats, from their description in the docs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .problems import Builder

FP4 = torch.float4_e2m1fn_x2
FP4_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


class Format(NamedTuple):
    # None is either FP8 type.
    dtype: torch.dtype | None
    block: int
    scale_dtype: torch.dtype


FORMATS = {
    "mxfp8": Format(None, 32, torch.float8_e8m0fnu),
    "mxfp4": Format(FP4, 32, torch.float8_e8m0fnu),
    "nvfp4": Format(FP4, 16, torch.float8_e4m3fn),
}


def swizzled(scales: Tensor, padding: float) -> Tensor:
    rows, count = scales.shape
    r, j, across = torch.arange(rows)[:, None], torch.arange(count), -(-count // 4)
    places = 512 * (r // 128 * across + j // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + j % 4
    flat = scales.new_full((512 * -(-rows // 128) * across,), padding)
    flat[places] = scales
    return flat


def paired(codes: Tensor) -> Tensor:
    """Two codes of FP4 to a byte."""
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] + 16 * codes[..., 1::2]


def microscaled_factor(
    build: Builder, name: str, rows: int, k: int, fp8: torch.dtype, recipe: str
) -> Tensor:
    """Adds `a` or `b`, with FP4 as bytes, and its scales. Returns the (rows, K) that they mean."""
    dtype, block, scale_dtype = FORMATS[recipe]
    if dtype == FP4:
        k += k % 2
        codes = build.integers(name, (rows, k), 0, 15)
        values = torch.cat([FP4_SIZES, -FP4_SIZES])[codes.long()]
        stored, stored_dtype = paired(codes), torch.uint8
    else:
        stored = values = build.integers(name, (rows, k), -4, 4)
        stored_dtype = fp8
    stored, order = (stored, "rows") if name == "a" else (stored.T, "columns")
    build.add(name, stored, stored_dtype, order, may_repeat=False)
    scales = 2 ** build.integers(f"scale_{name}", (rows, -(-k // block)), -2, 0)
    build.add(f"scale_{name}", swizzled(scales, 1), scale_dtype, may_repeat=False)
    build.spoil(f"scale_{name}", swizzled(scales, 0) == 0)
    return values * scales[:, torch.arange(k) // block]
