"""An epilogue's inputs: matrices through shared memory, and vectors straight into registers."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from cutlass import Int32, Int64, cute

from ...catalog.dtypes import DTYPES
from ...catalog.epilogues.graph import INDEX_TYPES, RESULT, ROW, STRIP_ROWS, Input
from ...catalog.geometry import WARP_THREADS, WGMMA_ROWS, Geometry, geometry
from .. import ptx
from ..arguments import address_of, is_present, is_wide
from ..barriers import Mbarrier, Mbarriers
from ..control_flow import Registers, Value, Variable, branches, loop, when
from ..scheduler import ceil_div
from ..tma import Box, Coordinates, TensorMap, address_of_map
from .lowering import Lowering, Source, source
from .staging import MAX_INPUT_SLOTS, Fragments

Action: TypeAlias = Callable[[Box, TensorMap, Coordinates], None]


def element_words(port: Input) -> int:
    return 2 if port.dtype == "s64" else 1


def load_elements(
    lowering: Lowering, port: Input, places: Sequence[tuple[Coordinates, Value]], into: Registers
) -> None:
    """The words of the element at each place, or zeros unless its condition holds.

    Nothing looks at them yet, so the loads do not stall.
    """
    matrix = lowering.matrix(port.name)
    present, absent = branches(is_present(matrix) if port.is_optional else True)
    with present:
        for dtype in lowering.dtypes(port):
            # Beside 8-bit results, a bias is FP32.
            bits = 16 if port.dtype == RESULT and dtype != "f32" else DTYPES[dtype].bits
            words = [
                ptx.load("global", address + byte, min(bits, 32), only_if=exists)
                for (column, row, batch), exists in places
                for address in [address_of(matrix, batch, row, column, bits)]
                for byte in range(0, bits // 8, 4)
            ]
            into.write(words)
    with absent:
        into.write([0] * len(into))


def element(lowering: Lowering, port: Input, words: Sequence[Value]) -> Value:
    """From its words: FP32, or an integer."""
    if port.dtype == "s64":
        return (Int64(words[1]) << 32) | (Int64(words[0]) & 0xFFFFFFFF)
    if port.dtype in INDEX_TYPES:
        return words[0]
    if port.dtype == RESULT:
        return ptx.widen(lowering.spec.dtype_out, words[0], is_wide(lowering.matrix(port.name)))
    dtype = lowering.dtype_of(port)
    return ptx.as_float(words[0]) if dtype == "f32" else ptx.unpack(dtype, words)[0]


def element_source(port: Input, elements: Sequence[Value]) -> Source:
    return source(port.dtype if port.dtype in INDEX_TYPES else "f32", elements)


class Vector:
    """A warp's share of a row or column vector. Lane l holds its elements l, l + 32, and so on.

    A column vector counts through the warp's rows: 16 of each 64.
    """

    def __init__(self, lowering: Lowering, port: Input) -> None:
        shape, self._lowering, self._port = geometry(lowering.spec), lowering, port
        self._length = shape.out_columns
        if port.kind != ROW:
            self._length = shape.mma_rows // WGMMA_ROWS * STRIP_ROWS
        self._width = element_words(port)
        self._words = Registers(Int32, ceil_div(self._length, WARP_THREADS) * self._width)

    def load(self, column: Value, row: Value, batch: Value) -> None:
        args, lane = self._lowering.args, cute.arch.lane_idx()
        places: list[tuple[Coordinates, Value]] = []
        for first in range(0, self._length, WARP_THREADS):
            if self._port.kind == ROW:
                own = Int64(column + lane + first)
                places.append(((own, 0, batch), own < args.n))
            else:
                own = Int64(row + (lane + first) // STRIP_ROWS * WGMMA_ROWS + (lane & 15))
                places.append(((0, own, batch), own < args.m))
        load_elements(self._lowering, self._port, places, self._words)

    def read(self, first: Value, offsets: Sequence[Value]) -> list[Value]:
        """Each lane's elements `first + offset`, which all lie in one run of 32."""
        runs = [self._words.read(i, self._width) for i in range(0, len(self._words), self._width)]
        if isinstance(first, int):
            words = runs[first // WARP_THREADS]
        else:
            words = runs[0]
            for index, run in enumerate(runs[1:], 1):
                is_here = first >= index * WARP_THREADS
                words = [ptx.select(is_here, *pair) for pair in zip(run, words, strict=True)]
        lanes = [(first & (WARP_THREADS - 1)) + offset for offset in offsets]
        if self._width > 1:
            taken = ([cute.arch.shuffle_sync(word, lane) for word in words] for lane in lanes)
            return [element(self._lowering, self._port, each) for each in taken]
        own = element(self._lowering, self._port, words)
        return [cute.arch.shuffle_sync(own, lane) for lane in lanes]


class Inbox:
    """A ring of pieces on their way in, in the upper half of the warp's memory.

    `visit(index, action)` calls `action` with the box, map and place of that piece of a tile.
    """

    def __init__(
        self,
        shape: Geometry,
        address: Value,
        barriers: Mbarriers,
        pieces: Value,
        visit: Callable[[Value, Action], None],
        bytes_of: Callable[[Value], Value],
    ) -> None:
        self._shape, self._barriers, self._pieces, self._visit = shape, barriers, pieces, visit
        self._bytes_of = bytes_of
        self._slots = min(MAX_INPUT_SLOTS, 1 << (shape.staging_slots // 4).bit_length())
        self._address = address + shape.staging_bytes // 2
        self._fragments = Fragments(shape.chunk_columns)
        self._taken = Variable()

    def open(self) -> None:
        """Start on a tile: fill the ring, and bring the other pieces into L2."""
        with loop(0, self._pieces) as index:
            in_ring, later = branches(index < self._slots)
            with in_ring:
                self._request(index, self._taken.value + index)
            with later:
                self._visit(index, Box.prefetch)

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

    def take_bytes(self, index: Value) -> list[Value]:
        piece = self._arrived()
        pairs = [ptx.load("shared", piece + offset, 16) for offset in self._fragments.units(2)]
        self._refill(index)
        return [byte for pair in pairs for byte in (pair & 255, pair >> 8)]

    def _slot(self, count: Value) -> tuple[Value, Mbarrier]:
        slot = count & (self._slots - 1)
        return self._address + slot * self._shape.piece_bytes, self._barriers[slot]

    def _request(self, index: Value, count: Value) -> None:
        piece, barrier = self._slot(count)
        barrier.arrive_and_expect(self._bytes_of(index))
        self._visit(index, lambda box, x, at: box.load(address_of_map(x), at, piece, barrier))

    def _arrived(self) -> Value:
        piece, barrier = self._slot(self._taken.value)
        barrier.wait((self._taken.value >> (self._slots.bit_length() - 1)) & 1)
        return piece

    def _refill(self, index: Value) -> None:
        ptx.hand_to_tma()
        with when(index + self._slots < self._pieces):
            self._request(index + self._slots, self._taken.value)
        self._taken.value += 1
