"""The kernels that a default build compiles."""

from collections.abc import Iterator

from ..spec import KernelSpec
from . import blackwell_cutlass, blackwell_dsl
from .hopper import shipped_sm90
from .rows import Row, expand

__all__ = ["Row", "expand", "shipped_sm90", "shipped_sm100"]


def shipped_sm100() -> Iterator[KernelSpec]:
    for row in (*blackwell_cutlass.ROWS, *blackwell_dsl.ROWS):
        yield from expand(row)
