"""A call of an op at one size: how its operands are made, and what its results must be."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple
from zlib import crc32

import torch
from torch import Tensor

from ...catalog.spec import KernelSpec
from ..intervals import Interval
from ..operands import copied, laid_out, randomise, torch_dtype
from ..reference import rounded, wide

Shape = tuple[int, ...]
Tensors = dict[str, Tensor]
# For the tensor of a name and shape: whole numbers in FP32, from a least to a greatest.
Draw = Callable[[str, Shape, int, int], Tensor]
# The rows and columns of an operand that share a scale, where 0 is all of them.
Block = tuple[int, int]

RELU = (("activation", "relu"),)
SCALED = (("alpha", 2.0), ("beta", -1.0))
INDICES = ("offs", "index")
# Tensors that are neither a side of the product nor its scales are addends.
_SIDES = dict.fromkeys(("a", "grad", "values"), 0)
_SIDES |= dict.fromkeys(("b", "b_gate", "b_up", "weight"), 1)
_SCALES = {"scale_a": "a", "scale_b": "b", "scales": "weight", "zeros": "weight"}


@cache
def seeded(name: str, shape: Shape, low: int, high: int) -> Tensor:
    """The first is the least, so that a lone scale is never 1. Do not write to it."""
    generator = torch.Generator().manual_seed(crc32(name.encode()))
    values = torch.randint(low, high + 1, shape, generator=generator, dtype=torch.float32)
    values.view(-1)[:1] = low
    return values


class Size(NamedTuple):
    m: int
    n: int
    k: int
    batch: Shape = ()

    def __str__(self) -> str:
        return "x".join(map(str, (*self.batch, self.m, self.n, self.k)))

    def rounded_up(self, step: int, axes: str = "mnk") -> "Size":
        return self._replace(**{x: getattr(self, x) + -getattr(self, x) % step for x in axes})


class Sizes(NamedTuple):
    """No size is a multiple of a tile's. N is a multiple of 16 bytes but in `unaligned`."""

    # With enough K for a deferred epilogue, and for stream-K in the last wave.
    many_waves: Size
    unaligned: Size
    batched: Size
    # Few tiles, so that K is split.
    long_k: Size


class Factor(NamedTuple):
    """The values of one side of a product: multiples of `unit`, and their scales."""

    # Sums of -1 to 1 stay within 256: exact in bf16, and in the 14 bits of an FP8 sum.
    low: int = -1
    high: int = 1
    block: Block | None = None
    scales: tuple[float, ...] = (2, 1, 0.5)
    unit: float = 1


class Storage(NamedTuple):
    """The dtypes and layouts of a case's tensors."""

    a: torch.dtype = torch.bfloat16
    b: torch.dtype = torch.bfloat16
    addend: torch.dtype = torch.bfloat16
    out: torch.dtype = torch.bfloat16
    # A letter each, r(ow)- or c(olumn)-major, for `a`, `b` and the scales.
    layout: str = "rc"
    major: str = "r"
    # Of the rows of `a` and `b`, in elements.
    alignment: int = 1

    @staticmethod
    def of(spec: KernelSpec) -> "Storage":
        """Such that the kernel reads them in place."""
        a, b, out = map(torch_dtype, (spec.dtype_a, spec.dtype_b, spec.dtype_out))
        addend = out if out.itemsize > 1 else torch.float32
        return Storage(a, b, addend, out, spec.layout, "r", spec.operand_alignment)


@dataclass(frozen=True)
class Case:
    """Its sums are exact in FP32, so each result is the true value, rounded once.

    Equal cases have the same values, however they are stored.
    """

    op: str
    size: Size
    tensors: tuple[str, ...] = ("a", "b")
    scalars: tuple[tuple[str, Any], ...] = ()
    out_dtype: str | None = field(default=None, compare=False)
    storage: Storage = field(default=Storage(), compare=False)
    factors: tuple[Factor, Factor] = (Factor(), Factor())
    is_complex: bool = False

    def __str__(self) -> str:
        words = [*self.tensors, *(f"{name}={value}" for name, value in self.scalars)]
        words += [f"out_dtype={self.out_dtype}"] if self.out_dtype else []
        text = f"{self.op}({', '.join(words)}) at {self.size}"
        blocks = ["x".join(str(n or "all") for n in x.block) for x in self.factors if x.block]
        return text + f", {self.storage.major}-major scales of {' and '.join(blocks)}" * any(blocks)

    def __call__(self, tensors: Tensors) -> list[Tensor]:
        wanted = {"out_dtype": torch_dtype(self.out_dtype)} if self.out_dtype else {}
        results = getattr(torch.ops.cutlass, self.op)(**tensors, **dict(self.scalars), **wanted)
        return [results] if isinstance(results, Tensor) else list(results)

    def side(self, name: str) -> int | None:
        return _SIDES.get(name)

    def axes(self, name: str) -> str:
        """A dot stands for the batch."""
        return "n" if name == "bias" else {0: ".mk", 1: ".kn", None: ".mn"}[self.side(name)]

    def extents(self) -> dict[str, Shape]:
        return {".": self.size.batch} | {axis: (getattr(self.size, axis),) for axis in "mnk"}

    def shape(self, name: str) -> Shape:
        return tuple(size for axis in self.axes(name) for size in self.extents()[axis])

    def value(self, name: str, draw: Draw) -> Tensor:
        if (side := self.side(name)) is None and name in _SCALES:
            return self._scales(name, draw)
        factor, shape = Factor(-3, 3) if side is None else self.factors[side], self.shape(name)
        x = draw(name, shape, *factor[:2]) * factor.unit
        return torch.complex(x, draw(f"{name}.imag", shape, *factor[:2])) if self.is_complex else x

    def _scales(self, name: str, draw: Draw) -> Tensor:
        factor, whole = self.factors[_SIDES[_SCALES[name]]], self.shape(_SCALES[name])
        pairs = zip(whole[-2:], factor.block or (0, 0), strict=True)
        shape = (*whole[:-2], *(-(-size // block) if block else 1 for size, block in pairs))
        if name == "zeros":
            return draw(name, shape, 0, 15)
        picks = draw(name, shape, 0, len(factor.scales) - 1).long()
        return torch.tensor(factor.scales, dtype=torch.float32, device=picks.device)[picks]

    def values(self, draw: Draw = seeded) -> Tensors:
        """With a packed or compressed operand as the plain matrix."""
        return {name: self.value(name, draw) for name in self.tensors}

    def placed(self, name: str, x: Tensor) -> Tensor:
        """One of the values, as the op takes it."""
        storage = self.storage
        if (side := self.side(name)) is not None:
            return laid_out(x.to(storage[:2][side]), storage.layout[side], storage.alignment)
        return laid_out(x, storage.major) if name in _SCALES else laid_out(x.to(storage.addend))

    def stored(self, values: Tensors) -> Tensors:
        return {name: self.placed(name, values[name]) for name in self.tensors}

    def spoiled(self, values: Tensors) -> Tensors:
        """With NaN wherever the op must not read."""
        return values

    def exact(self, values: Tensors) -> list[Tensor]:
        """By default from the op's CPU kernel, in FP64."""
        return replace(self, out_dtype=None)(values)

    def operands(self, device: torch.device) -> Tensors:
        """For `verify`. The host makes them, so that a sanitizer sees no GPU work but ours."""
        stored = self.stored(self.spoiled(self.values()))
        return {name: copied(x, device) for name, x in stored.items()}

    def expected(self, device: torch.device) -> list[Interval]:
        dtype = torch_dtype(self.out_dtype) if self.out_dtype else self.storage.out
        return [(rounded(x, dtype).to(device),) for x in _exact(self)]

    def randomise(self, tensors: Tensors) -> None:
        """Give them values whose sums depend on their order."""
        for tensor in tensors.values():
            if tensor.is_floating_point() or tensor.is_complex():
                randomise(tensor)


@cache
def _exact(case: Case) -> list[Tensor]:
    values = case.values().items()
    return case.exact({name: x if name in INDICES else wide(x) for name, x in values})


def factors_of(spec: KernelSpec) -> tuple[Factor, Factor]:
    """Integers take their whole range."""
    if not spec.operand.is_integer:
        return Factor(), Factor()
    a, b = (torch.iinfo(torch_dtype(name)) for name in (spec.dtype_a, spec.dtype_b))
    return Factor(a.min, a.max), Factor(b.min, b.max)
