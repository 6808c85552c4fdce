"""The cases of sparse_gemm."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...catalog.sparse.format import FORMATS
from ...catalog.sparse.rules import OP
from ...catalog.spec import KernelSpec
from ...ops.sparse import compress_2to4
from ..operands import pruned
from .case import Case, Draw, Size, Storage, Tensors, factors_of, seeded

# No size is a multiple of a tile's.
SIZES = (
    # Several waves of the largest tile, in counts that groups of tiles divide.
    Size(4040, 3000, 424),
    # K ends inside a group, and a row of the result inside 16 bytes.
    Size(333, 1001, 139),
    Size(141, 264, 4104),
    Size(1, 1, 2),
)


@dataclass(frozen=True)
class SparseCase(Case):
    # Half of each so many along K are zeros.
    group: int = 4

    def axes(self, name: str) -> str:
        return "m" if name == "bias" else super().axes(name)

    def values(self, draw: Draw = seeded) -> Tensors:
        values, generator = super().values(draw), torch.Generator().manual_seed(0)
        return values | {"values": pruned(values["values"], self.group, generator)}

    def stored(self, values: Tensors) -> Tensors:
        kept, meta = compress_2to4(values["values"].to(self.storage.a))
        return super().stored(values | {"values": kept}) | {"meta": meta}

    def exact(self, values: Tensors) -> list[Tensor]:
        product = values["values"] @ values["b"]
        return [product + values["bias"][:, None] if "bias" in values else product]


def cases_of(spec: KernelSpec) -> Iterator[Case]:
    fast = (("fast_accum", True),) if spec.fast_accum else ()
    case = partial(
        SparseCase, OP, factors=factors_of(spec), group=FORMATS[spec.operand.bytes].group
    )
    for index, size in enumerate(SIZES):
        tensors = ("values", "b", "bias") if index else ("values", "b")
        yield case(size, tensors, fast, spec.dtype_out, Storage.of(spec))
