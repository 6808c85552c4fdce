"""Consumers of 8-bit operands. They leave scaled FP32 sums, so the epilogue is that of `gemm`."""

from itertools import product, starmap
from typing import NamedTuple

from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from ...catalog.geometry import GROUP_THREADS, MAX_STAGES, WGMMA_ROWS, scale_slack, scale_table
from ...catalog.quantized import BLOCKWISE, SCALE_BLOCK
from .. import ptx
from ..arguments import Record
from ..barriers import NamedBarrier
from ..control_flow import Registers, Value, Variable, branches, when
from ..operands import MMA_K_BYTES
from ..pipeline import Pipeline
from ..scales import scale_offset, table_offset
from .factors import Factors, column_runs, held_columns, single_columns
from .mainloop import Consumer

BLOCK_SLICES = SCALE_BLOCK // MMA_K_BYTES
# The named barriers on which two warp groups wait for their turn.
TURN_BARRIERS = 2


class ScaledConsumer(Consumer):
    """The sums stay in the tensor cores, and are scaled in the end."""

    def __init__(self, pipeline: Pipeline, args: Record, first_row: Value) -> None:
        super().__init__(pipeline, args, first_row)
        shape, is_integer = self._shape, pipeline.spec.operand.is_integer
        if is_integer or shape.promoted_columns:
            count = shape.sum_registers - shape.accumulators or shape.accumulators
            self._sums = Registers(Int32 if is_integer else Float32, count)
        self._row_scales, self._column_scales = ("a", "b")[:: self._order]
        self._row_offset = Variable(ptx.pinned(4 * self._lane_row()))
        self._strips = range(0, shape.mma_rows, WGMMA_ROWS)

    def turn_to_group(self, first_row: Value) -> None:
        skipped = first_row & (scale_slack(self._pipeline.spec) - 1)
        self._row_offset.value = ptx.pinned(4 * (self._lane_row() + skipped))

    def finish(self) -> None:
        super().finish()
        self.accumulators.write([Float32(value) for value in self._sums.read()])
        self._scale()

    def _scale(self) -> None:
        """Takes the step that brings the scales."""
        width, scales, stage = self._shape.mma_columns, self._args.scales, self._cursor.stage.value
        self._await_stage()
        rows = self._scales(stage, self._row_scales) + self._row_offset.value
        columns = self._scales(stage, self._column_scales)
        stride = (scales.b.column_stride, scales.a.row_stride)[self._order < 0]
        kinds = column_runs(columns, width), single_columns(columns)
        for arm, kind in zip(branches(stride == 0), kinds, strict=True):
            with arm:
                factors = Factors(rows, kind)
                for column, row in product(range(0, width, 8), self._strips):
                    first = self._index(row, column)
                    values = enumerate(self.accumulators.read(first, 4))
                    scaled = [factors.apply(x, row, column, index) for index, x in values]
                    self.accumulators.write(scaled, first)
        self._cursor.advance()
        # The scales lie where a tile goes next, which any block of the cluster may load.
        ptx.hand_to_tma()
        self._release_previous()

    def _index(self, row: int, column: int) -> int:
        """Of the first accumulator of a piece."""
        return (row // WGMMA_ROWS * self._shape.mma_columns + column) // 2

    def _scales(self, stage: Value, name: str, block: int = 0) -> Value:
        return self._pipeline.scales(stage) + scale_offset(self._pipeline.spec, name, block)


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

    def __init__(self, pipeline: Pipeline, args: Record, first_row: Value) -> None:
        super().__init__(pipeline, args, first_row)
        spec, shape = pipeline.spec, self._shape
        blocks = range(spec.tile[2] // SCALE_BLOCK)
        columns = range(0, shape.mma_columns, shape.promoted_columns)
        self._pieces = list(starmap(Piece, product(blocks, self._strips, columns)))
        self._held_scales = Registers(Float32, shape.mma_columns // 4)
        # Groups whose instructions interleave promote together. Turns pay only in this mode.
        self._takes_turns = (
            spec.scale_block == BLOCKWISE
            and spec.schedule == "cooperative"
            and shape.math_groups == 2
        )
        self._group = first_row // shape.mma_rows
        with when(self._group == 1):
            self._end_turn()

    def start(self) -> None:
        self._await_stage()
        self.accumulators.write([0.0] * len(self.accumulators))
        # ptxas 13 takes `sums + 0` for one value across WGMMAs, and drops all but the last of
        # those. So each further piece that this step promotes gets a zero that it cannot see.
        for index, (block, row, column) in enumerate(self._pieces[1:-1]):
            if block == 0:
                zero = ptx.as_float(self._cursor.stage.value >> (MAX_STAGES.bit_length() + index))
                self.accumulators.write([zero] * len(self._sums), self._index(row, column))
        self._multiply_pieces()

    def step(self) -> None:
        self._await_stage()
        self._promote(self._pieces[-1])
        self._multiply_pieces()

    def finish(self) -> None:
        self._promote(self._pieces[-1])
        if self._pipeline.has_scale_step:
            self._scale()

    def close(self) -> None:
        with when(self._group == 0):
            self._await_turn()

    def _await_turn(self) -> None:
        if self._takes_turns:
            NamedBarrier(TURN_BARRIERS + self._group, 2 * GROUP_THREADS).sync()

    def _end_turn(self) -> None:
        if self._takes_turns:
            NamedBarrier(TURN_BARRIERS + 1 - self._group, 2 * GROUP_THREADS).arrive()

    def _multiply_pieces(self) -> None:
        wgmma = self._wgmma(self._shape.promoted_columns)
        for before, (block, row, column) in zip([None, *self._pieces], self._pieces, strict=False):
            if before:
                self._promote(before)
            operands = wgmma.rows(self._first_row + row, WGMMA_ROWS), wgmma.columns(column)
            k_slices = range(block * BLOCK_SLICES, (block + 1) * BLOCK_SLICES)
            self._await_turn()
            wgmma.issue(self._sums, *operands, accumulate=False, k_slices=k_slices)
            self._end_turn()
        self._cursor.advance()

    def _promote(self, piece: Piece) -> None:
        """The cursor has moved on if this is a stage's last piece."""
        is_last = piece == self._pieces[-1]
        factors = self._factors(piece, is_last) if self._pipeline.spec.scale_block else None
        warpgroup.wait_group(0)
        if is_last:
            self._release_previous()
        first = self._index(piece.row, piece.column)
        totals = self.accumulators.read(first, len(self._sums))
        for index, value in enumerate(map(Float32, self._sums.read())):
            if factors:
                factor = factors.product(piece.row, piece.column, index)
                totals[index] = ptx.fma(value, factor, totals[index])
            else:
                totals[index] = ptx.add(value, totals[index])
        self.accumulators.write(totals, first)

    def _factors(self, piece: Piece, is_previous: bool) -> Factors:
        """Loaded while the piece is still running."""
        cursor, width = self._cursor, self._shape.promoted_columns
        stage = cursor.previous if is_previous else cursor.stage.value
        if table := scale_table(self._pipeline.spec):
            row = table_offset(table, cursor.count.value - int(is_previous))
            columns = column_runs(self._pipeline.storage.scale_table + row, table.pitch)
        else:
            # Shared memory is the bottleneck, so all strips use what the first has loaded.
            if piece.row == 0:
                load = single_columns(self._scales(stage, self._column_scales, piece.block))
                for column in range(piece.column, piece.column + width, 8):
                    self._held_scales.write(load(column), column // 4)
            columns = held_columns(self._held_scales)
        rows = self._scales(stage, self._row_scales, piece.block) + self._row_offset.value
        factors = Factors(rows, columns)
        factors.preload(piece.row, piece.column, len(self._sums))
        return factors
