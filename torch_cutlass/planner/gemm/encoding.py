"""Writes the argument structs that kernels take."""

from collections.abc import Mapping
from ctypes import Structure, addressof, sizeof
from typing import Any

from ...catalog import abi
from ..matrices import Matrix
from ..plan import CLEAR, Relocation, Step
from ..schedules import Schedule
from .requirements import Requirements
from .scaling import GLOBAL_SCALE, SCALE_FIELDS, Scaling


class Writer:
    """Fills in one struct, and notes the fields that each call must fill in."""

    def __init__(self, kind: Any, **fields: Any) -> None:
        self.arguments: Structure = kind(abi.Header(abi.VERSION, sizeof(kind), kind.KIND), **fields)
        self._relocations: list[Relocation] = []

    def step(self, entry: str) -> Step:
        return Step(entry, self.arguments, tuple(self._relocations))

    def relocate(self, part: Structure, field: str, source: str) -> None:
        start = addressof(part) - addressof(self.arguments)
        self._relocations.append(Relocation(start + getattr(type(part), field).offset, source))

    def matrices(self, by_field: Mapping[str, Matrix], major: str = "r") -> None:
        for field, matrix in by_field.items():
            self.place(getattr(self.arguments, field), matrix, major)

    def place(self, part: Structure, matrix: Matrix, major: str = "r") -> None:
        part.data = matrix.offset * matrix.dtype.bytes
        part.batch_stride, part.row_stride, part.column_stride = matrix.strides_as(major)
        # The complex kernels read this word as csrc/kernels/sm80_complex_gemm.cuh says.
        part.dtype, part.is_conjugate = matrix.dtype.code, matrix.is_conjugate
        self.relocate(part, "data", matrix.buffer)

    def raster(self, schedule: Schedule) -> None:
        part = self.arguments.schedule
        part.workers, part.group = schedule.workers, schedule.swizzle
        part.along_m = schedule.along_m

    def scales(self, scaling: Scaling, kernel: Requirements | None = None) -> None:
        part = self.arguments.scales
        part.k_shift = scaling.block_k.bit_length() - 1
        part.n_shift = scaling.block_n.bit_length() - 1
        for role, matrix in scaling.matrices.items():
            if role == GLOBAL_SCALE:
                self.matrices({role: matrix})
                continue
            self.place(written := getattr(part, SCALE_FIELDS[role]), matrix)
            # Along an axis of size 1 a scale repeats, unless a kernel wants a stride of 1 there.
            _, written.row_stride, columns = matrix.strides
            if not kernel or kernel.need(role).major != "r":
                written.column_stride = columns


def clear_step(buffer: str, words: int) -> Step:
    writer = Writer(abi.ClearArgs, count=words)
    writer.relocate(writer.arguments, "words", buffer)
    return writer.step(CLEAR)
