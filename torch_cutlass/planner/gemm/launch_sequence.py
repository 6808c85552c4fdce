"""A plan before it is encoded: launches in order, and the temporaries that they use."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from ...catalog.dtypes import DTYPES, DType
from ...catalog.spec import KernelSpec
from ..cost.model import elementwise_seconds
from ..gpus import Gpu
from ..matrices import BATCH, Matrix, Need, matrix_of, padded_length
from ..plan import Buffer, Plan, Step
from ..schedules import Schedule, Workload
from ..views import View, packed_strides
from .launches import COUNTERS, GROUP_ARRAYS, PARTIALS, Copy, Finish, Gemm, Launch, Ports, split

# What a grouped kernel of CUTLASS's keeps: TMA descriptors, and pointers, sizes and strides.
BLOCK_ARRAY_BYTES, GROUP_ARRAY_BYTES = 512, 128


class LaunchSequence:
    """Every planner fills one in. A launch with arguments of its own is added as a Step."""

    def __init__(self) -> None:
        self.launches: list[Launch | Step] = []
        self.workspace: list[Buffer] = []
        # The names of the op's arguments that are copied.
        self.copies: list[str] = []
        # From temporaries to the outputs that they stand in for. They follow the kernel.
        self.write_backs: list[Copy] = []

    def plan(
        self,
        results: tuple[Buffer, ...],
        spec: KernelSpec | None = None,
        schedules: Mapping[Workload, Schedule] = {},
        **others: Any,
    ) -> Plan:
        """Each Gemm runs on `spec`, with its workload's schedule. `others` are fields of a Plan."""
        steps: list[Step] = []
        for launch in self.launches:
            if isinstance(launch, Gemm):
                assert spec
                steps += launch.steps(spec, schedules)
            else:
                steps += [launch] if isinstance(launch, Step) else launch.steps()
        workspace = (*self.workspace, *(_shared_workspace(spec, schedules) if spec else ()))
        copies = tuple(dict.fromkeys(self.copies))
        return Plan(results, workspace, tuple(steps), spec, copies, **others)

    def overhead(self, gpu: Gpu) -> float:
        """The seconds of the launcher's kernels, other than those that were added as Steps."""
        moved = (x.bytes_moved for x in self.launches if not isinstance(x, Gemm | Step))
        return sum(elementwise_seconds(size, gpu) for size in moved)

    def reserve(self, name: str, dtype: DType, size: int) -> str:
        self.workspace.append(Buffer.packed(name, dtype, (size,)))
        return name

    def leading_stride(self, length: int, dtype: DType) -> int:
        return padded_length(length, dtype)

    def temporary(
        self, name: str, dtype: DType, shape: Sequence[int], major: str | None, spare_rows: int = 0
    ) -> View:
        """Aligned for TMA, whose stores may spill into the padding of each row."""
        *batch, rows, columns = shape
        if major == "c":
            transposed = self.temporary(name, dtype, (*batch, columns, rows), "r", spare_rows)
            return transposed.transposed()
        padded = (*batch, rows, self.leading_stride(columns, dtype))
        name = self.reserve(name, dtype, prod(padded) + spare_rows * padded[-1])
        return View(name, dtype, tuple(shape), packed_strides(padded))

    def allocate(self, name: str, dtype: DType, shape: Sequence[int], major: str = "r") -> Matrix:
        return matrix_of(self.temporary(name, dtype, shape, major))

    def readable(self, name: str, matrix: Matrix, need: Need) -> Matrix:
        """The matrix, or a copy of it that meets the need."""
        return matrix if need.accepts(matrix) else self.copied(name, matrix, need, matrix.dtype)

    def writable(self, name: str, matrix: Matrix, need: Need) -> Matrix:
        """The matrix, or a temporary that meets the need and is then written back to it."""
        if need.accepts(matrix):
            return matrix
        self.write_backs.append(Copy(self.allocate(name, matrix.dtype, matrix.shape), matrix))
        return self.write_backs[-1].source

    def copied(self, name: str, matrix: Matrix, need: Need, dtype: DType) -> Matrix:
        # A broadcast mode is copied once, and is broadcast in the copy too.
        is_free = need.major is None and matrix.is_regular
        may_repeat = (BATCH, need.outer) if need.rows_may_repeat or is_free else (BATCH,)
        repeated = [mode for mode in may_repeat if matrix.repeats(mode)]
        source = matrix
        for mode in repeated:
            source = source.window(mode, 0, 1)
        copy = matrix_of(self.temporary(name, dtype, source.shape, need.major, need.spare_rows))
        if dtype == source.dtype:
            self.launches.append(Copy(source, copy))
        else:
            if not source.is_regular:
                gathered = self.allocate(f"{name}_gathered", source.dtype, source.shape)
                self.launches.append(Copy(source, gathered))
                source = gathered
            # A finish converts it, and is fastest along rows.
            old, new = (x.transposed() if need.major == "c" else x for x in (source, copy))
            self.launches += split(Finish(Ports({}, {"out": new}), {"product": old}, terms=1))
        self.copies.append(matrix.buffer)
        for mode in repeated:
            copy = copy.with_axis(mode, matrix.shape[mode], 0)
        return replace(copy, is_conjugate=True) if matrix.is_conjugate else copy


def _shared_workspace(spec: KernelSpec, schedules: Mapping[Workload, Schedule]) -> Iterator[Buffer]:
    """Launches run one after another, so each buffer need only suit the largest."""
    sizes = {
        (PARTIALS, "f32"): [schedule.partial_floats for schedule in schedules.values()],
        (COUNTERS, "s32"): [schedule.counter_words for schedule in schedules.values()],
        (GROUP_ARRAYS, "u8"): [
            BLOCK_ARRAY_BYTES * each.workers * spec.cluster_size + GROUP_ARRAY_BYTES * work.groups
            for work, each in schedules.items()
            if spec.ragged and spec.family == "cutlass"
        ],
    }
    for (name, dtype), of_each in sizes.items():
        if any(of_each):
            yield Buffer.packed(name, DTYPES[dtype], (max(of_each),))
