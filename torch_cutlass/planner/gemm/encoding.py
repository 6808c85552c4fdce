"""Launches as the argument structs that kernels take."""

from collections.abc import Callable, Iterator, Sequence
from ctypes import Structure, addressof, sizeof
from itertools import product
from math import prod
from typing import Any

from ...catalog import abi
from ...catalog.dtypes import DTYPES
from ...catalog.epilogues.activations import CODES
from ...catalog.epilogues.graph import ROW
from ...catalog.spec import KernelSpec
from ..gpus import Gpu
from ..grouping import TABLE
from ..matrices import ROWS, Axes, Matrix
from ..plan import CLEAR, COPY, EXPAND, FINISH, ROUTE, TAKE, Relocation, Step
from ..problem import Options
from ..schedules import Schedule
from .launches import Copy, Expand, Finish, Gemm, Launch, Ports, Routing, Take
from .requirements import Requirements, requirements
from .scaling import GLOBAL_SCALE, SCALE_FIELDS, Scaling

PARTIALS, COUNTERS, GROUP_ARRAYS = "partials", "counters", "group_arrays"
# What a grouped kernel of CUTLASS's keeps there: TMA descriptors, and pointers, sizes and strides.
BLOCK_ARRAY_BYTES, GROUP_ARRAY_BYTES = 512, 128

# The size, the source's stride and the target's stride.
CopyAxis = tuple[int, int, int]


def overlaps_launches(gpu: Gpu, options: Options) -> bool:
    """A kernel that starts early would wait on the SMs that a margin is meant to leave free."""
    return gpu.arch >= 90 and options.sm_margin == 0 and not gpu.is_carved_out


def group_array_bytes(spec: KernelSpec, schedule: Schedule, groups: int) -> int:
    if not (spec.ragged and spec.family == "cutlass"):
        return 0
    return BLOCK_ARRAY_BYTES * schedule.workers * spec.cluster_size + GROUP_ARRAY_BYTES * groups


class Writer:
    """Fills in one struct, and notes the fields that each call must fill in."""

    def __init__(self, kind: Any, dependent_launch: bool, **fields: Any) -> None:
        header = abi.Header(abi.VERSION, sizeof(kind), kind.KIND, dependent_launch=dependent_launch)
        self.arguments: Structure = kind(header, **fields)
        self._relocations: list[Relocation] = []

    def step(self, entry: str) -> Step:
        return Step(entry, self.arguments, tuple(self._relocations))

    def relocate(self, part: Structure, field: str, source: str) -> None:
        start = addressof(part) - addressof(self.arguments)
        self._relocations.append(Relocation(start + getattr(type(part), field).offset, source))

    def matrix(self, parent: Structure, role: str, matrix: Matrix, major: str = "r") -> None:
        part = getattr(parent, role)
        self.place(part, matrix, major)
        if role == "bias":
            part.row_stride = 0

    def place(self, part: Structure, matrix: Matrix, major: str = "r") -> None:
        part.data = matrix.offset * matrix.dtype.bytes
        part.batch_stride, part.row_stride, part.column_stride = matrix.strides_as(major)
        # The complex kernels read this word as csrc/kernels/sm80_complex_gemm.cuh says.
        part.dtype, part.is_conjugate = matrix.dtype.code, matrix.is_conjugate
        self.relocate(part, "data", matrix.buffer)

    def scales(self, scaling: Scaling, kernel: Requirements | None = None) -> None:
        part = self.arguments.scales
        part.k_shift = scaling.block_k.bit_length() - 1
        part.n_shift = scaling.block_n.bit_length() - 1
        for role, matrix in scaling.matrices.items():
            if role == GLOBAL_SCALE:
                self.matrix(self.arguments, role, matrix)
                continue
            self.matrix(part, SCALE_FIELDS[role], matrix)
            # Along an axis of size 1 a scale repeats, unless a kernel wants a stride of 1 there.
            written = getattr(part, SCALE_FIELDS[role])
            _, written.row_stride, columns = matrix.strides
            if not kernel or kernel.need(role).major != "r":
                written.column_stride = columns

    def epilogue(self, ports: Ports) -> None:
        part, epilogue = self.arguments.epilogue, ports.epilogue
        part.id, part.activation = epilogue.id, CODES[ports.activation]
        part.alpha = part.beta = 1
        for name in ports.scalars:
            # An absent `c` reads as zeros, which an infinite beta would spoil.
            if name != "beta" or "c" in ports.inputs:
                self.relocate(part, name, name)
        for name, matrix in {**ports.inputs, **ports.outputs, **ports.partials}.items():
            self.place(field := epilogue.field(part, name), matrix)
            if name in ports.inputs and epilogue.ports[name].kind == ROW:
                field.row_stride = 0


def gemm_steps(gemm: Gemm, spec: KernelSpec, schedule: Schedule, overlap: bool) -> Iterator[Step]:
    work = gemm.workload
    sizes = {"batch": work.groups or work.batch, "m": work.m, "n": work.n, "k": work.k}
    can_start_early = spec.family == "dsl" or spec.schedule == "gemv"
    writer = Writer(abi.GemmArgs, overlap and can_start_early, **sizes)
    for role, matrix in gemm.operands.items():
        writer.matrix(writer.arguments, role, matrix, spec.layout[role != "a"])
    writer.epilogue(gemm.ports)
    if gemm.scaling:
        writer.scales(gemm.scaling, requirements(spec))
    if gemm.grouping:
        groups = writer.arguments.groups
        writer.relocate(groups, "table", TABLE)
        groups.source_rows = gemm.operands["a"].shape[ROWS]
        if group_array_bytes(spec, schedule, work.groups):
            writer.relocate(groups, "workspace", GROUP_ARRAYS)
        if gemm.grouping.index:
            writer.matrix(groups, "index", gemm.grouping.index)
    part = writer.arguments.schedule
    part.workers, part.along_m, part.group = (
        schedule.workers,
        schedule.along_m,
        schedule.swizzle,
    )
    part.whole_tiles, part.stream_k_workers = schedule.whole_tiles, schedule.stream_k_workers
    part.cluster_split, part.is_dynamic = schedule.cluster_split, schedule.is_dynamic
    part.tma_stores = gemm.tma_stores
    if schedule.partial_floats:
        writer.relocate(part, "partials", PARTIALS)
    if schedule.counter_words:
        writer.relocate(part, "counters", COUNTERS)
        yield clear_step(COUNTERS, schedule.counter_words, overlap)
    yield writer.step(spec.name)


def launcher_steps(launch: Launch | Step, overlap: bool) -> Iterator[Step]:
    """Encodes any launch but a Gemm, which also needs a kernel and a schedule."""
    if isinstance(launch, Copy):
        yield from copy_steps(launch, overlap)
    else:
        yield launch if isinstance(launch, Step) else _ENCODERS[type(launch)](launch, overlap)


def clear_step(buffer: str, words: int, overlap: bool) -> Step:
    writer = Writer(abi.ClearArgs, overlap, count=words)
    writer.relocate(writer.arguments, "words", buffer)
    return writer.step(CLEAR)


def _route_step(routing: Routing, overlap: bool) -> Step:
    grouping, sizes = routing.grouping, {"extent": routing.extent, "tile_rows": routing.tile_rows}
    writer = Writer(abi.RouteArgs, overlap, groups=grouping.count, parts=grouping.parts, **sizes)
    arguments = writer.arguments
    writer.matrix(arguments, "offs", grouping.offs)
    writer.relocate(arguments, "table", TABLE)
    for part, matrix in zip(arguments.zeroed, routing.zeroed, strict=False):
        _, arguments.m, arguments.n = matrix.shape
        writer.place(part, matrix)
    return writer.step(ROUTE)


def _take_step(take: Take, overlap: bool) -> Step:
    _, m, n = take.out.shape
    writer = Writer(abi.TakeArgs, overlap, m=m, n=n, source_rows=take.source.shape[ROWS])
    for role in ("source", "index", "out"):
        writer.matrix(writer.arguments, role, getattr(take, role))
    return writer.step(TAKE)


def _expand_step(expand: Expand, overlap: bool) -> Step:
    _, k, n = expand.out.shape
    writer = Writer(abi.ExpandArgs, overlap, k=k, n=n)
    writer.matrix(writer.arguments, "weight", expand.weight, "c")
    writer.scales(expand.scaling)
    writer.matrix(writer.arguments, "out", expand.out, "c")
    return writer.step(EXPAND)


def _finish_step(finish: Finish, overlap: bool) -> Step:
    batch, m, n = finish.ports.shape
    terms = {"terms": finish.terms, "term_stride": finish.term_stride}
    terms |= {"takes_maximum": finish.takes_maximum, "strip_rows": finish.ports.partial_block[0]}
    writer = Writer(abi.FinishArgs, overlap, batch=batch, m=m, n=n, **terms)
    # The product's type sets the arithmetic, even where it has no terms.
    out = next(iter({**finish.ports.outputs, **finish.ports.partials}.values())).dtype
    accumulator = DTYPES["f32" if out.bits == 8 else out.accumulator]
    writer.arguments.product.dtype = accumulator.code
    for role, matrix in finish.products.items():
        writer.matrix(writer.arguments, role, matrix)
    writer.epilogue(finish.ports)
    return writer.step(FINISH)


_ENCODERS: dict[type, Callable[[Any, bool], Step]] = {
    Routing: _route_step,
    Take: _take_step,
    Expand: _expand_step,
    Finish: _finish_step,
}


def copy_steps(copy: Copy, overlap: bool) -> Iterator[Step]:
    """One, unless there are more axes than a copy has: then one for each index of the rest."""
    source, target = copy.source, copy.target
    axes = _copy_axes(copy)
    outer, inner = axes[: -abi.MAX_COPY_RANK], axes[-abi.MAX_COPY_RANK :]
    size = source.dtype.bytes
    for index in product(*(range(extent) for extent, _, _ in outer)):
        writer = Writer(abi.CopyArgs, overlap, element_bytes=size, rank=len(inner))
        arguments = writer.arguments
        arguments.sizes[: len(inner)] = [axis[0] for axis in inner]
        for column, (field, matrix) in enumerate({"source": source, "target": target}.items(), 1):
            start = sum(i * axis[column] for i, axis in zip(index, outer, strict=True))
            setattr(arguments, field, (matrix.offset + start) * size)
            getattr(arguments, f"{field}_strides")[: len(inner)] = [axis[column] for axis in inner]
            writer.relocate(arguments, field, matrix.buffer)
        yield writer.step(COPY)


def _copy_axes(copy: Copy) -> list[CopyAxis]:
    """At least two, in any order: the kernel sorts and merges them."""
    axes: list[CopyAxis] = []
    for source, target in zip(copy.source.modes, copy.target.modes, strict=True):
        sizes = [size for size, _ in max(source, target, key=len)]
        axes += zip(sizes, _strides_over(source, sizes), _strides_over(target, sizes), strict=True)
    return [(1, 0, 0)] * (2 - len(axes)) + axes


def _strides_over(axes: Axes, sizes: Sequence[int]) -> list[int]:
    """`axes` has these sizes, or is one axis that spans them all."""
    if len(axes) == len(sizes):
        return [stride for _, stride in axes]
    return [axes[0][1] * prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
