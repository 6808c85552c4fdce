"""The calls that `verify` puts a scaled or mixed-width kernel through, and their exact results."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, product
from typing import Any

import torch
from torch import Tensor

from ..catalog.dtypes import FP8_TYPES
from ..catalog.narrow import BLOCKWISE, DEFAULT_ZEROS, SCALE_BLOCK, WEIGHT_GROUPS
from ..catalog.spec import KernelSpec
from ..ops.pack_weight import pack_weight
from ..planner.matrices import round_up
from .narrow_values import WHOLE, Block, Factor, draw, exact_product
from .operands import torch_dtype
from .trials import RELU, Size, Sizes, Trial, laid_out

# These ops have no batches: `batched` is the size at which every recipe is tried.
LARGE = Sizes(
    Size(1000, 4424, 1416), Size(333, 1001, 267), Size(150, 328, 300), Size(140, 264, 4104)
)
DECODE = Sizes(Size(141, 17032, 200), Size(1, 1001, 1099), Size(19, 331, 300), Size(13, 264, 4104))

# All the integers that each type holds without a gap.
RANGES = {"u4": (0, 15), "s8": (-128, 127), "e4m3": (-15, 15), "e5m2": (-7, 7)}
UNSCALED = Factor()


@dataclass(frozen=True)
class NarrowTrial(Trial):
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
        tensors = {"a": laid_out(a.values.to(torch_dtype(spec.dtype_a)), "r", alignment, device)}
        narrow = b.values.to(torch_dtype(spec.dtype_b))
        if self.op == "mixed_gemm":
            tensors["weight"] = pack_weight(narrow, b.scales)[0].to(device)
            scales, dtype = {"scales": b.scales, "zeros": b.zeros}, torch_dtype(spec.dtype_a)
        else:
            tensors["b"] = laid_out(narrow, "c", alignment, device)
            scales, dtype = {"scale_a": a.scales, "scale_b": b.scales}, torch.float32
        for name in scales.keys() & self.tensors:
            # Gaps between the rows hold poison too, unless a row is one value.
            gap = alignment if min(scales[name].shape) > 1 else 1
            tensors[name] = laid_out(scales[name].to(dtype), self.major, gap, device)
        if "bias" in self.tensors:
            tensors["bias"] = self._bias().to(self._result_dtype(spec)).to(device)
        return tensors

    def expected(self, spec: KernelSpec, device: torch.device) -> list[Tensor]:
        """The exact result, rounded once."""
        exact = exact_product(self.a, self.b, self.size)
        exact = exact + self._bias() if "bias" in self.tensors else exact
        exact = exact.relu() if RELU[0] in self.scalars else exact
        return [exact.to(self._result_dtype(spec)).to(device)]

    def _bias(self) -> Tensor:
        return draw(Factor(-3, 3), 1, self.size.n).values[0].clone()

    def _result_dtype(self, spec: KernelSpec) -> torch.dtype:
        return torch_dtype(self.out_dtype or spec.dtype_out)


def narrow_trials_of(spec: KernelSpec) -> Iterator[NarrowTrial]:
    sizes = DECODE if spec.schedule == "decode" else LARGE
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


def _scaled(spec: KernelSpec, sizes: Sizes) -> Iterator[NarrowTrial]:
    *coarser, finest = recipes_of(spec)
    tensors = ("a", "b", "scale_a", "scale_b")
    fast = (("fast_accum", True),) if spec.fast_accum else ()

    def trial(size: Size, recipe: tuple[Block, Block], major: str, **others: Any) -> NarrowTrial:
        # With -1 to 1, sums stay within 256: exact in bf16, and in the 14 bits of an FP8 sum.
        a, b = (Factor(block=block) for block in recipe)
        biased = (*tensors, "bias")
        made = NarrowTrial("scaled_gemm", size, biased, fast, spec.dtype_out, a, b, major)
        return replace(made, **others)

    plain = trial(sizes.many_waves, finest, "c", tensors=tensors)
    if spec.operand.is_integer:
        a, b = (Factor(*RANGES["s8"], block, scale=1 / 64) for block in finest)
        plain = replace(plain, a=a, b=b)
    yield plain
    yield trial(sizes.many_waves, finest, "c", scalars=fast + RELU)
    yield trial(sizes.unaligned, finest, "r")
    yield trial(sizes.long_k, finest, "r", scalars=fast + RELU)
    if spec.family == "dsl":
        # These kernels choose their result's type at run time.
        yield trial(sizes.unaligned, finest, "c", out_dtype="f32")
        yield trial(sizes.long_k, coarser[0], "c", out_dtype="f32")
    for recipe, major in zip(coarser, cycle("cr")):
        yield trial(sizes.batched, recipe, major)


def _mixed(spec: KernelSpec, sizes: Sizes) -> Iterator[NarrowTrial]:
    least = (spec.scale_block or BLOCKWISE)[2]
    is_ours = spec.family == "dsl"

    def trial(size: Size, group: int, *extras: str, major: str = "r") -> NarrowTrial:
        """A `group` of 0 is all of K. CUTLASS's kernels take no zeros, and whole blocks of K."""
        size = replace(size, k=round_up(size.k, (group or 1) if is_ours else SCALE_BLOCK))
        extras = tuple(name for name in extras if is_ours or name != "zeros")
        zero = None if "zeros" in extras else DEFAULT_ZEROS.get(spec.dtype_b, 0)
        b = Factor(*RANGES[spec.dtype_b], (group, 1), zero=zero)
        if spec.dtype_b in FP8_TYPES and zero == 0:
            # Subnormals, which a conversion by shifts and masks may lose.
            limits = torch.finfo(torch_dtype(spec.dtype_b))
            b = replace(b, unit=limits.smallest_normal * limits.eps, scale=256)
        return NarrowTrial("mixed_gemm", size, ("a", "weight", "scales", *extras), b=b, major=major)

    yield trial(sizes.many_waves, least, "zeros")
    yield trial(sizes.unaligned, 0, "zeros", "bias")
    yield trial(sizes.long_k, least, "zeros", "bias")
    yield trial(sizes.long_k, least)
    yield trial(sizes.long_k, 0, "bias")
    for group in (group for group in WEIGHT_GROUPS if group % least == 0):
        yield trial(sizes.batched, group, "zeros", major="c")
        yield trial(sizes.batched, group, "bias")
