"""Launches before they are encoded. They are cheap to make and to price for every candidate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

from ...catalog.epilogues.definitions.linear import LINEAR
from ...catalog.epilogues.graph import COLUMN, MIRROR, PAIRS, ROW, Epilogue
from ..grouping import Grouping
from ..matrices import BATCH, COLUMNS, ROWS, Matrix, ceil_div, spans
from ..schedules import Workload
from .matmul import Matrices
from .requirements import MAX_EXTENT, TMA_STORE
from .scaling import Scaling

# The start and size of a part of the batch, of the rows and of the columns.
Window = Sequence[tuple[int, int]]

# Breaks the tie between two copies in favour of the one that keeps the layout.
TRANSPOSE_PENALTY = 1.25


@dataclass(frozen=True)
class Ports:
    """An epilogue with a matrix at each port that the launch uses."""

    inputs: Matrices
    outputs: Matrices
    epilogue: Epilogue = LINEAR
    activation: str | None = None
    # Those of alpha and beta that take the call's value. The others are 1.
    scalars: tuple[str, ...] = ()
    # Each reduction's partials, and the rows and the columns of the product that one covers.
    partials: Matrices = field(default_factory=dict)
    partial_block: tuple[int, int] = (1, 1)
    # The product's shape, for an epilogue that has no `out` to take it from.
    extent: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.extent or self.outputs["out"].shape

    @property
    def element_bytes(self) -> int:
        """Bytes moved for each element of the product. Vectors and broadcast rows are cached."""
        ports = self.epilogue.ports
        read = {
            x: m for x, m in self.inputs.items() if not (m.repeats(ROWS) or ports[x].kind == COLUMN)
        }
        # Each element of a symmetric result is written once, as `out` or as its mirror.
        moved = [each for each in {**read, **self.outputs}.items() if ports[each[0]].kind != MIRROR]
        return sum(ceil_div(m.dtype.bytes, 1 + (ports[x].kind == PAIRS)) for x, m in moved)

    def within(self, window: Window) -> "Ports":
        def cut(matrices: Matrices, blocks: Mapping[str, tuple[int, int]]) -> Matrices:
            kinds = {name: self.epilogue.ports[name].kind for name in matrices}
            return {
                x: _within(m, window, blocks.get(kinds[x], (1, 1))) for x, m in matrices.items()
            }

        rows, columns = self.partial_block
        return replace(
            self,
            inputs=cut(self.inputs, {PAIRS: (1, 2)}),
            outputs=cut(self.outputs, {PAIRS: (1, 2)}),
            partials=cut(self.partials, {ROW: (rows, 1), COLUMN: (1, columns)}),
            extent=tuple(size for _, size in window),
        )


@dataclass(frozen=True)
class Gemm:
    operands: Matrices
    ports: Ports
    scaling: Scaling | None = None
    # Whether the kernel stores with TMA even where a row ends off 16 bytes, into its padding.
    spills: bool = False
    # Its `index` is set only if the kernel gathers rows itself.
    grouping: Grouping | None = None

    @cached_property
    def tma_stores(self) -> bool:
        kinds, outputs = self.ports.epilogue.ports, self.ports.outputs.items()
        return self.spills or all(
            TMA_STORE.accepts(m) for x, m in outputs if kinds[x].kind != PAIRS
        )

    @property
    def workload(self) -> Workload:
        batch, m, n = self.ports.shape
        k = self.operands["a"].shape[COLUMNS]
        ports = self.ports
        straddling = (self.operands["a"].straddles_lines, self.operands["b"].straddles_lines)
        work = Workload(
            batch, m, n, k, ports.element_bytes, ports.activation, self.tma_stores, straddling
        )
        if self.grouping:
            return replace(work, groups=self.grouping.count, gathers=bool(self.grouping.index))
        return work

    def within(self, window: Window) -> "Gemm":
        batch, rows, columns = window
        operands = {}
        for role, matrix in self.operands.items():
            mode, part = (ROWS, rows) if role == "a" else (COLUMNS, columns)
            operands[role] = matrix.window(BATCH, *batch).window(mode, *part)
        scaling = self.scaling and self.scaling.within(rows, columns, (0, self.workload.k))
        return Gemm(operands, self.ports.within(window), scaling, self.spills)


@dataclass(frozen=True)
class Finish:
    ports: Ports
    # The first term of `product`, and of `product_up`. Empty if there are no terms.
    products: Matrices = field(default_factory=dict)
    terms: int = 0
    term_stride: int = 0
    takes_maximum: bool = False

    @property
    def bytes_moved(self) -> int:
        term_bytes = sum(matrix.dtype.bytes for matrix in self.products.values())
        return prod(self.ports.shape) * (self.terms * term_bytes + self.ports.element_bytes)

    def within(self, window: Window) -> "Finish":
        products = {role: _within(matrix, window) for role, matrix in self.products.items()}
        return replace(self, ports=self.ports.within(window), products=products)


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


def split(launch: Gemm | Finish, limits: Sequence[int] = (MAX_EXTENT,) * 3) -> Iterator[Launch]:
    """In as many launches as keep the batch, M and N within `limits`."""
    parts = list(map(spans, launch.ports.shape, limits))
    if all(len(of_axis) == 1 for of_axis in parts):
        yield launch
    else:
        yield from map(launch.within, product(*parts))


def _within(matrix: Matrix, window: Window, block: tuple[int, int] = (1, 1)) -> Matrix:
    """The window's part of a matrix that has one element for each `block` of the product."""
    for mode, step in zip((BATCH, ROWS, COLUMNS), (1, *block), strict=True):
        start, size = window[mode]
        matrix = matrix.window(mode, start // step, ceil_div(size, step))
    return matrix
