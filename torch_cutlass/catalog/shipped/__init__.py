"""The kernels that a default build compiles."""

from collections.abc import Iterator

from ..spec import KernelSpec
from . import blackwell_cutlass, blackwell_dsl, hopper
from .rows import expand


def shipped_tma(arch: int) -> Iterator[KernelSpec]:
    for row in {90: hopper.ROWS, 100: blackwell_cutlass.ROWS + blackwell_dsl.ROWS}[arch]:
        yield from expand(row)
