"""The pieces in which a math warp moves matrices through its own shared memory.

The unit is a piece: 16 rows of `chunk_columns` 16-bit units. FP32 counts as twice the columns, so
a chunk of FP32 is two pieces. No warp waits for another.

A lane holds a chunk as the tensor cores give it: for each 8 columns, columns 2 * (lane % 4) and
the next, of row lane // 4 and then of the row 8 below.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Int64, cute

from ...catalog.epilogues.graph import STRIP_ROWS
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record, halves
from ..control_flow import Value
from ..groups import Window
from ..tma import Box, TensorMap, swizzled

# Barriers that each warp has for its inputs.
MAX_INPUT_SLOTS = 4


def strip_window(spec: KernelSpec) -> Window | None:
    """For the stores of a ragged M."""
    if spec.ragged != "m":
        return None
    return Window(STRIP_ROWS, stores=True, stays_inside=spec.is_blackwell)


def piece_box(columns: int) -> Box:
    return Box(columns, STRIP_ROWS)


def piece_map(
    columns: int, args: Record, matrix: Record, store: bool, window: Window | None
) -> TensorMap:
    """On the host."""
    units = Int64(halves(matrix))
    sizes = (args.n * units, args.m, args.batch)
    strides = (matrix.row_stride * units, matrix.batch_stride * units)
    if window and store:
        slid = window.map_of(matrix.data, *sizes[:2], strides[0])
        return piece_box(columns).tensor_map(*slid, store)
    return piece_box(columns).tensor_map(matrix.data, sizes, strides, store)


def byte_box(row_bytes: int) -> Box:
    """For a chunk of 8-bit values, which is half a piece, or for one of pairs."""
    return Box(row_bytes, STRIP_ROWS, unit_bytes=1)


def byte_map(
    columns: int, args: Record, matrix: Record, store: bool, element_bytes: int = 1
) -> TensorMap:
    """On the host. Wider elements are those of pairs, one for two columns of the product."""
    pair_bytes = max(2, element_bytes)
    sizes = (args.n * pair_bytes // 2, args.m, args.batch)
    strides = (matrix.row_stride * element_bytes, matrix.batch_stride * element_bytes)
    return byte_box(columns * pair_bytes // 2).tensor_map(matrix.data, sizes, strides, store)


def turned_box(columns: int) -> Box:
    """A piece, transposed."""
    return Box(STRIP_ROWS, columns)


@dataclass(frozen=True)
class Target:
    matrix: Record
    tensor_map: TensorMap


class Fragments:
    """Where this lane's values lie in a piece."""

    def __init__(self, columns: int) -> None:
        self._columns, self._row_bytes = columns, 2 * columns

    def offset(self, row: Value, byte: Value) -> Value:
        return swizzled(row * self._row_bytes + byte, self._row_bytes)

    def matrices(self) -> list[Value]:
        """For ldmatrix and stmatrix, which move 16 columns of 16-bit values."""
        lane = cute.arch.lane_idx()
        first = self.offset(lane & 15, lane & 16)
        return [first ^ (32 * index) for index in range(self._columns // 16)]

    def store_words(self, piece: Value, words: Sequence[Value]) -> None:
        for index, offset in enumerate(self.matrices()):
            ptx.store_matrices(piece + offset, words[4 * index : 4 * index + 4])

    def units(self, unit_bytes: int) -> list[Value]:
        """In a `byte_box`, where each pair of columns takes so many bytes."""
        lane, row_bytes = cute.arch.lane_idx(), self._columns * unit_bytes // 2
        return [
            swizzled(
                ((lane >> 2) + below) * row_bytes + (first + (lane & 3)) * unit_bytes, row_bytes
            )
            for first in range(0, self._columns // 2, 4)
            for below in (0, 8)
        ]

    def pairs(self) -> list[Value]:
        """For FP32."""
        lane = cute.arch.lane_idx()
        first = self.offset(lane >> 2, (lane & 3) * 8)
        return [
            (first ^ (32 * index)) + below * self._row_bytes
            for index in range(self._columns // 16)
            for below in (0, 8)
        ]
