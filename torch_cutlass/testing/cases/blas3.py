"""The calls that `verify` puts a BLAS 3 kernel through, and their exact results."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ...catalog.blas3 import RANK_UPDATES
from ...catalog.dtypes import COMPLEX_TYPES
from ...catalog.spec import KernelSpec
from ...planner.schedules import TRIANGULAR
from ..operands import torch_dtype
from .case import SCALED, Case, Size, Sizes

# Each tile gets an odd and an even count of tiles along the side of some size. `many_waves` has
# more of the largest than a GPU holds, and enough K for a held epilogue and a shared last wave.
TRIANGLES = Sizes(
    Size(3144, 3144, 712), Size(333, 333, 139), Size(328, 328, 72, (3,)), Size(264, 264, 4104)
)
# CUTLASS's kernels are not persistent. The last has a single tile, and less than one step of K.
CUTLASS_SIZES = (Size(1101, 333, 139), Size(270, 75, 72, (3,)), Size(5, 7, 3))


@dataclass(frozen=True)
class Blas3Case(Case):
    """symm and trmm take no K from their size, and the others no N."""

    def operands(self, spec: KernelSpec, device: torch.device) -> dict[str, Tensor]:
        """What must not be read holds NaN."""
        flags, first, second = dict(self.scalars), spec.layout[0], spec.layout[1]
        orders = {"a": first, "b": first if self.op in RANK_UPDATES else second, "c": "r"}
        values = dict(_values(self, spec.dtype_a in COMPLEX_TYPES))
        if self.op not in RANK_UPDATES:
            values["a"] = values["a"].where(self._is_read(values["a"].shape[-1]), torch.nan)
            orders = orders if flags["left"] else {"a": second, "b": first}
        dtype, alignment = torch_dtype(spec.dtype_a), spec.operand_alignment
        return {n: _laid_out(x.to(dtype), orders[n], alignment, device) for n, x in values.items()}

    def expected(self, spec: KernelSpec, device: torch.device) -> list[Tensor]:
        exact = _exact(self, spec.dtype_a in COMPLEX_TYPES)
        return [exact.to(torch_dtype(spec.dtype_out)).to(device)]

    def randomise(self, tensors: dict[str, Tensor]) -> None:
        for tensor in tensors.values():
            tensor.normal_()

    def _is_read(self, side: int) -> Tensor:
        flags = dict(self.scalars)
        lower = torch.ones(side, side, dtype=torch.bool).tril(-flags.get("unit_diagonal", 0))
        return lower.T if flags["upper"] else lower


def cases_of(spec: KernelSpec) -> Iterator[Blas3Case]:
    if spec.op == TRIANGULAR:
        for size in vars(TRIANGLES).values():
            yield Blas3Case("syrk", size, ("a",), SCALED[:1])
            yield Blas3Case("syrk", size, ("a", "c"), SCALED)
        return
    special = "unit_diagonal" if spec.op == "trmm" else "hermitian"
    flags = ((special, special.removesuffix("_diagonal") in spec.traits),)
    factors = ("a",) if spec.op == "syrk" else ("a", "b")
    for size in CUTLASS_SIZES:
        if spec.op in RANK_UPDATES:
            yield Blas3Case(spec.op, size, factors, flags)
            yield Blas3Case(spec.op, size, (*factors, "c"), SCALED + flags)
        else:
            sides = tuple((name, name in spec.traits) for name in ("left", "upper"))
            yield Blas3Case(spec.op, size, factors, sides + flags)


@cache
def _values(case: Blas3Case, is_complex: bool) -> dict[str, Tensor]:
    m, n, k = case.size.m, case.size.n, case.size.k
    shapes = {"a": (m, k), "b": (m, k), "c": (m, m)}
    if case.op not in RANK_UPDATES:
        shapes = {"a": (m, m), "b": (m, n) if dict(case.scalars)["left"] else (n, m)}
    generator = torch.Generator().manual_seed(0)

    def draw(name: str) -> Tensor:
        shape = (*case.size.batch, *shapes[name])
        return torch.randint(-1, 2, shape, generator=generator, dtype=torch.float32)

    return {n: torch.complex(draw(n), draw(n)) if is_complex else draw(n) for n in case.tensors}


@cache
def _exact(case: Blas3Case, is_complex: bool) -> Tensor:
    """From the op's CPU reference. Every sum is an integer that FP32 holds."""
    return case(_values(case, is_complex), is_reference=True)[0]


def _laid_out(values: Tensor, order: str, alignment: int, device: torch.device) -> Tensor:
    """With a gap of NaN after each row."""
    if order == "c":
        return _laid_out(values.mT, "r", alignment, device).mT
    columns = values.shape[-1]
    pitch = columns + alignment - columns % alignment
    padded = values.new_full((*values.shape[:-1], pitch), torch.nan)
    padded[..., :columns] = values
    return padded.to(device)[..., :columns]
