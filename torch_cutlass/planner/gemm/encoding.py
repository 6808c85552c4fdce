"""Writes the argument structs that kernels take."""

from collections.abc import Mapping, Sequence
from ctypes import Structure, addressof, sizeof
from operator import index
from typing import Any

from ...catalog import abi
from ..matrices import Matrix
from ..plan import CLEAR, Patch, Relocation, Step
from ..schedules import Schedule
from ..tracing import Symbol, value_of
from .requirements import Requirements
from .scaling import GLOBAL_SCALE, SCALE_FIELDS, Scaling


class Writer:
    """Fills in one struct, and notes the fields that each call must fill in."""

    def __init__(self, kind: Any, **fields: Any) -> None:
        self.arguments: Structure = kind(abi.Header(abi.VERSION, sizeof(kind), kind.KIND))
        self._relocations: list[Relocation] = []
        # By position, since a field may be written again.
        self._patches: dict[int, Patch] = {}
        self.set(self.arguments, **fields)

    def step(self, entry: str) -> Step:
        return Step(entry, self.arguments, tuple(self._relocations), tuple(self._patches.values()))

    def set(self, part: Structure, **fields: Any) -> None:
        """Unlike a plain assignment, this lets a trace's value change from call to call."""
        for field, value in fields.items():
            setattr(part, field, value_of(value))
            self._note(self._position(part, field), getattr(type(part), field).size, value)

    def fill(self, part: Structure, field: str, values: Sequence[int]) -> None:
        """Likewise, for the first elements of an array."""
        array = getattr(part, field)
        size = sizeof(array) // len(array)
        for i, value in enumerate(values):
            array[i] = value_of(value)
            self._note(self._position(part, field) + i * size, size, value)

    def relocate(self, part: Structure, field: str, source: str) -> None:
        self._relocations.append(Relocation(self._position(part, field), source))

    def _position(self, part: Structure, field: str) -> int:
        offset: int = getattr(type(part), field).offset
        return addressof(part) - addressof(self.arguments) + offset

    def _note(self, position: int, size: int, value: object) -> None:
        if isinstance(value, Symbol):
            self._patches[position] = Patch(position, size, value)
        else:
            self._patches.pop(position, None)

    def matrices(self, by_field: Mapping[str, Matrix], major: str = "r") -> None:
        for field, matrix in by_field.items():
            self.place(getattr(self.arguments, field), matrix, major)

    def place(self, part: Structure, matrix: Matrix, major: str = "r") -> None:
        batch, rows, columns = matrix.strides_as(major)
        offset = matrix.offset * matrix.dtype.bytes
        self.set(part, data=offset, batch_stride=batch, row_stride=rows, column_stride=columns)
        # The complex kernels read this word as csrc/kernels/sm80_complex_gemm.cuh says.
        part.dtype, part.is_conjugate = matrix.dtype.code, matrix.is_conjugate
        self.relocate(part, "data", matrix.buffer)

    def raster(self, schedule: Schedule) -> None:
        part = self.arguments.schedule
        self.set(part, workers=schedule.workers, group=schedule.swizzle, along_m=schedule.along_m)

    def scales(self, scaling: Scaling, kernel: Requirements | None = None) -> None:
        part = self.arguments.scales
        part.k_shift = index(scaling.block_k).bit_length() - 1
        part.n_shift = scaling.block_n.bit_length() - 1
        for role, matrix in scaling.matrices.items():
            if role == GLOBAL_SCALE:
                self.matrices({role: matrix})
                continue
            self.place(written := getattr(part, SCALE_FIELDS[role]), matrix)
            # Along an axis of size 1 a scale repeats, unless a kernel wants a stride of 1 there.
            _, rows, columns = matrix.strides
            self.set(written, row_stride=rows)
            if not kernel or kernel.need(role).major != "r":
                self.set(written, column_stride=columns)


def clear_step(buffer: str, words: int) -> Step:
    writer = Writer(abi.ClearArgs, count=words)
    writer.relocate(writer.arguments, "words", buffer)
    return writer.step(CLEAR)
