"""Operands in MX and NVFP4."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.support import microscaled_cases
from tests.support.microscaled_cases import FP4, swizzled
from torch_cutlass.testing.cases.microscaled import FP4_VALUES

from .problems import Builder

FORMATS = {recipe.name.lower(): recipe for recipe in microscaled_cases.FORMATS}


def paired(codes: Tensor) -> Tensor:
    """Two codes of FP4 to a byte."""
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] + 16 * codes[..., 1::2]


def microscaled_factor(
    build: Builder, name: str, rows: int, k: int, fp8: torch.dtype, recipe: str
) -> Tensor:
    """Adds `a` or `b`, with FP4 as bytes, and its scales. Returns the (rows, K) that they mean."""
    block, scale_dtype = FORMATS[recipe].block, FORMATS[recipe].scale_dtype
    if FORMATS[recipe].dtype == FP4:
        k += k % 2
        codes = build.integers(name, (rows, k), 0, 15)
        values = FP4_VALUES[codes.long()]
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
