"""How a math warp moves results out, and epilogue inputs in, through its own shared memory.

The unit is a piece: 16 rows of `chunk_columns` 16-bit units. FP32 counts as twice the columns, so
a chunk of FP32 is two pieces. No warp waits for another.

A lane holds a chunk as the tensor cores give it: for each 8 columns, columns 2 * (lane % 4) and
the next, of row lane // 4 and then of the row 8 below.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Int32, Int64, cute

from ...catalog.operations import STRIP_ROWS
from ...catalog.geometry import WARP_THREADS, Geometry, geometry
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record, halves
from ..control_flow import Value, Variable, branches, loop, when
from ..groups import Window
from ..tma import Box, Coordinates, TensorMap, swizzled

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


def byte_box(columns: int) -> Box:
    """A chunk of 8-bit results: half a piece."""
    return Box(columns, STRIP_ROWS, unit_bytes=1)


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

    def pairs(self) -> list[Value]:
        """For FP32."""
        lane = cute.arch.lane_idx()
        first = self.offset(lane >> 2, (lane & 3) * 8)
        return [
            (first ^ (32 * index)) + below * self._row_bytes
            for index in range(self._columns // 16)
            for below in (0, 8)
        ]


class Outbox:
    """Two buffers that take turns on the way to global memory."""

    def __init__(
        self, spec: KernelSpec, args: Record, address: Value, halved: Value, is_aligned: Value
    ) -> None:
        """If `halved`, an Inbox has the upper half of the warp's memory."""
        shape, self._window = geometry(spec), strip_window(spec)
        self._shape, self._args, self._address, self._halved = shape, args, address, halved
        self._box, self._fragments = piece_box(shape.chunk_columns), Fragments(shape.chunk_columns)
        self._is_aligned, self._turn = is_aligned, Variable()

    def send_words(self, target: Target, at: Coordinates, words: Sequence[Value]) -> None:
        piece = self._free_buffer()
        self._fragments.store_words(piece, words)
        self._send(target, at, piece, 1)

    def send_floats(self, target: Target, at: Coordinates, values: Sequence[Value]) -> None:
        column, row, batch = at
        remaining = iter(values)
        for half in range(2):
            piece = self._free_buffer()
            for offset in self._fragments.pairs():
                ptx.store_vector("shared", piece + offset, [next(remaining), next(remaining)])
            self._send(
                target, (2 * column + half * self._shape.chunk_columns, row, batch), piece, 2
            )

    def send_turned(self, target: TensorMap, at: Coordinates, words: Sequence[Value]) -> None:
        """To the mirror image of `at`, by TMA."""
        (column, row, batch), lane, piece = at, cute.arch.lane_idx(), self._free_buffer()
        # Of four 8 x 8 matrices, the second lies below the first and the third beside it.
        first = swizzled(((lane & 7) + (lane >> 4) * 8) * 32 + (lane & 8) * 2, 32)
        for index in range(0, len(words), 4):
            ptx.store_matrices(piece + first + 128 * index, words[index : index + 4], turned=True)
        ptx.hand_to_tma()
        turned_box(self._shape.chunk_columns).store(target, (row, column, batch), piece)
        cute.arch.cp_async_bulk_commit_group()

    def send_bytes(self, target: TensorMap, at: Coordinates, pairs: Sequence[Value]) -> None:
        """Each word holds two values. Only TMA stores these."""
        width, lane, piece = self._shape.chunk_columns, cute.arch.lane_idx(), self._free_buffer()
        for index, pair in enumerate(pairs):
            row, column = (lane >> 2) + index % 2 * 8, index // 2 * 8 + (lane & 3) * 2
            ptx.store("shared", piece + swizzled(row * width + column, width), pair, 16)
        ptx.hand_to_tma()
        byte_box(width).store(target, at, piece)
        cute.arch.cp_async_bulk_commit_group()

    def send_strip(
        self, wide: TensorMap, narrow: TensorMap, at: Coordinates, words: Sequence[Value]
    ) -> None:
        """A whole strip by TMA, with as few instructions between its stores as can be."""
        shape, (column, row, batch) = self._shape, at
        room = shape.staging_bytes // 2 // (2 * STRIP_ROWS)
        for start in range(0, shape.out_columns, room):
            stop = min(start + room, shape.out_columns)
            middle = stop - (stop - start) % shape.wide_columns
            pieces = [
                (i, shape.wide_columns, wide) for i in range(start, middle, shape.wide_columns)
            ]
            pieces += [
                (i, shape.chunk_columns, narrow) for i in range(middle, stop, shape.chunk_columns)
            ]
            buffer = self._free_buffer() - 2 * STRIP_ROWS * start
            for first, width, _ in pieces:
                Fragments(width).store_words(buffer + 2 * STRIP_ROWS * first, words[first // 4 :])
            ptx.hand_to_tma()
            for first, width, tensor_map in pieces:
                piece = buffer + 2 * STRIP_ROWS * first
                piece_box(width).store(tensor_map, (column + first, row, batch), piece)
            cute.arch.cp_async_bulk_commit_group()

    def close(self) -> None:
        ptx.wait_for_stores(0)

    def _free_buffer(self) -> Value:
        shape = self._shape
        ptx.wait_for_stores(1)
        halved_pitch = shape.staging_bytes // 4
        if halved_pitch < shape.piece_bytes:
            halved_pitch = 0
            ptx.wait_for_stores(0, only_if=self._halved)
        cute.arch.sync_warp()
        self._turn.value ^= ptx.select(self._halved, Int32(halved_pitch), shape.staging_bytes // 2)
        return self._address + self._turn.value

    def _send(self, target: Target, at: Coordinates, piece: Value, units: int) -> None:
        by_tma, place, end = self._is_aligned, at, self._args.m
        if self._window and self._window.stays_inside:
            column, missing, slide = at
            by_tma, place, end = slide >= 0, (column, missing + slide, 0), slide + STRIP_ROWS
        aligned, unaligned = branches(by_tma)
        with aligned:
            ptx.hand_to_tma()
            self._box.store(target.tensor_map, at, piece)
            cute.arch.cp_async_bulk_commit_group()
        with unaligned:
            cute.arch.sync_warp()
            self._store_by_lanes(target.matrix, place, end, piece, units)

    def _store_by_lanes(
        self, matrix: Record, at: Coordinates, end: Value, piece: Value, units: int
    ) -> None:
        """Neighbouring lanes store neighbouring units of the rows before `end`, aligned or not."""
        width, lane = self._shape.chunk_columns, cute.arch.lane_idx()
        first_column, first_row, batch = at
        column, row = lane & (width - 1), lane >> (width.bit_length() - 1)
        rows_at_once = WARP_THREADS // width
        inside = Int64(first_column + column) < self._args.n * units
        rows = ptx.select(inside, Int32(end) - first_row - row, 0)
        start = Int64(batch) * matrix.batch_stride + Int64(first_row + row) * matrix.row_stride
        address = Variable(matrix.data + 2 * (start * units + Int64(first_column + column)), Int64)
        with loop(0, STRIP_ROWS, 4 * rows_at_once) as top:
            below = [top + index * rows_at_once for index in range(4)]
            offsets = [self._fragments.offset(row + down, 2 * column) for down in below]
            loaded = [ptx.load("shared", piece + offset, 16) for offset in offsets]
            for down, unit in zip(below, loaded, strict=True):
                ptx.store("global", address.value, unit, 16, only_if=down < rows)
                address.value += matrix.row_stride * (2 * units * rows_at_once)


class Inbox:
    """A ring of pieces on their way in, in the upper half of the warp's memory.

    `visit(index, action)` calls `action(tensor_map, coordinates)` for a tile's piece of that index.
    """

    def __init__(
        self,
        shape: Geometry,
        address: Value,
        barriers: Value,
        pieces: Value,
        visit: Callable[[Value, Callable[[TensorMap, Coordinates], None]], None],
    ) -> None:
        self._shape, self._barriers, self._pieces, self._visit = shape, barriers, pieces, visit
        self._slots = min(MAX_INPUT_SLOTS, shape.staging_slots // 2)
        self._address = address + shape.staging_bytes // 2
        self._box, self._fragments = piece_box(shape.chunk_columns), Fragments(shape.chunk_columns)
        self._taken = Variable()

    def open(self) -> None:
        """Start on a tile: fill the ring, and bring the other pieces into L2."""
        with loop(0, self._pieces) as index:
            in_ring, later = branches(index < self._slots)
            with in_ring:
                self._request(index, self._taken.value + index)
            with later:
                self._visit(index, self._box.prefetch)

    def take_words(self, index: Value) -> list[Value]:
        piece = self._arrived()
        words = [
            w for offset in self._fragments.matrices() for w in ptx.load_matrices(piece + offset)
        ]
        self._refill(index)
        return words

    def take_floats(self, index: Value) -> list[Value]:
        piece = self._arrived()
        values = [
            v for at in self._fragments.pairs() for v in ptx.load_floats("shared", piece + at, 2)
        ]
        self._refill(index)
        return values

    def _slot(self, count: Value) -> tuple[Value, Value]:
        slot = count & (self._slots - 1)
        return self._address + slot * self._shape.piece_bytes, self._barriers + 8 * slot

    def _request(self, index: Value, count: Value) -> None:
        piece, barrier = self._slot(count)
        ptx.expect_bytes(barrier, self._shape.piece_bytes)
        self._visit(index, lambda source, at: self._box.load(source, at, piece, barrier))

    def _arrived(self) -> Value:
        piece, barrier = self._slot(self._taken.value)
        ptx.wait(barrier, (self._taken.value >> (self._slots.bit_length() - 1)) & 1)
        return piece

    def _refill(self, index: Value) -> None:
        ptx.hand_to_tma()
        with when(index + self._slots < self._pieces):
            self._request(index + self._slots, self._taken.value)
        self._taken.value += 1
