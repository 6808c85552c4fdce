"""The data and references that the tests of the quantized ops share."""

from dataclasses import dataclass
from itertools import product
from math import ceil

import torch

from tests.support.cases import LAYOUTS
from torch_cutlass import pack_weight

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PAIRINGS = (*product((E4M3, E5M2), repeat=2), (torch.int8, torch.int8))
WEIGHT_DTYPES = (torch.uint8, torch.int8, E4M3, E5M2)
RESULT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# The rows and columns that share a scale, where None is all of them.
A_BLOCKS = {"tensor": (None, None), "row": (1, None), "block": (1, 128)}
B_BLOCKS = {"tensor": (None, None), "row": (None, 1), "block": (128, 128), "group": (128, 1)}


def laid_out(x, layout):
    """As `LAYOUTS`, for FP8 too."""
    if x.itemsize > 1 or not x.is_floating_point():
        return LAYOUTS[layout](x)
    window = LAYOUTS[layout](x.float())
    whole = torch.empty(0, device=x.device).set_(window.untyped_storage()).to(x.dtype)
    return whole.as_strided(window.shape, window.stride(), window.storage_offset())


def small(*shape, dtype, device="cpu", low=-1, high=1):
    return torch.randint(low, high + 1, shape, device=device, dtype=torch.int8).to(dtype)


def powers_of_two(*shape, dtype=torch.float32, device="cpu"):
    return (1 << torch.randint(3, shape, device=device)).to(dtype) / 2


def scale_shape(shape, block):
    return [1 if b is None else ceil(size / b) for size, b in zip(shape, block, strict=True)]


def times_scale(q, scale, block):
    """In FP64, on the device of `q`."""
    rows, columns = (
        torch.arange(size, device=q.device) // (extent or size + 1)
        for size, extent in zip(q.shape, block, strict=True)
    )
    return q.double() * scale[rows][:, columns]


@dataclass(frozen=True)
class Scaled:
    """A problem of `scaled_gemm` on small integers, whose sums are exact."""

    m: int
    n: int
    k: int
    recipes: tuple[str, str] = ("row", "row")
    dtypes: tuple[torch.dtype, torch.dtype] = (E4M3, E4M3)
    # Of a, b, scale_a and scale_b.
    layouts: tuple[str, ...] = ("rows", "columns", "rows", "rows")

    def __str__(self):
        dtypes = (str(dtype).rpartition("_")[2].removeprefix("torch.") for dtype in self.dtypes)
        layouts = self.layouts if self.layouts != Scaled.layouts else ()
        return "-".join([f"{self.m}x{self.n}x{self.k}", *self.recipes, *dtypes, *layouts])

    @property
    def blocks(self):
        return A_BLOCKS[self.recipes[0]], B_BLOCKS[self.recipes[1]]

    def tensors(self, device):
        shapes = (self.m, self.k), (self.k, self.n)
        operands = [
            small(*shape, dtype=dtype, device=device)
            for shape, dtype in zip(shapes, self.dtypes, strict=True)
        ]
        scales = [
            powers_of_two(*scale_shape(shape, block), device=device)
            for shape, block in zip(shapes, self.blocks, strict=True)
        ]
        return [laid_out(*pair) for pair in zip((*operands, *scales), self.layouts, strict=True)]

    def product(self, a, b, scale_a, scale_b):
        a_block, b_block = self.blocks
        return (times_scale(a, scale_a, a_block) @ times_scale(b, scale_b, b_block)).cpu()


@dataclass(frozen=True)
class Weight:
    """A weight of `mixed_gemm` whose values, and whose sums with small integers, are exact."""

    k: int
    n: int
    group: int | None = 128
    dtype: torch.dtype = torch.uint8
    # None, "whole" or "fractional".
    zeros: str | None = None

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.k}x{self.n}-{dtype}-group_{self.group}-zeros_{self.zeros}"

    def make(self, device, dtype=torch.bfloat16):
        """Returns the arguments of `mixed_gemm`, and the FP64 `(K, N)` matrix that they mean."""
        low, high = {torch.uint8: (0, 15), torch.int8: (-24, 24)}.get(self.dtype, (-8, 8))
        q = small(self.k, self.n, dtype=self.dtype, device=device, low=low, high=high)
        block = (self.group, 1)
        scales = powers_of_two(*scale_shape(q.shape, block), dtype=dtype, device=device)
        zeros = small(*scales.shape, dtype=torch.int32, device=device, low=0, high=15)
        zeros = {"whole": zeros, "fractional": zeros / 4}.get(self.zeros)
        if zeros is None:
            centered = q.double() - 8 * (self.dtype == torch.uint8)
        else:
            centered = q.double() - times_scale(torch.ones_like(q), zeros, block)
        return pack_weight(q, scales, zeros), times_scale(centered, scales, block)
