"""The cases of scaled_gemm in MX and NVFP4."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...catalog.microscaling import FORMATS, Format, format_of
from ...catalog.spec import KernelSpec
from ...ops.dispatch.microscaling import FP4, in_atoms
from ..operands import laid_out, torch_dtype
from .case import RELU, Case, Draw, Factor, Size, Storage, Tensors
from .quantized import UNBIASED, ScaledCase, sizes_of, widened, writes_fp32

# By their codes. FP8 gets these values too.
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
FP4_VALUES = torch.cat((FP4_VALUES, -FP4_VALUES))
# With those, every sum is a multiple of 2^-7 below 2^16, which FP32 holds.
SCALES = {"e8m0": (0.25, 0.5, 1.0, 2.0, 4.0), "e4m3": (0.5, 0.75, 1.0, 1.5, 2.0, 3.0)}
GLOBAL_SCALE = 1.5


def encoded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Of a matrix whose values `dtype` holds. Pairs of FP4 lie along its rows."""
    if dtype != FP4:
        return values.to(dtype)
    codes = torch.bucketize(values.abs().contiguous(), FP4_VALUES[:8]) + 8 * values.signbit()
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte().view(FP4)


@dataclass(frozen=True)
class MicroscaledCase(ScaledCase):
    recipe: Format = FORMATS[0]

    def value(self, name: str, draw: Draw) -> Tensor:
        if name in ("a", "b"):
            return FP4_VALUES[draw(name, self.shape(name), 0, 15).long()]
        return torch.tensor(GLOBAL_SCALE) if name == "global_scale" else super().value(name, draw)

    def placed(self, name: str, x: Tensor) -> Tensor:
        if name.startswith("scale"):
            rows = x if name == "scale_a" else x.T
            return in_atoms(rows.contiguous().to(torch_dtype(self.recipe.scale_type)))
        if (side := self.side(name)) is None:
            return x if name == "global_scale" else super().placed(name, x)
        # PyTorch neither fills nor copies FP4. A byte of ones is NaN in FP8.
        dtype, order = self.storage[:2][side], self.storage.layout[side]
        codes = encoded(x.T if side else x, dtype).view(torch.uint8)
        return laid_out(codes.T if side else codes, order, self.storage.alignment).view(dtype)

    def randomise(self, tensors: Tensors) -> None:
        super().randomise(tensors)
        for name, tensor in tensors.items():
            if name.startswith("scale") and self.recipe.scale_type == "e4m3":
                tensor.view(torch.uint8).bitwise_and_(0x7F)  # These have no sign.


def cases_of(spec: KernelSpec) -> Iterator[Case]:
    recipe, sizes = format_of(spec.dtype_a, spec.scale_type), sizes_of(spec)
    if recipe is None:
        raise ValueError(f"{spec.name} is neither an MX nor an NVFP4 kernel")
    factor = ("global_scale",) if recipe.name == "NVFP4" else ()
    blocks = (1, recipe.block), (recipe.block, 1)
    a, b = (Factor(block=block, scales=SCALES[recipe.scale_type]) for block in blocks)

    def case(size: Size, *extras: str) -> Case:
        call = "scaled_gemm", size.rounded_up(8 // spec.operand.bits, "k"), (*UNBIASED, *extras)
        return MicroscaledCase(*call, (), spec.dtype_out, Storage.of(spec), (a, b), recipe=recipe)

    yield case(sizes.many_waves, *factor)
    yield replace(case(sizes.unaligned, "bias", *factor), scalars=RELU)
    yield case(sizes.batched)
    yield case(sizes.long_k, "bias")
    if writes_fp32(spec):
        yield widened(case(sizes.unaligned, "bias", *factor))
        yield widened(case(sizes.long_k))
