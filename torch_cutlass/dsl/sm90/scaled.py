"""Consumers of 8-bit operands. They leave scaled FP32 sums, so the epilogue is that of `gemm`."""

from collections.abc import Sequence
from functools import cache, reduce
from itertools import product, starmap
from typing import NamedTuple

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from ...catalog.geometry import WGMMA_ROWS, scale_tiles
from ...catalog.narrow import SCALE_BLOCK
from .. import ptx
from ..arguments import Record
from ..flow import Registers, Value, branches
from .mainloop import Consumer, Pipeline
from .operands import MMA_K_BYTES
from .scales import scale_offset

BLOCK_SLICES = SCALE_BLOCK // MMA_K_BYTES


class Factors:
    """What one block of K multiplies a thread's sums by. Each is loaded and computed once.

    `rows` is the address of the scale of its first row. Those of the columns lie `pitch` apart.
    """

    def __init__(self, rows: Value, columns: Value, pitch: int) -> None:
        self._pitch = pitch
        self._of_row = cache(lambda row: _load(rows + 4 * row)[0])
        if pitch == 1:
            pair = columns + 8 * (cute.arch.lane_idx() & 3)
            self._of_columns = cache(lambda start: _load(pair + 4 * start, 2))
        else:
            self._of_columns = cache(lambda start: _load(columns + 4 * start))
        self._product = cache(lambda *place: ptx.multiply(*self._scales(*place)))

    def preload(self, row: int, column: int, width: int) -> None:
        for below in (0, 8):
            self._of_row(row + below)
        for start in range(column, column + width, 8):
            self._of_columns(start // self._pitch)

    def of(self, row: int, column: int, index: int) -> Value:
        """For a sum of the piece that starts at this row and column."""
        return self._product(*self._place(row, column, index))

    def apply(self, value: Value, row: int, column: int, index: int) -> Value:
        if self._pitch > 1:
            return ptx.multiply(value, self.of(row, column, index))
        # The assembler would compute all products of scales first, and spill them.
        return reduce(ptx.multiply, self._scales(*self._place(row, column, index)), value)

    def _place(self, row: int, column: int, index: int) -> tuple[int, int, int]:
        start = (column + index // 4 * 8) // self._pitch
        return row + index % 4 // 2 * 8, start, index % 2 * (self._pitch == 1)

    def _scales(self, row: int, start: int, odd: int) -> tuple[Value, Value]:
        return self._of_row(row), self._of_columns(start)[odd]


class ScaledConsumer(Consumer):
    """The sums stay in the tensor cores, and are scaled in the end."""

    def __init__(self, pipeline: Pipeline, args: Record, first_row: Value) -> None:
        super().__init__(pipeline, args, first_row)
        shape, is_integer = self._shape, pipeline.spec.operand.is_integer
        if is_integer or shape.promoted_columns:
            count = shape.sum_registers - shape.accumulators or shape.accumulators
            self._sums = Registers(Int32 if is_integer else Float32, count)
        self._scale_names = ("a", "b")[:: self._order]
        self._row_offset = ptx.pinned(4 * self._lane_row())

    def finish(self) -> None:
        warpgroup.wait_group(0)
        self._scale(self._sums)
        self._release_previous()

    def _scale(self, sums: Registers) -> None:
        """By scales that came with the last step."""
        shape, scales = self._shape, self._args.scales
        self.accumulators.write([Float32(value) for value in sums.read()])
        stride = (scales.b.column_stride, scales.a.row_stride)[self._order < 0]
        for arm, pitch in zip(branches(stride == 0), (shape.mma_columns, 1), strict=True):
            with arm:
                factors = self._factors(self._cursor.previous, 0, pitch)
                for column, row in product(range(0, shape.mma_columns, 8), self._strips):
                    first = self._index(row, column)
                    values = enumerate(self.accumulators.read(first, 4))
                    scaled = [factors.apply(x, row, column, index) for index, x in values]
                    self.accumulators.write(scaled, first)

    @property
    def _strips(self) -> range:
        return range(0, self._shape.mma_rows, WGMMA_ROWS)

    def _index(self, row: int, column: int) -> int:
        """Of the first accumulator of a piece."""
        return (row // WGMMA_ROWS * self._shape.mma_columns + column) // 2

    def _factors(self, stage: Value, block: int, pitch: int) -> Factors:
        spec, scales = self._pipeline.spec, self._pipeline.scales(stage)
        rows, columns = (scales + scale_offset(spec, name, block) for name in self._scale_names)
        return Factors(rows + self._row_offset, columns, pitch)


class Piece(NamedTuple):
    """64 rows by `promoted_columns`, over one of a stage's blocks of K."""

    block: int
    row: int
    column: int


class PromotingConsumer(ScaledConsumer):
    """Adds up the sums of each block of K in FP32, and scales them if the kernel has blocks.

    A warp group waits for each piece, while the others keep the tensor cores busy. To keep that
    gap short, a step leaves its last piece running, and the next step promotes it.
    """

    def start(self) -> None:
        self._await_stage()
        self.accumulators.write([0.0] * len(self.accumulators))
        self._multiply_pieces()

    def step(self) -> None:
        self._await_stage()
        factors = self._await_piece(self._pieces[-1], self._cursor.previous)
        self._release_previous()
        self._promote(self._pieces[-1], factors)
        self._multiply_pieces()

    def finish(self) -> None:
        last = self._pieces[-1]
        self._promote(last, self._await_piece(last, self._cursor.previous))
        if not self._pipeline.spec.scale_block:
            self._scale(self.accumulators)
        self._release_previous()

    @property
    def _pieces(self) -> list[Piece]:
        shape = self._shape
        blocks = range(self._pipeline.spec.tile[2] // SCALE_BLOCK)
        columns = range(0, shape.mma_columns, shape.promoted_columns)
        return list(starmap(Piece, product(blocks, self._strips, columns)))

    def _multiply_pieces(self) -> None:
        wgmma = self._wgmma(self._shape.promoted_columns)
        for before, (block, row, column) in zip([None, *self._pieces], self._pieces, strict=False):
            if before:
                if self._pipeline.spec.scale_block:
                    # This returns at once. Without it the assembler moves the loads of the scales
                    # between a piece's instructions, where they stall the tensor cores.
                    self._await_stage()
                self._promote(before, self._await_piece(before, self._cursor.stage.value))
            operands = wgmma.rows(self._first_row + row, WGMMA_ROWS), wgmma.columns(column)
            k_slices = range(block * BLOCK_SLICES, (block + 1) * BLOCK_SLICES)
            wgmma.issue(self._sums, *operands, accumulate=False, k_slices=k_slices)
        self._cursor.advance()

    def _await_piece(self, piece: Piece, stage: Value) -> Factors | None:
        factors = None
        if self._pipeline.spec.scale_block:
            pitch = scale_tiles(self._pipeline.spec)[self._scale_names[1]].pitch
            factors = self._factors(stage, piece.block, pitch)
            factors.preload(piece.row, piece.column, self._shape.promoted_columns)
        warpgroup.wait_group(0)
        return factors

    def _promote(self, piece: Piece, factors: Factors | None) -> None:
        first = self._index(piece.row, piece.column)
        totals = self.accumulators.read(first, len(self._sums))
        for index, value in enumerate(map(Float32, self._sums.read())):
            if factors:
                factor = factors.of(piece.row, piece.column, index)
                totals[index] = ptx.fma(value, factor, totals[index])
            else:
                totals[index] = ptx.add(value, totals[index])
        self.accumulators.write(totals, first)


def _load(address: Value, count: int = 1) -> Sequence[Value]:
    if count > 1:
        return ptx.load_floats("shared", address, count)
    return [ptx.as_float(ptx.load("shared", address))]
