"""Consumers of 8-bit operands. They leave scaled FP32 sums, so the epilogue is that of `gemm`.

Tensor and row scales take a pipeline stage of their own, after a tile's last K step. Block scales
lie beside each stage or in `scale_table`: a loader warp brings them, on the stage's full barrier.
With 128 x 128 blocks, two cooperative warp groups take turns to issue, on named barriers 2 and 3.
"""

from collections.abc import Callable
from itertools import pairwise, product, starmap
from typing import NamedTuple

from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from ...catalog.geometry import MAX_STAGES, WARP_GROUP_THREADS, WGMMA_ROWS, scale_slack, scale_table
from ...catalog.quantized import BLOCKWISE, SCALE_BLOCK
from .. import ptx
from ..arguments import Record
from ..barriers import NamedBarrier
from ..control_flow import Registers, Value, Variable, branches, when
from ..pipeline import Pipeline
from ..scales import scale_offset, table_offset
from . import block_wgmma
from .edges import moved_tiles
from .factors import ScaleFactors, cached_columns, column_runs, single_columns
from .mainloop import Consumer, Width

# The named barriers on which two warp groups wait for their turn.
TURN_BARRIERS = 2


class ScaledConsumer(Consumer):
    """The sums stay in the tensor cores, and are scaled in the end."""

    def __init__(
        self, pipeline: Pipeline, args: Record, first_row: Value, width: Width | None = None
    ) -> None:
        super().__init__(pipeline, args, first_row, width)
        shape, is_integer = self._shape, pipeline.spec.operand.is_integer
        if is_integer or shape.promoted_columns:
            count = shape.accumulator_registers - shape.accumulators or shape.accumulators
            self._mma_accumulators = Registers(Int32 if is_integer else Float32, count)
        self._row_scales, self._column_scales = ("a", "b")[:: self._order]
        self._row_offset = Variable(ptx.pinned(4 * self._lane_row()))
        self._mma_rows = range(0, shape.mma_rows, WGMMA_ROWS)

    def turn_to_group(self, first_row: Value) -> None:
        skipped = first_row & (scale_slack(self._pipeline.spec) - 1)
        self._row_offset.value = ptx.pinned(4 * (self._lane_row() + skipped))

    def finish(self) -> None:
        super().finish()
        self.accumulators.write([Float32(value) for value in self._mma_accumulators.read()])
        self._scale()

    def _scale(self) -> None:
        """Waits for the stage that holds the scales, applies them, and releases it."""
        width, scales, stage = self._shape.mma_columns, self._args.scales, self._state.stage.value
        self._await_stage()
        rows = self._scales(stage, self._row_scales) + self._row_offset.value
        columns = self._scales(stage, self._column_scales)
        stride = (scales.b.column_stride, scales.a.row_stride)[self._order < 0]
        kinds = column_runs(columns, width), single_columns(columns)
        for arm, kind in zip(branches(stride == 0), kinds, strict=True):
            with arm:
                factors = ScaleFactors(rows, kind)
                for column, row in product(range(0, width, 8), self._mma_rows):
                    first = self._index(row, column)
                    values = enumerate(self.accumulators.read(first, 4))
                    scaled = [factors.apply(x, row, column, index) for index, x in values]
                    self.accumulators.write(scaled, first)
        self._advance()
        # The scales lie where a tile goes next, which any block of the cluster may load.
        ptx.hand_to_tma()
        self._release_previous()

    def _index(self, row: int, column: int) -> int:
        """Of the first accumulator of a subtile."""
        return (row // WGMMA_ROWS * self._shape.mma_columns + column) // 2

    def _scales(self, stage: Value, name: str, block: int = 0) -> Value:
        return self._pipeline.scales(stage) + scale_offset(self._pipeline.spec, name, block)


class Subtile(NamedTuple):
    """64 rows by `promoted_columns`, over one of a stage's blocks of K."""

    block: int
    row: int
    column: int


class PromotingConsumer(ScaledConsumer):
    """Adds up the sums of each block of K in FP32, and scales them if the kernel has blocks.

    A warp group waits for each subtile, while the others keep the tensor cores busy. To keep that
    gap short, a step leaves its last subtile running, and the next step promotes it.
    """

    def __init__(
        self, pipeline: Pipeline, args: Record, first_row: Value, width: Width | None = None
    ) -> None:
        super().__init__(pipeline, args, first_row, width)
        spec, shape = pipeline.spec, self._shape
        blocks = range(spec.tile[2] // SCALE_BLOCK)
        columns = range(0, shape.mma_columns, shape.promoted_columns)
        self._subtiles = list(starmap(Subtile, product(blocks, self._mma_rows, columns)))
        self._cached_scales = Registers(Float32, shape.mma_columns // 4)
        # Warp groups whose instructions interleave promote together. Turns pay only in this mode.
        self._takes_turns = (
            spec.scale_block == BLOCKWISE
            and spec.schedule == "cooperative"
            and shape.math_warp_groups == 2
        )
        self._warp_group = first_row // shape.mma_rows
        with when(self._warp_group == 1):
            self._end_turn()

    def start(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        self._await_stage()
        rows, columns = moved_tiles(self._pipeline, self._state.stage.value)[:: self._order]
        descriptor = block_wgmma.descriptor
        self._descriptors = descriptor(rows, self._first_row), descriptor(columns, 0)
        self._issue(self._subtiles[0])
        meanwhile()
        self.accumulators.write([0.0] * len(self.accumulators))
        # ptxas 13 takes `sums + 0` for one value across WGMMAs, and drops all but the last of
        # those. So each further subtile that this step promotes gets a zero that it cannot see.
        for index, (block, row, column) in enumerate(self._subtiles[1:-1]):
            if block == 0:
                zero = ptx.as_float(self._state.stage.value >> (MAX_STAGES.bit_length() + index))
                self.accumulators.write(
                    [zero] * len(self._mma_accumulators), self._index(row, column)
                )
        self._multiply_others()

    def step(self) -> None:
        self._await_stage()
        self._promote(self._subtiles[-1])
        self._issue(self._subtiles[0])
        self._multiply_others()

    def finish(self) -> None:
        self._promote(self._subtiles[-1])
        if self._pipeline.has_scale_step:
            self._scale()

    def close(self) -> None:
        with when(self._warp_group == 0):
            self._await_turn()

    def _await_turn(self) -> None:
        if self._takes_turns:
            NamedBarrier(TURN_BARRIERS + self._warp_group, 2 * WARP_GROUP_THREADS).sync()

    def _end_turn(self) -> None:
        if self._takes_turns:
            NamedBarrier(TURN_BARRIERS + 1 - self._warp_group, 2 * WARP_GROUP_THREADS).arrive()

    def _issue(self, subtile: Subtile) -> None:
        (block, *firsts), operands = subtile, self._operands[:: self._order]
        stage = self._state.stage.value * (self._shape.stage_bytes // block_wgmma.UNIT_BYTES)
        words = [
            word + stage + block_wgmma.offset(operand, first, block)
            for word, operand, first in zip(self._descriptors, operands, firsts, strict=True)
        ]
        self._await_turn()
        block_wgmma.multiply(operands[0], operands[1], self._mma_accumulators, *words)
        self._end_turn()

    def _multiply_others(self) -> None:
        """The stage's subtiles after the first."""
        for before, subtile in pairwise(self._subtiles):
            self._promote(before)
            self._issue(subtile)
        self._advance()

    def _promote(self, subtile: Subtile) -> None:
        """The state has moved on if this is a stage's last subtile."""
        is_last = subtile == self._subtiles[-1]
        factors = self._factors(subtile, is_last) if self._pipeline.spec.scale_block else None
        warpgroup.wait_group(0)
        if is_last:
            self._release_previous()
        first = self._index(subtile.row, subtile.column)
        totals = self.accumulators.read(first, len(self._mma_accumulators))
        for index, value in enumerate(map(Float32, self._mma_accumulators.read())):
            if factors:
                factor = factors.product(subtile.row, subtile.column, index)
                totals[index] = ptx.fma(value, factor, totals[index])
            else:
                totals[index] = ptx.add(value, totals[index])
        self.accumulators.write(totals, first)

    def _factors(self, subtile: Subtile, is_previous: bool) -> ScaleFactors:
        """Loaded while the subtile is still running."""
        state, width = self._state, self._shape.promoted_columns
        stage = self._previous.value if is_previous else state.stage.value
        if table := scale_table(self._pipeline.spec):
            row = table_offset(table, state.count.value - int(is_previous))
            columns = column_runs(self._pipeline.storage.scale_table + row, table.pitch)
        else:
            # Shared memory is the bottleneck, so later rows reuse what the first have loaded.
            if subtile.row == 0:
                load = single_columns(self._scales(stage, self._column_scales, subtile.block))
                for column in range(subtile.column, subtile.column + width, 8):
                    self._cached_scales.write(load(column), column // 4)
            columns = cached_columns(self._cached_scales)
        rows = self._scales(stage, self._row_scales, subtile.block) + self._row_offset.value
        factors = ScaleFactors(rows, columns)
        factors.preload(subtile.row, subtile.column, len(self._mma_accumulators))
        return factors
