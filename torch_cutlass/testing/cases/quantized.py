"""The calls that `verify` puts a scaled or mixed-width kernel through, and their exact results."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, product
from typing import Any

import torch
from torch import Tensor

from ...catalog.dtypes import DTYPES, FP8_TYPES
from ...catalog.quantized import BLOCKWISE, DEFAULT_ZEROS, SCALE_BLOCK, WEIGHT_GROUPS
from ...catalog.spec import KernelSpec
from ...ops.quantized.pack_weight import pack_weight
from ...ops.quantized.rounding import LARGEST, saturated
from ...planner.gemm.interfaces import interface
from ...planner.matrices import round_up
from ..operands import torch_dtype
from .case import RELU, Case, Size, Sizes, laid_out
from .quantized_values import WHOLE, Block, Factor, draw, exact_product

# These ops have no batches: `batched` is the size at which every recipe is tried.
LARGE = Sizes(
    Size(1000, 4424, 1416), Size(333, 1001, 267), Size(150, 328, 300), Size(140, 264, 4104)
)
DECODE = Sizes(Size(141, 17032, 200), Size(1, 1001, 1099), Size(19, 331, 300), Size(13, 264, 4104))
# As for `gemm`. Each K ends inside a block of MX or NVFP4 scales, and before the last of its atom.
BLACKWELL = replace(LARGE, many_waves=Size(3300, 5968, 648))

UNSCALED = Factor()
UNBIASED = ("a", "b", "scale_a", "scale_b")


@dataclass(frozen=True)
class ScaledCase(Case):
    """`activation(product + bias)`, whatever the scales in the product."""

    @abstractmethod
    def _product(self) -> Tensor: ...

    def expected(self, spec: KernelSpec, device: torch.device) -> list[Tensor]:
        exact, dtype = self._product(), self._result_dtype(spec)
        exact = exact + self._bias() if "bias" in self.tensors else exact
        exact = exact.relu() if RELU[0] in self.scalars else exact
        return [(saturated(exact, dtype) if dtype.itemsize == 1 else exact.to(dtype)).to(device)]

    def _bias_for(self, spec: KernelSpec, device: torch.device) -> dict[str, Tensor]:
        """In the result's type, unless no bias may have that."""
        dtype = self._result_dtype(spec)
        bias = self._bias().to(dtype if dtype.itemsize > 1 else torch.float32)
        return {"bias": bias.to(device)} if "bias" in self.tensors else {}

    def _bias(self) -> Tensor:
        return draw(Factor(-3, 3), 1, self.size.n).values[0].clone()

    def _result_dtype(self, spec: KernelSpec) -> torch.dtype:
        return torch_dtype(self.out_dtype or spec.dtype_out)


@dataclass(frozen=True)
class NarrowCase(ScaledCase):
    a: Factor = UNSCALED
    b: Factor = UNSCALED
    # The layout letter of the scales.
    major: str = "r"

    def __str__(self) -> str:
        blocks = [factor.block for factor in (self.a, self.b) if factor.block]
        words = ("x".join(str(extent or "all") for extent in block) for block in blocks)
        return f"{super().__str__()}, {self.major}-major scales of {' and '.join(words)}"

    def operands(self, spec: KernelSpec, device: torch.device) -> dict[str, Tensor]:
        """Laid out so that `spec` reads them in place, if it reads any so."""
        size, alignment = self.size, spec.operand_alignment
        a, b = draw(self.a, size.m, size.k), draw(self.b, size.k, size.n)
        tensors = self._bias_for(spec, device)
        left = a.values.to(torch_dtype(spec.dtype_a))
        tensors["a"] = laid_out(left, spec.layout[0], alignment, device)
        narrow = b.values.to(torch_dtype(spec.dtype_b))
        if self.op == "mixed_gemm":
            tensors["weight"] = pack_weight(narrow, b.scales)[0].to(device)
            scales, dtype = {"scales": b.scales, "zeros": b.zeros}, torch_dtype(spec.dtype_a)
        else:
            tensors["b"] = laid_out(narrow, spec.layout[1], alignment, device)
            scales, dtype = {"scale_a": a.scales, "scale_b": b.scales}, torch.float32
        for name in scales.keys() & self.tensors:
            # Gaps between the rows hold poison too, unless a row is one value.
            gap = alignment if min(scales[name].shape) > 1 else 1
            tensors[name] = laid_out(scales[name].to(dtype), self.major, gap, device)
        return tensors

    def _product(self) -> Tensor:
        return exact_product(self.a, self.b, self.size)


def sizes_of(spec: KernelSpec) -> Sizes:
    return DECODE if spec.schedule == "decode" else BLACKWELL if spec.is_blackwell else LARGE


def writes_fp32(spec: KernelSpec) -> bool:
    """Beside its own type: our kernels choose their result's at run time."""
    return DTYPES["f32"] in interface(spec).results[1:]


def cases_of(spec: KernelSpec) -> Iterator[NarrowCase]:
    sizes = sizes_of(spec)
    return _scaled(spec, sizes) if spec.op == "scaled_gemm" else _mixed(spec, sizes)


def recipes_of(spec: KernelSpec) -> list[tuple[Block, Block]]:
    """Those that the kernel serves, with the finest last."""
    of_a, of_b = [WHOLE, (1, 0)], [WHOLE]
    if spec.scale_block != BLOCKWISE:
        of_b.append((0, 1))
    if spec.scale_block:
        of_a.append((1, SCALE_BLOCK))
        if spec.family == "dsl" or spec.scale_block == BLOCKWISE:
            of_b.append((SCALE_BLOCK, SCALE_BLOCK))
        if spec.scale_block != BLOCKWISE:
            of_b.append((SCALE_BLOCK, 1))
    return list(product(of_a, of_b))


def _whole_numbers(name: str) -> tuple[int, int]:
    """The least and the greatest of those that need no more bits than the type has for digits."""
    dtype, count = torch_dtype(name), 1 << DTYPES[name].bits
    if dtype.is_floating_point:
        largest = round(2 / torch.finfo(dtype).eps) - 1
        return -largest, largest
    least = -count // 2 if dtype.is_signed else 0
    return least, least + count - 1


def _scaled(spec: KernelSpec, sizes: Sizes) -> Iterator[NarrowCase]:
    *coarser, finest = recipes_of(spec)
    relu = RELU if interface(spec).results[-1].bits > 8 else ()
    fast = (("fast_accum", True),) if spec.fast_accum else ()

    def case(size: Size, recipe: tuple[Block, Block], major: str, **others: Any) -> NarrowCase:
        # With -1 to 1, sums stay within 256: exact in bf16, and in the 14 bits of an FP8 sum.
        a, b = (Factor(block=block) for block in recipe)
        biased = (*UNBIASED, "bias")
        made = NarrowCase("scaled_gemm", size, biased, fast, spec.dtype_out, a, b, major)
        return replace(made, **others)

    plain = case(sizes.many_waves, finest, "c", tensors=UNBIASED)
    if spec.operand.is_integer:
        a, b = (Factor(*_whole_numbers(spec.dtype_a), block, scale=1 / 64) for block in finest)
        plain = replace(plain, a=a, b=b)
    yield plain
    yield case(sizes.many_waves, finest, "c", scalars=fast + relu)
    yield case(sizes.unaligned, finest, "r")
    yield case(sizes.long_k, finest, "r", scalars=fast + relu)
    if (result := torch_dtype(spec.dtype_out)).itemsize == 1:
        # So large that the result saturates at both ends.
        scale = 2.0 ** (int(LARGEST[result]).bit_length() - 5)
        yield case(sizes.unaligned, finest, "c", a=Factor(block=finest[0], scale=scale))
    if writes_fp32(spec):
        yield case(sizes.unaligned, finest, "c", out_dtype="f32")
        yield case(sizes.long_k, coarser[0], "c", out_dtype="f32")
    for recipe, major in zip(coarser, cycle("cr")):
        yield case(sizes.batched, recipe, major)


def _mixed(spec: KernelSpec, sizes: Sizes) -> Iterator[NarrowCase]:
    least = (spec.scale_block or BLOCKWISE)[2]
    is_ours = spec.family == "dsl"

    def case(size: Size, group: int, *extras: str, major: str = "r") -> NarrowCase:
        """A `group` of 0 is all of K. CUTLASS's kernels take no zeros, and whole blocks of K."""
        size = replace(size, k=round_up(size.k, (group or 1) if is_ours else SCALE_BLOCK))
        extras = tuple(name for name in extras if is_ours or name != "zeros")
        zero = None if "zeros" in extras else DEFAULT_ZEROS.get(spec.dtype_b, 0)
        b = Factor(*_whole_numbers(spec.dtype_b), (group, 1), zero=zero)
        if spec.dtype_b in FP8_TYPES and zero == 0:
            # Subnormals, which a conversion by shifts and masks may lose.
            limits = torch.finfo(torch_dtype(spec.dtype_b))
            b = replace(b, unit=limits.smallest_normal * limits.eps, scale=256)
        return NarrowCase("mixed_gemm", size, ("a", "weight", "scales", *extras), b=b, major=major)

    yield case(sizes.many_waves, least, "zeros")
    yield case(sizes.unaligned, 0, "zeros", "bias")
    yield case(sizes.long_k, least, "zeros", "bias")
    yield case(sizes.long_k, least)
    yield case(sizes.long_k, 0, "bias")
    for group in (group for group in WEIGHT_GROUPS if group % least == 0):
        yield case(sizes.batched, group, "zeros", major="c")
        yield case(sizes.batched, group, "bias")
