"""Launches in outline: cheap to make and to price, and encoded only for the plan that wins."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

from ...catalog.operations import STRIP_ROWS
from ..grouping import Grouping
from ..matrices import BATCH, COLUMNS, ROWS, Matrix, ceil_div
from ..schedules import Workload
from .interfaces import TMA_STORE
from .scaling import Scaling
from .tasks import Matrices

# The start and size of a part of the batch, of the rows and of the columns.
Window = Sequence[tuple[int, int]]

# Breaks the tie between two copies in favour of the one that keeps the layout.
TRANSPOSE_PENALTY = 1.25


@dataclass(frozen=True)
class Epilogue:
    inputs: Matrices
    outputs: Matrices
    operation: str = "gemm"
    activation: str | None = None
    # Those of alpha and beta that take the call's value. The others are 1.
    scalars: tuple[str, ...] = ()
    strip_sums: Matrix | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs["out"].shape

    @property
    def element_bytes(self) -> int:
        """Moved for each element of the result. A repeated row stays in the cache."""
        read = [matrix for matrix in self.inputs.values() if not matrix.repeats(ROWS)]
        return sum(matrix.dtype.bytes for matrix in (*read, *self.outputs.values()))

    def within(self, window: Window) -> "Epilogue":
        batch, (first_row, rows), columns = window
        strips = (batch, (first_row // STRIP_ROWS, ceil_div(rows, STRIP_ROWS)), columns)
        return replace(
            self,
            inputs=_all_within(self.inputs, window),
            outputs=_all_within(self.outputs, window),
            strip_sums=self.strip_sums and _within(self.strip_sums, strips),
        )


@dataclass(frozen=True)
class Gemm:
    operands: Matrices
    epilogue: Epilogue
    scaling: Scaling | None = None
    # Whether the kernel stores with TMA even where a row ends off 16 bytes, into its padding.
    spills: bool = False
    # It has an index only if the kernel gathers.
    grouping: Grouping | None = None

    @cached_property
    def tma_stores(self) -> bool:
        return self.spills or all(map(TMA_STORE.accepts, self.epilogue.outputs.values()))

    @property
    def workload(self) -> Workload:
        batch, m, n = self.epilogue.shape
        k = self.operands["a"].shape[COLUMNS]
        epilogue = self.epilogue
        straddling = (self.operands["a"].straddles_lines, self.operands["b"].straddles_lines)
        work = Workload(
            batch, m, n, k, epilogue.element_bytes, epilogue.activation, self.tma_stores, straddling
        )
        if self.grouping:
            return replace(work, groups=self.grouping.count, gathers=bool(self.grouping.index))
        return work

    def within(self, window: Window) -> "Gemm":
        batch, rows, columns = window
        operands = {}
        for role, matrix in self.operands.items():
            group, part = (ROWS, rows) if role == "a" else (COLUMNS, columns)
            operands[role] = matrix.window(BATCH, *batch).window(group, *part)
        scaling = self.scaling and self.scaling.within(rows, columns, (0, self.workload.k))
        return Gemm(operands, self.epilogue.within(window), scaling, self.spills)


@dataclass(frozen=True)
class Finish:
    epilogue: Epilogue
    # The first term of `product`, and of `product_up`. Empty if there are no terms.
    products: Matrices = field(default_factory=dict)
    terms: int = 0
    term_stride: int = 0

    @property
    def bytes_moved(self) -> int:
        term_bytes = sum(matrix.dtype.bytes for matrix in self.products.values())
        return prod(self.epilogue.shape) * (self.terms * term_bytes + self.epilogue.element_bytes)

    def within(self, window: Window) -> "Finish":
        products = _all_within(self.products, window)
        return replace(self, epilogue=self.epilogue.within(window), products=products)


class Copy(NamedTuple):
    """Between two matrices of one shape, of which at least one is regular."""

    source: Matrix
    target: Matrix

    @property
    def bytes_moved(self) -> int:
        moved = 2 * prod(self.source.shape) * self.source.dtype.bytes
        units = [[stride == 1 for stride in m.strides[ROWS:]] for m in (self.source, self.target)]
        return moved if units[0] == units[1] else int(moved * TRANSPOSE_PENALTY)


class Expand(NamedTuple):
    """Writes out what a packed weight stands for, as a K x N matrix."""

    weight: Matrix
    scaling: Scaling
    out: Matrix

    @property
    def bytes_moved(self) -> int:
        return prod(self.weight.shape) + prod(self.out.shape) * self.out.dtype.bytes


class Routing(NamedTuple):
    """Makes the routing table, and zeroes the parts of these outputs that no group covers."""

    grouping: Grouping
    extent: int
    tile_rows: int
    zeroed: tuple[Matrix, ...]

    @property
    def bytes_moved(self) -> int:
        """Most routings leave nothing to zero."""
        return self.grouping.count * self.grouping.offs.dtype.bytes


@dataclass(frozen=True)
class Take:
    """Row i of `out` is row index[i] of `source`, or zero if there is none."""

    source: Matrix
    index: Matrix
    out: Matrix

    @property
    def bytes_moved(self) -> int:
        return 2 * prod(self.out.shape) * self.out.dtype.bytes


Launch = Gemm | Finish | Copy | Expand | Routing | Take


def split(launch: Gemm | Finish, limits: Sequence[int]) -> Iterator[Launch]:
    """In as many launches as keep the batch, M and N within `limits`."""
    parts = [
        [(start, min(limit, size - start)) for start in range(0, size, limit)]
        for size, limit in zip(launch.epilogue.shape, limits, strict=True)
    ]
    if all(len(of_axis) == 1 for of_axis in parts):
        yield launch
    else:
        yield from map(launch.within, product(*parts))


def _within(matrix: Matrix, window: Window) -> Matrix:
    for group in (BATCH, ROWS, COLUMNS):
        matrix = matrix.window(group, *window[group])
    return matrix


def _all_within(matrices: Mapping[str, Matrix], window: Window) -> Matrices:
    return {role: _within(matrix, window) for role, matrix in matrices.items()}
