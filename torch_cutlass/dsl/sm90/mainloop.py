"""The warp groups that multiply a pipeline's stages."""

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from ...catalog.epilogues.graph import STRIP_ROWS
from ...catalog.geometry import geometry
from ..arguments import Record
from ..control_flow import Registers, Value, Variable, when
from ..operands import operands_of
from ..pipeline import Pipeline, PipelineState
from .wgmma import Wgmma


class Consumer:
    """One warp group. It multiplies WGMMA's rows from `first_row` on, by all of its columns.

    A decode kernel takes the rows from `b` and the columns from `a`; the others, the reverse.
    """

    def __init__(self, pipeline: Pipeline, args: Record, first_row: Value) -> None:
        self._pipeline, self._args, self._first_row = pipeline, args, first_row
        self._shape = geometry(pipeline.spec)
        self._order = -1 if pipeline.spec.schedule == "decode" else 1
        self._state = PipelineState(self._shape.stages, parity=0)
        self.accumulators = Registers(Float32, self._shape.accumulators)
        # Where WGMMA leaves its sums.
        self._mma_accumulators = self.accumulators

    def turn_to_group(self, first_row: Value) -> None:
        """Before a tile starts, if its scales are copied from before its first row."""

    def start(self) -> None:
        """A tile's first K step."""
        self._multiply(accumulate=False)
        self._state.advance()

    def step(self) -> None:
        self._multiply(accumulate=True)
        warpgroup.wait_group(1)
        self._release_previous()
        self._state.advance()

    def finish(self) -> None:
        warpgroup.wait_group(0)
        self._release_previous()

    def skip(self, steps: Value) -> None:
        """Past the other warp group's tile, if that has any steps."""
        self._state.skip(steps + Int32(steps > 0) if self._pipeline.has_scale_step else steps)

    def close(self) -> None:
        """After its last tile."""

    def _release_previous(self) -> None:
        blocks = self._pipeline.spec.cluster_size
        empty = self._pipeline.empty[self._state.previous]
        if self._pipeline.spec.operation.is_quantized:
            # One lane arrives, so all lanes must have finished their loads from the stage.
            cute.arch.sync_warp()
        lane = cute.arch.lane_idx()
        if blocks == 1:
            empty.arrive(only_if=lane == 0)
        else:
            peer = self._pipeline.first_peer + (lane & (blocks - 1))
            empty.in_block(peer).arrive(only_if=lane < blocks)

    def _await_stage(self) -> None:
        self._pipeline.full[self._state.stage.value].wait(self._state.parity.value)
        if self._pipeline.spec.gathers:
            cute.arch.fence_proxy("async.shared", space="cta")

    def _multiply(self, accumulate: bool) -> None:
        shape = self._shape
        wgmma = self._wgmma(shape.mma_columns)
        rows, columns = wgmma.rows(self._first_row, shape.mma_rows), wgmma.columns(0)
        self._await_stage()
        wgmma.issue(self._mma_accumulators, rows, columns, accumulate)

    def _wgmma(self, columns: int) -> Wgmma:
        """On the current stage."""
        operands = operands_of(self._pipeline.spec)[:: self._order]
        tiles = self._pipeline.tiles(self._state.stage.value)[:: self._order]
        return Wgmma(operands, tiles, columns)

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
