"""Consumers of 8-bit operands. They leave scaled FP32 sums, so the epilogue is that of `gemm`."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from ...catalog.geometry import WGMMA_ROWS, scale_tiles
from ...catalog.narrow import SCALE_BLOCK
from .. import ptx
from ..arguments import Record
from ..flow import Registers, Value
from .mainloop import Consumer, Pipeline
from .operands import MMA_K_BYTES
from .scales import scale_offset

BLOCK_SLICES = SCALE_BLOCK // MMA_K_BYTES
# Columns that are scaled at once where all of them would not fit in registers.
SCALED_COLUMNS = 8


class ScaledConsumer(Consumer):
    """The sums stay in the tensor cores, and are scaled in the end."""

    def __init__(self, pipeline: Pipeline, args: Record, first_row: Value) -> None:
        super().__init__(pipeline, args, first_row)
        shape, is_integer = self._shape, pipeline.spec.operand.is_integer
        if is_integer or shape.promoted_columns:
            count = shape.sum_registers - shape.accumulators or shape.accumulators
            self._sums = Registers(Int32 if is_integer else Float32, count)

    def finish(self) -> None:
        warpgroup.wait_group(0)
        self._scale(self._sums)
        self._release_previous()

    def _scale(self, sums: Registers) -> None:
        shape = self._shape
        for column in range(0, shape.mma_columns, SCALED_COLUMNS):
            for row in range(0, shape.mma_rows, WGMMA_ROWS):
                factor = self._factors(self._cursor.previous, 0, row, column, SCALED_COLUMNS)
                first = self._index(row, column)
                values = enumerate(map(Float32, sums.read(first, SCALED_COLUMNS // 2)))
                self.accumulators.write([ptx.multiply(x, factor(i)) for i, x in values], first)

    def _index(self, row: int, column: int) -> int:
        """Of the first accumulator of a piece."""
        return (row // WGMMA_ROWS * self._shape.mma_columns + column) // 2

    def _factors(
        self, stage: Value, block: int, row: int, column: int, width: int
    ) -> Callable[[int], Value]:
        """Loads the scales of a piece of 64 rows now. Returns the factor of each of its sums."""
        spec, scales = self._pipeline.spec, self._pipeline.scales(stage)
        names = ("a", "b")[:: self._order]
        row_pitch, pitch = (scale_tiles(spec)[name].pitch for name in names)
        rows, columns = (scales + scale_offset(spec, name, block) for name in names)
        lane_rows = (self._lane_row() + row + below for below in (0, 8))
        of_rows = [_load(rows + 4 * (r >> (row_pitch.bit_length() - 1)))[0] for r in lane_rows]

        @cache
        def load_columns(start: int) -> Sequence[Value]:
            if pitch > 1:
                return _load(columns + 4 * start)
            return _load(columns + 4 * start + 8 * (cute.arch.lane_idx() & 3), 2)

        @cache
        def multiply(below: int, start: int, odd: int) -> Value:
            return ptx.multiply(of_rows[below], load_columns(start)[odd])

        def factor(index: int) -> Value:
            start = (column + index // 4 * 8) // pitch
            return multiply(index % 4 // 2, start, index % 2 * (pitch == 1))

        for start in range(column, column + width, 8):
            load_columns(start // pitch)
        return factor


class PromotingConsumer(ScaledConsumer):
    """Adds up the sums of each block of K in FP32, and scales them if the kernel has blocks.

    A warp group waits for each piece that it multiplies. The others keep the tensor cores busy.
    """

    def step(self) -> None:
        self._release_previous()
        self._multiply(accumulate=True)
        self._cursor.advance()

    def finish(self) -> None:
        if not self._pipeline.spec.scale_block:
            self._scale(self.accumulators)
        self._release_previous()

    def _multiply(self, accumulate: bool) -> None:
        spec, shape, width = self._pipeline.spec, self._shape, self._shape.promoted_columns
        wgmma = self._wgmma(width)
        self._await_stage()
        for block, row, column in product(
            range(spec.tile[2] // SCALE_BLOCK),
            range(0, shape.mma_rows, WGMMA_ROWS),
            range(0, shape.mma_columns, width),
        ):
            operands = wgmma.rows(self._first_row + row, WGMMA_ROWS), wgmma.columns(column)
            k_slices = range(block * BLOCK_SLICES, (block + 1) * BLOCK_SLICES)
            wgmma.issue(self._sums, *operands, accumulate=False, k_slices=k_slices)
            factor = None
            if spec.scale_block:
                factor = self._factors(self._cursor.stage.value, block, row, column, width)
            warpgroup.wait_group(0)
            self._promote(self._index(row, column), factor, accumulate or block > 0)

    def _promote(self, first: int, factor: Callable[[int], Value] | None, accumulate: bool) -> None:
        for index, value in enumerate(map(Float32, self._sums.read())):
            total = self.accumulators.read(first + index, 1)[0] if accumulate else -0.0
            total = ptx.fma(value, factor(index), total) if factor else ptx.add(value, total)
            self.accumulators.write([total], first + index)


def _load(address: Value, count: int = 1) -> Sequence[Value]:
    if count > 1:
        return ptx.load_floats("shared", address, count)
    return [ptx.as_float(ptx.load("shared", address))]
