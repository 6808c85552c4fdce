"""A call that `verify` puts a kernel through, and the parts that every kind is made of."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...catalog.dtypes import DTYPES
from ...catalog.spec import KernelSpec
from ..operands import randomise, torch_dtype

RELU = (("activation", "relu"),)
SCALED = (("alpha", 2.0), ("beta", -1.0))


@dataclass(frozen=True)
class Size:
    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()

    def __str__(self) -> str:
        return "x".join(map(str, (*self.batch, self.m, self.n, self.k)))

    def rounded_up(self, step: int) -> "Size":
        m, n, k = (size + -size % step for size in (self.m, self.n, self.k))
        return Size(m, n, k, self.batch)


@dataclass(frozen=True)
class Sizes:
    """No size is a multiple of a tile's. N is a multiple of 16 bytes but in `unaligned`."""

    # With enough K for a held epilogue, and for the last wave to be shared.
    many_waves: Size
    unaligned: Size
    batched: Size
    # Few tiles, so that K is split.
    long_k: Size


@dataclass(frozen=True)
class Case(ABC):
    """A call of a raw op: its tensors by name, then its other arguments."""

    op: str
    size: Size
    tensors: tuple[str, ...] = ("a", "b")
    scalars: tuple[tuple[str, Any], ...] = ()
    out_dtype: str | None = None

    def __str__(self) -> str:
        words = [*self.tensors, *(f"{name}={value}" for name, value in self.scalars)]
        words += [f"out_dtype={self.out_dtype}"] if self.out_dtype else []
        return f"{self.op}({', '.join(words)}) at {self.size}"

    def __call__(self, tensors: dict[str, Tensor], *, is_reference: bool = False) -> list[Tensor]:
        arguments = {**tensors, **dict(self.scalars)}
        if self.out_dtype and not is_reference:
            arguments["out_dtype"] = torch_dtype(self.out_dtype)
        results = getattr(torch.ops.cutlass, self.op).default(**arguments)
        return [results] if isinstance(results, Tensor) else list(results)

    @abstractmethod
    def operands(self, spec: KernelSpec, device: torch.device) -> dict[str, Tensor]:
        """Laid out so that `spec` reads them in place."""

    @abstractmethod
    def expected(self, spec: KernelSpec, device: torch.device) -> list[Tensor]:
        """The exact results, rounded once."""

    def randomise(self, tensors: dict[str, Tensor]) -> None:
        """Give them values whose sums depend on their order."""
        for tensor in filter(_has_fractions, tensors.values()):
            randomise(tensor)


def _has_fractions(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def factor_range(dtype: str) -> tuple[int, int]:
    if DTYPES[dtype].is_integer:
        limits = torch.iinfo(torch_dtype(dtype))
        return limits.min, limits.max
    # Sums stay within 256, up to which bf16 has every integer: no step before the last rounds.
    return -1, 1


def laid_out(values: Tensor, order: str, alignment: int, device: torch.device) -> Tensor:
    """The gaps that align the rows hold poison, which shows in the result if it is read."""
    if order == "c":
        return laid_out(values.mT, "r", alignment, device).mT
    columns = values.shape[-1]
    padded = values.new_empty(*values.shape[:-1], columns + -columns % alignment)
    poison(padded)[..., :columns] = values
    return padded.to(device)[..., :columns]


def poison(tensor: Tensor) -> Tensor:
    return tensor.fill_(torch.nan if _has_fractions(tensor) else torch.iinfo(tensor.dtype).max)
