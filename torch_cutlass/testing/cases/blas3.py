"""The cases of syrk, syr2k, symm and trmm."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...catalog.blas3 import RANK_UPDATES
from ...catalog.spec import KernelSpec
from ...planner.schedules import TRIANGULAR
from ..operands import laid_out
from .case import SCALED, Case, Size, Sizes, Storage, Tensors

# Each tile gets an odd and an even count of tiles along the side of some size. `many_waves` has
# more of the largest than a GPU holds, and enough K for a deferred epilogue and for stream-K.
TRIANGLES = Sizes(
    Size(3144, 3144, 712), Size(333, 333, 139), Size(328, 328, 72, (3,)), Size(264, 264, 4104)
)
# CUTLASS's kernels are not persistent. The last has a single tile, and less than one step of K.
CUTLASS_SIZES = (Size(1101, 333, 139), Size(270, 75, 72, (3,)), Size(5, 7, 3))


class Blas3Case(Case):
    """symm and trmm take no K from their size, and the others no N."""

    def side(self, name: str) -> int:
        if self.op in RANK_UPDATES:
            return 0
        return int((name == "b") == dict(self.scalars).get("left", True))

    def axes(self, name: str) -> str:
        if self.op in RANK_UPDATES:
            return ".mm" if name == "c" else ".mk"
        return ".mm" if name == "a" else ".mn" if self.side(name) else ".nm"

    def placed(self, name: str, x: Tensor) -> Tensor:
        order, step = self.storage.layout[self.side(name)], self.storage.alignment
        return laid_out(x.to(self.storage.a), "r" if name == "c" else order, step, gap=1)

    def spoiled(self, values: Tensors) -> Tensors:
        if self.op in RANK_UPDATES:
            return values
        return values | {"a": spoiled_triangle(values["a"], dict(self.scalars))}


def spoiled_triangle(a: Tensor, flags: dict[str, bool]) -> Tensor:
    lower = a.new_ones(a.shape[-2:], dtype=torch.bool).tril(-flags.get("unit_diagonal", 0))
    return a.masked_fill(~lower.T if flags.get("upper") else ~lower, torch.nan)


def cases_of(spec: KernelSpec) -> Iterator[Case]:
    storage = Storage.of(spec)
    case = partial(Blas3Case, storage=storage, is_complex=storage.a.is_complex)
    if spec.op == TRIANGULAR:
        for size in TRIANGLES:
            yield case("syrk", size, ("a",), SCALED[:1])
            yield case("syrk", size, ("a", "c"), SCALED)
        return
    special = "unit_diagonal" if spec.op == "trmm" else "hermitian"
    flags = ((special, special.removesuffix("_diagonal") in spec.traits),)
    factors = ("a",) if spec.op == "syrk" else ("a", "b")
    for size in CUTLASS_SIZES:
        if spec.op in RANK_UPDATES:
            yield case(spec.op, size, factors, flags)
            yield case(spec.op, size, (*factors, "c"), SCALED + flags)
        else:
            sides = tuple((name, name in spec.traits) for name in ("left", "upper"))
            yield case(spec.op, size, factors, sides + flags)
