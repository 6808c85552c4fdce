"""The warp groups that multiply a pipeline's stages."""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from ...catalog.epilogues.graph import STRIP_ROWS
from ...catalog.geometry import WGMMA_ROWS, geometry, narrowed
from ..arguments import Record
from ..control_flow import Registers, Value, Variable, when
from ..operands import operands_of
from ..pipeline import Pipeline, PipelineState
from .edges import moved_tiles
from .wgmma import Wgmma, in_stage


class Width(NamedTuple):
    """A swapped kernel has a consumer for each width. They share their place in the ring."""

    tokens: int
    state: PipelineState


class Consumer:
    """One warp group. It multiplies WGMMA's rows from `first_row` on, by all of its columns.

    The rows come from `a` and the columns from `b`, unless the kernel swaps its operands.
    """

    def __init__(
        self, pipeline: Pipeline, args: Record, first_row: Value, width: Width | None = None
    ) -> None:
        self._pipeline, self._args, self._first_row = pipeline, args, first_row
        spec = narrowed(pipeline.spec, width.tokens) if width else pipeline.spec
        self._shape, self._operands = geometry(spec), operands_of(spec)
        self._order = -1 if pipeline.spec.swaps_operands else 1
        stages = self._shape.stages
        self._state = width.state.among(stages) if width else PipelineState(stages, parity=0)
        # A swapped kernel's warp groups take turns along the rows, so that each has both of a gate.
        is_interleaved = pipeline.spec.schedule == "swapped"
        self._strip_pitch = WGMMA_ROWS * (self._shape.math_warp_groups if is_interleaved else 1)
        self._previous, self._empty = Variable(), pipeline.empty
        if spec.cluster_size > 1:
            peer = pipeline.first_peer + (cute.arch.lane_idx() & (spec.cluster_size - 1))
            self._empty = pipeline.empty.in_block(peer)
        self.accumulators = Registers(Float32, self._shape.accumulators)
        # Where WGMMA leaves its sums.
        self._mma_accumulators = self.accumulators

    def turn_to_group(self, first_row: Value) -> None:
        """Before a tile starts, if its scales are copied from before its first row."""

    def start(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """A tile's first K step. One that promotes calls `meanwhile` with the last tile's sums."""
        self._await_tile()
        self._rows = self._wgmma.rows(self._first_row, self._shape.mma_rows, self._strip_pitch)
        self._columns = self._wgmma.columns(0)
        self._wgmma.issue(self._mma_accumulators, *self._of_stage(), accumulate=False)
        self._advance()

    def step(self) -> None:
        """The instructions of this loop set the pace of a small tile."""
        rows, columns = self._of_stage()
        self._await_stage()
        self._wgmma.issue(self._mma_accumulators, rows, columns, accumulate=True)
        warpgroup.wait_group(1)
        self._release_previous()
        self._advance()

    def finish(self) -> None:
        warpgroup.wait_group(0)
        self._release_previous()

    def skip(self, steps: Value) -> None:
        """Past the other warp group's tile, if that has any steps."""
        self._state.skip(steps + Int32(steps > 0) if self._pipeline.has_scale_step else steps)

    def close(self) -> None:
        """After its last tile."""

    def _of_stage(self) -> tuple[Value, Value]:
        stage = self._state.stage.value
        return in_stage(self._rows, stage), in_stage(self._columns, stage)

    def _advance(self) -> None:
        self._previous.value = self._state.stage.value
        self._state.advance()

    def _release_previous(self) -> None:
        """Lane i arrives in peer i."""
        spec = self._pipeline.spec
        if spec.operation.is_quantized:
            # One lane arrives, so all lanes must have finished their loads from the stage.
            cute.arch.sync_warp()
        self._empty[self._previous.value].arrive(only_if=cute.arch.lane_idx() < spec.cluster_size)

    def _await_stage(self) -> None:
        self._pipeline.full[self._state.stage.value].wait(self._state.parity.value)
        if self._pipeline.spec.gathers:
            cute.arch.fence_proxy("async.shared", space="cta")

    def _await_tile(self) -> None:
        """Its first stage, which says where its operands start."""
        shape, order = self._shape, self._order
        self._await_stage()
        tiles = moved_tiles(self._pipeline, self._state.stage.value)
        stages = range(0, shape.stages * shape.stage_bytes, shape.stage_bytes)
        self._wgmma = Wgmma(self._operands[::order], tiles[::order], shape.mma_columns, stages)

    def _lane_row(self) -> Value:
        """The first of WGMMA's rows in which this thread has sums. The second is 8 below."""
        thread = cute.arch.thread_idx()[0]
        return self._first_row + ((thread >> 5) & 3) * STRIP_ROWS + ((thread & 31) >> 2)


class Pacer:
    """Spreads `steps` K steps evenly over as many calls of `pause`, or more."""

    def __init__(self, consumer: Consumer, steps: Value, pauses: Value) -> None:
        self._consumer, self._steps, self._pauses = consumer, steps, pauses
        self._credit = Variable()

    def pause(self) -> None:
        self._credit.value += self._steps
        with when(self._credit.value >= self._pauses):
            self._credit.value -= self._pauses
            self._consumer.step()
