"""The data and references that the tests of the quantized ops share."""

from dataclasses import dataclass
from itertools import product
from math import ceil

import torch

from tests.support.cases import LAYOUTS, uniform
from torch_cutlass import pack_weight
from torch_cutlass.testing.cases.case import Case, Factor, Size, Storage
from torch_cutlass.testing.cases.quantized import UNBIASED
from torch_cutlass.testing.reference import dequantized, scaled_product

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PAIRINGS = (*product((E4M3, E5M2), repeat=2), (torch.int8, torch.int8))
WEIGHT_DTYPES = (torch.uint8, torch.int8, E4M3, E5M2)
RESULT_DTYPES = (BF16, F16, F32)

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


def factors_of(recipes, **others):
    return tuple(
        Factor(block=x[name], **others)
        for x, name in zip((A_BLOCKS, B_BLOCKS), recipes, strict=True)
    )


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
        size, storage = Size(self.m, self.n, self.k), Storage(*self.dtypes, layout="rr")
        case = Case(
            "scaled_gemm", size, UNBIASED, storage=storage, factors=factors_of(self.recipes)
        )
        tensors = case.stored(case.values(uniform(device))).values()
        return [laid_out(*pair) for pair in zip(tensors, self.layouts, strict=True)]

    def product(self, *tensors):
        return scaled_product(*(x.double() for x in tensors)).cpu()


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
        centre = 8 * (self.dtype == torch.uint8) if zeros is None else zeros
        return pack_weight(q, scales, zeros), dequantized(q.double(), scales, centre)
