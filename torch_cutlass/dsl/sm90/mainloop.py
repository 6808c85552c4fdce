"""The pipeline between the warp that loads with TMA and the warp groups that multiply."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

from ...catalog.epilogues import OPERATIONS, STRIP_ROWS
from ...catalog.geometry import BARRIER_BYTES, MAX_STAGES, geometry
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record
from ..flow import Registers, Value, Variable, loop, when
from ..groups import Origin, Window
from ..tma import EVICT_FIRST, EVICT_NORMAL, TensorMap
from .operands import operands_of
from .scales import ScaleCopier
from .wgmma import Wgmma

PIPELINE_BARRIER_BYTES = 2 * 8 * MAX_STAGES


@dataclass(frozen=True)
class Pipeline:
    """A ring of stages, each a tile of `a` and one of `b` with a full and an empty barrier.

    Block scales have room beside each stage. Other scales take a stage of their own, after the last
    K step of a tile, and so cost no memory.
    """

    spec: KernelSpec
    address: Value
    barriers: Value
    # The first of the blocks in the cluster that share operands with this one.
    first_peer: Value = 0

    def init(self, consumer_warps: int) -> None:
        """By one warp."""
        shape = geometry(self.spec)
        ptx.init_barriers(self.full(0), shape.stages, arrivals=1 + shape.helper_warps)
        ptx.init_barriers(self.empty(0), shape.stages, consumer_warps * self.spec.cluster_size)

    def full(self, stage: Value) -> Value:
        return self.barriers + 8 * stage

    def empty(self, stage: Value) -> Value:
        return self.full(stage) + 8 * MAX_STAGES

    def tiles(self, stage: Value) -> tuple[Value, Value]:
        start = self.address + stage * geometry(self.spec).stage_bytes
        return start, start + operands_of(self.spec)[0].bytes

    @property
    def has_scale_step(self) -> bool:
        return OPERATIONS[self.spec.op].is_quantized and not self.spec.scale_block

    def scales(self, stage: Value) -> Value:
        if self.has_scale_step:
            return self.tiles(stage)[0]
        return self.barriers + BARRIER_BYTES + stage * geometry(self.spec).scale_bytes

    @property
    def table(self) -> Value:
        return self.scales(geometry(self.spec).stages)


class Cursor:
    def __init__(self, stages: int, parity: int) -> None:
        self._stages, self.stage, self.parity = stages, Variable(), Variable(parity)
        self.count = Variable()

    @property
    def previous(self) -> Value:
        return ptx.select(self.stage.value == 0, Int32(self._stages), self.stage.value) - 1

    def advance(self) -> None:
        self.count.value += 1
        wraps = self.stage.value == self._stages - 1
        self.parity.value ^= Int32(wraps)
        self.stage.value = ptx.select(wraps, Int32(0), self.stage.value + 1)

    def skip(self, steps: Value) -> None:
        self.count.value += steps
        laps = (self.stage.value + steps) // self._stages
        self.parity.value ^= laps & 1
        self.stage.value += steps - laps * self._stages


def prefetch_descriptors(maps: Sequence[Sequence[TensorMap]]) -> None:
    for operand_maps in maps:
        for tensor_map in operand_maps:
            cpasync.prefetch_descriptor(tensor_map.atom)


class Loader:
    """One warp that fills stages."""

    def __init__(self, pipeline: Pipeline, args: Record) -> None:
        self._pipeline, self._spec, self._args = pipeline, pipeline.spec, args
        # A fresh barrier counts as having finished an odd phase: every stage starts empty.
        self._cursor = Cursor(geometry(self._spec).stages, parity=1)

    def load_scales(self, origin: Origin, first_step: Value, steps: Value) -> None:
        pipeline, stop = self._pipeline, first_step + steps
        copier = ScaleCopier(self._spec, self._args, origin)
        with loop(first_step, stop) as step, self._empty_stage() as stage:
            full, count = pipeline.full(stage), self._cursor.count.value
            copier.fill_stage(step, pipeline.scales(stage), full)
            copier.fill_table(step, step == first_step, stop, count, pipeline.table, full)
            self._hand_over(stage)

    def close(self) -> None:
        if OPERATIONS[self._spec.op].is_quantized or self._spec.gathers:
            ptx.wait_for_copies()

    def _hand_over(self, stage: Value) -> None:
        cute.arch.sync_warp()
        ptx.arrive(self._pipeline.full(stage), only_if=cute.arch.lane_idx() == 0)

    @contextmanager
    def _empty_stage(self) -> Iterator[Value]:
        stage = self._cursor.stage.value
        ptx.wait(self._pipeline.empty(stage), self._cursor.parity.value)
        yield stage
        self._cursor.advance()


class Producer(Loader):
    """Loads the operands. `position` is its block's place among its peers, along M and along N."""

    def __init__(
        self,
        pipeline: Pipeline,
        args: Record,
        maps: Sequence[Sequence[TensorMap]],
        is_b_read_once: Value,
        position: tuple[Value, Value] = (0, 0),
    ) -> None:
        super().__init__(pipeline, args)
        self._maps = maps
        # Weights that stream through must not push the activations out of L2.
        self._policies = (None, ptx.select(is_b_read_once, Int64(EVICT_FIRST), EVICT_NORMAL))
        (cluster_m, cluster_n, _), (row, column) = self._spec.cluster, position
        self._peers = (column, row)
        self._receivers = (
            sum(1 << (cluster_m * index) for index in range(cluster_n))
            << (pipeline.first_peer + row),
            ((1 << cluster_m) - 1) << (pipeline.first_peer + cluster_m * column),
        )

    def load(self, origin: Origin, first_step: Value, steps: Value) -> None:
        operands = list(enumerate(operands_of(self._spec)))[self._spec.gathers :]
        with loop(first_step, first_step + steps) as step, self._empty_stage() as stage:
            full = self._pipeline.full(stage)
            ptx.expect_bytes(full, sum(operand.bytes for _, operand in operands))
            for side, operand in operands:
                k, batch = step * operand.depth, origin.batch
                if operand.is_ragged:
                    k, batch = Window(operand.depth, stores=False).at(origin.start + k, origin.end)
                corner = (origin[side], k, batch)
                for source, at, offset in operand.boxes(
                    self._maps[side], corner, self._peers[side]
                ):
                    address = self._pipeline.tiles(stage)[side] + offset
                    operand.box.load(
                        source, at, address, full, self._receivers[side], self._policies[side]
                    )
        if self._pipeline.has_scale_step:
            self.load_scales(origin, 0, 1)

    def wait_for_previous_kernel(self, origin: Origin, first_step: Value, steps: Value) -> None:
        """Meanwhile bring `steps` of `b` into L2, which is safe even if that kernel writes it."""
        operand = operands_of(self._spec)[1]
        with loop(first_step, first_step + steps) as step:
            corner = (origin[1], step * operand.depth, origin[2])
            for source, at, _ in operand.boxes(self._maps[1], corner, self._peers[1]):
                operand.box.prefetch(source, at)
        cute.arch.griddepcontrol_wait()

    def close(self) -> None:
        # Not earlier, so that the next kernel's prefetch falls where memory would otherwise idle.
        cute.arch.griddepcontrol_launch_dependents()
        super().close()
        if self._spec.cluster_size > 1:
            # Outlive the last arrivals from the cluster's other blocks.
            with loop(0, geometry(self._spec).stages), self._empty_stage():
                pass


class Consumer:
    """One warp group. It multiplies WGMMA's rows from `first_row` on, by all of its columns.

    A decode kernel takes the rows from `b` and the columns from `a`; the others, the reverse.
    """

    def __init__(self, pipeline: Pipeline, args: Record, first_row: Value) -> None:
        self._pipeline, self._args, self._first_row = pipeline, args, first_row
        self._shape = geometry(pipeline.spec)
        self._order = -1 if pipeline.spec.schedule == "decode" else 1
        self._cursor = Cursor(self._shape.stages, parity=0)
        self.accumulators = Registers(Float32, self._shape.accumulators)
        # Where WGMMA leaves its sums.
        self._sums = self.accumulators

    def turn_to_group(self, first_row: Value) -> None:
        """Before a tile starts, if its scales are copied from before its first row."""

    def start(self) -> None:
        """A tile's first K step."""
        self._multiply(accumulate=False)
        self._cursor.advance()

    def step(self) -> None:
        self._multiply(accumulate=True)
        warpgroup.wait_group(1)
        self._release_previous()
        self._cursor.advance()

    def finish(self) -> None:
        warpgroup.wait_group(0)
        self._release_previous()

    def skip(self, steps: Value) -> None:
        """Past another group's tile, if that has any steps."""
        self._cursor.skip(steps + Int32(steps > 0) if self._pipeline.has_scale_step else steps)

    def close(self) -> None:
        """After its last tile."""

    def _release_previous(self) -> None:
        blocks = self._pipeline.spec.cluster_size
        empty = self._pipeline.empty(self._cursor.previous)
        if OPERATIONS[self._pipeline.spec.op].is_quantized:
            # One lane answers for the loads of all.
            cute.arch.sync_warp()
        lane = cute.arch.lane_idx()
        if blocks == 1:
            ptx.arrive(empty, only_if=lane == 0)
        else:
            peer = self._pipeline.first_peer + (lane & (blocks - 1))
            ptx.arrive(ptx.in_block(empty, peer), lane < blocks, "shared::cluster")

    def _await_stage(self) -> None:
        ptx.wait(self._pipeline.full(self._cursor.stage.value), self._cursor.parity.value)
        if self._pipeline.spec.gathers:
            cute.arch.fence_proxy("async.shared", space="cta")

    def _multiply(self, accumulate: bool) -> None:
        shape = self._shape
        wgmma = self._wgmma(shape.mma_columns)
        rows, columns = wgmma.rows(self._first_row, shape.mma_rows), wgmma.columns(0)
        self._await_stage()
        wgmma.issue(self._sums, rows, columns, accumulate)

    def _wgmma(self, columns: int) -> Wgmma:
        """On the current stage."""
        operands = operands_of(self._pipeline.spec)[:: self._order]
        tiles = self._pipeline.tiles(self._cursor.stage.value)[:: self._order]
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
