"""Launches, which are cheap to make and to price. Only those of the best plan become `steps`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

from ...catalog import abi
from ...catalog.dtypes import DTYPES
from ...catalog.epilogues.activations import CODES
from ...catalog.epilogues.definitions.linear import LINEAR
from ...catalog.epilogues.graph import COLUMN, MIRROR, PAIRS, ROW, Epilogue
from ...catalog.spec import KernelSpec
from ..grouping import TABLE, Grouping
from ..matrices import BATCH, COLUMNS, ROWS, Axes, Matrix, ceil_div, spans
from ..plan import COPY, EXPAND, FINISH, ROUTE, TAKE, Step
from ..schedules import Schedule, Workload
from .encoding import Writer, clear_step
from .matmul import Matrices, depth_of
from .requirements import MAX_EXTENT, TMA_STORE, requirements
from .scaling import Scaling

# The workspaces that all GEMMs of a plan share.
PARTIALS, COUNTERS, GROUP_ARRAYS = "partials", "counters", "group_arrays"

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

    def write(self, writer: Writer) -> None:
        part, epilogue = writer.arguments.epilogue, self.epilogue
        part.id, part.activation = epilogue.id, CODES[self.activation]
        part.alpha = part.beta = 1
        for name in self.scalars:
            # An absent `c` reads as zeros, which an infinite beta would spoil.
            if name != "beta" or "c" in self.inputs:
                writer.relocate(part, name, name)
        for name, matrix in {**self.inputs, **self.outputs, **self.partials}.items():
            writer.place(port := epilogue.field(part, name), matrix)
            if name in self.inputs and epilogue.ports[name].kind == ROW:
                writer.set(port, row_stride=0)


@dataclass(frozen=True)
class Gemm:
    operands: Matrices
    ports: Ports
    scaling: Scaling | None = None
    # Whether the kernel stores with TMA even where a row ends off 16 bytes, into its padding.
    spills: bool = False
    # Its `index` is set only if the kernel gathers rows itself.
    grouping: Grouping | None = None
    extension: Matrices = field(default_factory=dict)
    # For a kernel that has a limit. The parts of a launch go without.
    limit: Matrix | None = None

    @cached_property
    def tma_stores(self) -> bool:
        kinds, outputs = self.ports.epilogue.ports, self.ports.outputs.items()
        return self.spills or all(
            TMA_STORE.accepts(m) for x, m in outputs if kinds[x].kind != PAIRS
        )

    @property
    def workload(self) -> Workload:
        batch, m, n = self.ports.shape
        k = depth_of(self.operands, self.extension)
        ports = self.ports
        straddling = (self.operands["a"].straddles_lines, self.operands["b"].straddles_lines)
        work = Workload(
            *(batch, m, n, k, ports.element_bytes, ports.activation, self.tma_stores, straddling),
            has_bias="bias" in ports.inputs,
        )
        if self.grouping:
            return replace(work, groups=self.grouping.count, gathers=bool(self.grouping.index))
        return work

    def within(self, window: Window) -> "Gemm":
        batch, rows, columns = window

        def cut(role: str, matrix: Matrix) -> Matrix:
            mode, part = (ROWS, rows) if role == "a" else (COLUMNS, columns)
            return matrix.window(BATCH, *batch).window(mode, *part)

        operands, extension = (
            {role: cut(role, matrix) for role, matrix in matrices.items()}
            for matrices in (self.operands, self.extension)
        )
        scaling = self.scaling and self.scaling.within(rows, columns, (0, self.workload.k))
        return Gemm(operands, self.ports.within(window), scaling, self.spills, extension=extension)

    def steps(self, spec: KernelSpec, schedules: Mapping[Workload, Schedule]) -> Iterator[Step]:
        work, k = self.workload, self.operands["a"].shape[COLUMNS]
        writer = Writer(abi.GemmArgs, batch=work.groups or work.batch, m=work.m, n=work.n, k=k)
        for role, matrix in self.operands.items():
            writer.matrices({role: matrix}, spec.layout[role != "a"])
        if self.extension:
            further = writer.arguments.extension
            writer.set(further, k=work.k - k)
            for role, matrix in self.extension.items():
                writer.place(getattr(further, role), matrix, spec.layout[role != "a"])
        self.ports.write(writer)
        if self.scaling:
            writer.scales(self.scaling, requirements(spec))
        self._write_groups(writer, spec)
        part, schedule = writer.arguments.schedule, schedules[work]
        writer.raster(schedule)
        writer.set(
            part, whole_tiles=schedule.whole_tiles, stream_k_workers=schedule.stream_k_workers
        )
        part.cluster_split, part.is_dynamic = schedule.cluster_split, schedule.is_dynamic
        part.tma_stores = self.tma_stores
        if schedule.partial_floats:
            writer.relocate(part, "partials", PARTIALS)
        if schedule.counter_words:
            writer.relocate(part, "counters", COUNTERS)
            yield clear_step(COUNTERS, schedule.counter_words)
        yield writer.step(spec.name)

    def _write_groups(self, writer: Writer, spec: KernelSpec) -> None:
        groups = writer.arguments.groups
        if self.grouping:
            writer.relocate(groups, "table", TABLE)
            writer.set(groups, source_rows=self.operands["a"].shape[ROWS])
            if spec.family == "cutlass":
                writer.relocate(groups, "workspace", GROUP_ARRAYS)
            if self.grouping.index:
                writer.place(groups.index, self.grouping.index)
        if self.limit and spec.limited_axis:
            writer.place(groups.index, self.limit)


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

    def steps(self) -> Iterator[Step]:
        ports, (batch, m, n) = self.ports, self.ports.shape
        terms = {"terms": self.terms, "term_stride": self.term_stride}
        terms |= {"takes_maximum": self.takes_maximum, "strip_rows": ports.partial_block[0]}
        writer = Writer(abi.FinishArgs, batch=batch, m=m, n=n, **terms)
        # The product's type sets the arithmetic, even where it has no terms.
        out = next(iter({**ports.outputs, **ports.partials}.values())).dtype
        writer.arguments.product.dtype = DTYPES["f32" if out.bits == 8 else out.accumulator].code
        writer.matrices(self.products)
        ports.write(writer)
        yield writer.step(FINISH)


class Copy(NamedTuple):
    """Between two matrices of one shape, of which at least one is regular."""

    source: Matrix
    target: Matrix

    @property
    def bytes_moved(self) -> int:
        moved = 2 * prod(self.source.shape) * self.source.dtype.bytes
        units = [[stride == 1 for stride in m.strides[ROWS:]] for m in (self.source, self.target)]
        return moved if units[0] == units[1] else int(moved * TRANSPOSE_PENALTY)

    def steps(self) -> Iterator[Step]:
        """One, unless there are more axes than a copy has: then one for each index of the rest."""
        axes, size = self._axes(), self.source.dtype.bytes
        outer, inner = axes[: -abi.MAX_COPY_RANK], axes[-abi.MAX_COPY_RANK :]
        for index in product(*(range(extent) for extent, _, _ in outer)):
            writer = Writer(abi.CopyArgs, element_bytes=size, rank=len(inner))
            arguments = writer.arguments
            writer.fill(arguments, "sizes", [axis[0] for axis in inner])
            for column, (role, matrix) in enumerate(self._asdict().items(), 1):
                start = sum(i * axis[column] for i, axis in zip(index, outer, strict=True))
                writer.set(arguments, **{role: (matrix.offset + start) * size})
                writer.fill(arguments, f"{role}_strides", [x[column] for x in inner])
                writer.relocate(arguments, role, matrix.buffer)
            yield writer.step(COPY)

    def _axes(self) -> list[tuple[int, int, int]]:
        """Each size with both strides. At least two, which the kernel sorts and merges."""
        axes: list[tuple[int, int, int]] = []
        for modes in zip(self.source.modes, self.target.modes, strict=True):
            sizes = [size for size, _ in max(modes, key=len)]
            source, target = (_strides_over(mode, sizes) for mode in modes)
            axes += zip(sizes, source, target, strict=True)
        return [(1, 0, 0)] * (2 - len(axes)) + axes


class Expand(NamedTuple):
    """Writes out what a packed weight stands for, as a K x N matrix."""

    weight: Matrix
    scaling: Scaling
    out: Matrix

    @property
    def bytes_moved(self) -> int:
        return prod(self.weight.shape) + prod(self.out.shape) * self.out.dtype.bytes

    def steps(self) -> Iterator[Step]:
        writer = Writer(abi.ExpandArgs, k=self.out.shape[ROWS], n=self.out.shape[COLUMNS])
        writer.matrices({"weight": self.weight}, "c")
        writer.scales(self.scaling)
        writer.matrices({"out": self.out}, "c")
        yield writer.step(EXPAND)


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

    def steps(self) -> Iterator[Step]:
        grouping, sizes = self.grouping, {"extent": self.extent, "tile_rows": self.tile_rows}
        writer = Writer(abi.RouteArgs, groups=grouping.count, parts=grouping.parts, **sizes)
        writer.matrices({"offs": grouping.offs})
        writer.relocate(writer.arguments, "table", TABLE)
        for part, matrix in zip(writer.arguments.zeroed, self.zeroed, strict=False):
            writer.set(writer.arguments, m=matrix.shape[ROWS], n=matrix.shape[COLUMNS])
            writer.place(part, matrix)
        yield writer.step(ROUTE)


@dataclass(frozen=True)
class Take:
    """Row i of `out` is row index[i] of `source`, or zero if there is none."""

    source: Matrix
    index: Matrix
    out: Matrix

    @property
    def bytes_moved(self) -> int:
        return 2 * prod(self.out.shape) * self.out.dtype.bytes

    def steps(self) -> Iterator[Step]:
        _, m, n = self.out.shape
        writer = Writer(abi.TakeArgs, m=m, n=n, source_rows=self.source.shape[ROWS])
        writer.matrices(vars(self))
        yield writer.step(TAKE)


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


def _strides_over(axes: Axes, sizes: Sequence[int]) -> list[int]:
    """`axes` has these sizes, or is one axis that spans them all."""
    if len(axes) == len(sizes):
        return [stride for _, stride in axes]
    return [axes[0][1] * prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
