"""The calls that `verify` puts an MX or NVFP4 kernel through, and their exact results."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from ...catalog.microscaling import FORMATS, Format, format_of
from ...catalog.spec import KernelSpec
from ...ops.dispatch.microscaling import FP4, in_atoms, microscaled, unpacked
from ...planner.matrices import ceil_div, round_up
from ..operands import randomise, torch_dtype
from .case import RELU, Size, laid_out
from .quantized import UNBIASED, ScaledCase, sizes_of, writes_fp32

# With FP4's values, every sum is a multiple of 2^-7 below 2^16, which FP32 holds.
SCALES = {"e8m0": (0.25, 0.5, 1.0, 2.0, 4.0), "e4m3": (0.5, 0.75, 1.0, 1.5, 2.0, 3.0)}
GLOBAL_SCALE = 1.5


@dataclass(frozen=True)
class MicroscaledCase(ScaledCase):
    recipe: Format = FORMATS[0]

    def __str__(self) -> str:
        return f"{super().__str__()}, {self.recipe.name} scales"

    def operands(self, spec: KernelSpec, device: torch.device) -> dict[str, Tensor]:
        tensors = self._bias_for(spec, device)
        sides = zip("ab", (spec.dtype_a, spec.dtype_b), spec.layout, strict=True)
        for name, element, order in sides:
            stored, scales = _operand(name, self.size, self.recipe, torch_dtype(element))
            # PyTorch neither fills nor copies FP4. A byte of ones is NaN in FP8.
            matrix = stored.view(torch.uint8) if name == "a" else stored.view(torch.uint8).T
            matrix = laid_out(matrix, order, spec.operand_alignment, device)
            tensors[name] = matrix.view(stored.dtype)
            tensors[f"scale_{name}"] = scales.view(torch.uint8).to(device).view(scales.dtype)
        if "global_scale" in self.tensors:
            tensors["global_scale"] = torch.tensor(GLOBAL_SCALE, device=device)
        return tensors

    def randomise(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            randomise(tensor)
            if name.startswith("scale") and self.recipe.scale_type == "e4m3":
                tensor.view(torch.uint8).bitwise_and_(0x7F)  # These have no sign.

    def _product(self) -> Tensor:
        product = _exact_product(self.size, self.recipe)
        return GLOBAL_SCALE * product if "global_scale" in self.tensors else product


def cases_of(spec: KernelSpec) -> Iterator[MicroscaledCase]:
    recipe, sizes = format_of(spec.dtype_a, spec.scale_type), sizes_of(spec)
    if recipe is None:
        raise ValueError(f"{spec.name} is neither an MX nor an NVFP4 kernel")
    factor = ("global_scale",) if recipe.name == "NVFP4" else ()

    def case(size: Size, *extras: str) -> MicroscaledCase:
        size = replace(size, k=round_up(size.k, 8 // spec.operand.bits))
        tensors = (*UNBIASED, *extras)
        return MicroscaledCase("scaled_gemm", size, tensors, (), spec.dtype_out, recipe)

    yield case(sizes.many_waves, *factor)
    yield replace(case(sizes.unaligned, "bias", *factor), scalars=RELU)
    yield case(sizes.batched)
    yield case(sizes.long_k, "bias")
    if writes_fp32(spec):
        # No rounding hides a small error here.
        yield replace(case(sizes.unaligned, "bias", *factor), out_dtype="f32")
        yield replace(case(sizes.long_k), out_dtype="f32")


def _operand(name: str, size: Size, recipe: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """With its rows along K. FP8 gets the values of FP4, and each block draws its own scale."""
    rows, generator = size.m if name == "a" else size.n, torch.Generator().manual_seed(ord(name))
    shape = (rows, ceil_div(size.k, 2))
    pairs = torch.randint(256, shape, generator=generator, dtype=torch.uint8).view(FP4)
    choices = torch.tensor(SCALES[recipe.scale_type])
    picks = torch.randint(len(choices), (rows, ceil_div(size.k, recipe.block)), generator=generator)
    scales = in_atoms(choices[picks].to(torch_dtype(recipe.scale_type)))
    return pairs if dtype == FP4 else unpacked(pairs)[:, : size.k].to(dtype), scales


@cache
def _exact_product(size: Size, recipe: Format) -> Tensor:
    """On the CPU, so that a sanitizer sees no GPU work but ours."""
    dtype = torch_dtype(recipe.elements[0])
    a, b = (microscaled(*_operand(name, size, recipe, dtype)).float() for name in "ab")
    return a @ b.T
