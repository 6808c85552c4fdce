"""A math warp's results on their way from its shared memory to global memory."""

from collections.abc import Sequence

from cutlass import Int32, Int64, cute

from ...catalog.epilogues.graph import STRIP_ROWS
from ...catalog.geometry import WARP_THREADS, geometry
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record
from ..control_flow import Value, Variable, branches, loop
from ..tma import Coordinates, TensorMap, swizzled
from .staging import Fragments, Target, byte_box, piece_box, strip_window, turned_box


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

    def send_units(
        self, target: TensorMap, at: Coordinates, words: Sequence[Value], bits: int
    ) -> None:
        """The low `bits` of each word, which stands for a pair of columns. By TMA alone."""
        (column, row, batch), scale, piece = at, bits // 16, self._free_buffer()
        for offset, word in zip(self._fragments.units(bits // 8), words, strict=True):
            ptx.store("shared", piece + offset, word, bits)
        ptx.hand_to_tma()
        byte_box(self._shape.chunk_columns * scale).store(
            target, (column * scale, row, batch), piece
        )
        cute.arch.cp_async_bulk_commit_group()

    def send_strip(
        self, wide: TensorMap, chunk: TensorMap, at: Coordinates, words: Sequence[Value]
    ) -> None:
        """A whole strip by TMA, with as few instructions between its stores as can be."""
        shape, (column, row, batch) = self._shape, at
        room = shape.staging_bytes // 2 // (2 * STRIP_ROWS)
        # A store that starts off a cache line is slow, so there both buffers act as one.
        is_joined = room % shape.wide_columns > 0
        room *= 1 + is_joined
        for start in range(0, shape.out_columns, room):
            stop = min(start + room, shape.out_columns)
            middle = stop - (stop - start) % shape.wide_columns
            pieces = [
                (i, shape.wide_columns, wide) for i in range(start, middle, shape.wide_columns)
            ]
            pieces += [
                (i, shape.chunk_columns, chunk) for i in range(middle, stop, shape.chunk_columns)
            ]
            buffer = self._free_buffers() if is_joined else self._free_buffer()
            buffer -= 2 * STRIP_ROWS * start
            for first, width, _ in pieces:
                Fragments(width).store_words(buffer + 2 * STRIP_ROWS * first, words[first // 4 :])
            ptx.hand_to_tma()
            for first, width, tensor_map in pieces:
                piece = buffer + 2 * STRIP_ROWS * first
                piece_box(width).store(tensor_map, (column + first, row, batch), piece)
            for _ in range(1 + is_joined):
                cute.arch.cp_async_bulk_commit_group()

    def close(self) -> None:
        ptx.wait_for_stores(0)

    def _free_buffers(self) -> Value:
        """Both, which count as two turns."""
        ptx.wait_for_stores(0)
        cute.arch.sync_warp()
        return self._address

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
            # Each turn is one group, even an empty one: that is how `_free_buffer` counts them.
            cute.arch.cp_async_bulk_commit_group()

    def _store_by_lanes(
        self, matrix: Record, at: Coordinates, end: Value, piece: Value, units: int
    ) -> None:
        """Neighbouring lanes store neighbouring units of the rows before `end`, aligned or not."""
        width, lane = min(self._shape.chunk_columns, WARP_THREADS), cute.arch.lane_idx()
        first_column, first_row, batch = at
        row, rows_at_once = lane >> (width.bit_length() - 1), WARP_THREADS // width
        start = Int64(batch) * matrix.batch_stride + Int64(first_row + row) * matrix.row_stride
        for left in range(0, self._shape.chunk_columns, width):
            column = left + (lane & (width - 1))
            inside = Int64(first_column + column) < self._args.n * units
            rows = ptx.select(inside, Int32(end) - first_row - row, 0)
            first = matrix.data + 2 * (start * units + Int64(first_column + column))
            address = Variable(first, Int64)
            with loop(0, STRIP_ROWS, 4 * rows_at_once) as top:
                below = [top + index * rows_at_once for index in range(4)]
                offsets = [self._fragments.offset(row + down, 2 * column) for down in below]
                loaded = [ptx.load("shared", piece + offset, 16) for offset in offsets]
                for down, unit in zip(below, loaded, strict=True):
                    ptx.store("global", address.value, unit, 16, only_if=down < rows)
                    address.value += matrix.row_stride * (2 * units * rows_at_once)
