"""The calls that `verify` puts a 2:4-sparse kernel through, and their exact results."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ...catalog.dtypes import DTYPES
from ...catalog.sparse.format import FORMATS
from ...catalog.sparse.rules import OP
from ...catalog.spec import KernelSpec
from ...ops.sparse import compress_2to4
from ..operands import pruned, torch_dtype
from .case import Case, Size, factor_range, laid_out

# No size is a multiple of a tile's.
SIZES = (
    # Several waves of the largest tile, in counts that groups of tiles divide.
    Size(4040, 3000, 424),
    # K ends inside a group, and a row of the result inside 16 bytes.
    Size(333, 1001, 139),
    Size(141, 264, 4104),
    Size(1, 1, 2),
)
UNBIASED = ("values", "meta", "b")


@dataclass(frozen=True)
class SparseCase(Case):
    def operands(self, spec: KernelSpec, device: torch.device) -> dict[str, Tensor]:
        a, b, bias = _drawn(self.size, spec.dtype_a, spec.dtype_b)
        values, meta = compress_2to4(a.to(torch_dtype(spec.dtype_a)))
        b, alignment = b.to(torch_dtype(spec.dtype_b)), spec.operand_alignment
        tensors = {
            "values": laid_out(values, spec.layout[0], alignment, device),
            "meta": meta.to(device),
            "b": laid_out(b, spec.layout[1], alignment, device),
            "bias": bias.to(torch_dtype(spec.dtype_out)).to(device),
        }
        return {name: tensors[name] for name in self.tensors}

    def expected(self, spec: KernelSpec, device: torch.device) -> list[Tensor]:
        a, b, bias = _drawn(self.size, spec.dtype_a, spec.dtype_b)
        wide = torch.float64 if spec.operand.is_integer else torch.float32
        exact = a.to(wide) @ b.to(wide)
        exact = exact + bias[:, None] if "bias" in self.tensors else exact
        return [exact.to(torch_dtype(spec.dtype_out)).to(device)]


def cases_of(spec: KernelSpec) -> Iterator[SparseCase]:
    fast = (("fast_accum", True),) if spec.fast_accum else ()
    for index, size in enumerate(SIZES):
        tensors = (*UNBIASED, "bias") if index else UNBIASED
        yield SparseCase(OP, size, tensors, fast, spec.dtype_out)


@cache
def _drawn(size: Size, dtype_a: str, dtype_b: str) -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=generator, dtype=torch.int16)

    a = integers(*factor_range(dtype_a), size.m, size.k)
    a = pruned(a, FORMATS[DTYPES[dtype_a].bytes].group, generator)
    return a, integers(*factor_range(dtype_b), size.k, size.n), integers(-3, 3, size.m)
