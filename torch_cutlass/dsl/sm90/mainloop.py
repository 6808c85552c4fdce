"""The pipeline between the warp that loads with TMA and the warp groups that multiply."""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup

from ...catalog.geometry import MAX_STAGES, WGMMA_ROWS, geometry
from ...catalog.spec import KernelSpec
from .. import ptx
from ..flow import Registers, Value, Variable, loop, when
from ..tma import EVICT_FIRST, EVICT_NORMAL, TensorMap
from .operands import MMA_K, operands_of

PIPELINE_BARRIER_BYTES = 2 * 8 * MAX_STAGES


@dataclass(frozen=True)
class Pipeline:
    """A ring of stages, each a tile of `a` and one of `b` with a full and an empty barrier."""

    spec: KernelSpec
    address: Value
    barriers: Value
    # The first of the blocks in the cluster that share operands with this one.
    first_peer: Value = 0

    def init(self, consumer_warps: int) -> None:
        """By one warp."""
        stages = geometry(self.spec).stages
        ptx.init_barriers(self.full(0), stages, arrivals=1)
        ptx.init_barriers(self.empty(0), stages, consumer_warps * self.spec.cluster_size)

    def full(self, stage: Value) -> Value:
        return self.barriers + 8 * stage

    def empty(self, stage: Value) -> Value:
        return self.full(stage) + 8 * MAX_STAGES

    def tiles(self, stage: Value) -> tuple[Value, Value]:
        start = self.address + stage * geometry(self.spec).stage_bytes
        return start, start + operands_of(self.spec)[0].bytes


class Cursor:
    def __init__(self, stages: int, parity: int) -> None:
        self._stages, self.stage, self.parity = stages, Variable(), Variable(parity)

    def advance(self) -> None:
        wraps = self.stage.value == self._stages - 1
        self.parity.value ^= Int32(wraps)
        self.stage.value = ptx.select(wraps, Int32(0), self.stage.value + 1)

    def skip(self, steps: Value) -> None:
        laps = (self.stage.value + steps) // self._stages
        self.parity.value ^= laps & 1
        self.stage.value += steps - laps * self._stages


def prefetch_descriptors(maps: Sequence[Sequence[TensorMap]]) -> None:
    for operand_maps in maps:
        for tensor_map in operand_maps:
            cpasync.prefetch_descriptor(tensor_map.atom)


class Producer:
    """One warp. `position` is its block's place among its peers, along M and along N."""

    def __init__(
        self,
        pipeline: Pipeline,
        maps: Sequence[Sequence[TensorMap]],
        is_b_read_once: Value,
        position: tuple[Value, Value] = (0, 0),
    ) -> None:
        self._pipeline, self._maps = pipeline, maps
        # Weights that stream through must not push the activations out of L2.
        self._policies = (None, ptx.select(is_b_read_once, Int64(EVICT_FIRST), EVICT_NORMAL))
        self._spec = spec = pipeline.spec
        # A fresh barrier counts as having finished an odd phase: every stage starts empty.
        self._cursor = Cursor(geometry(spec).stages, parity=1)
        (cluster_m, cluster_n, _), (row, column) = spec.cluster, position
        self._peers = (column, row)
        self._receivers = (
            sum(1 << (cluster_m * index) for index in range(cluster_n))
            << (pipeline.first_peer + row),
            ((1 << cluster_m) - 1) << (pipeline.first_peer + cluster_m * column),
        )

    def load(self, origin: Sequence[Value], first_step: Value, steps: Value) -> None:
        """`origin` is the tile's first row, first column and batch."""
        with loop(first_step, first_step + steps) as step:
            stage = self._cursor.stage.value
            ptx.wait(self._pipeline.empty(stage), self._cursor.parity.value)
            full = self._pipeline.full(stage)
            ptx.expect_bytes(full, geometry(self._spec).stage_bytes)
            for side, operand in enumerate(operands_of(self._spec)):
                corner = (origin[side], step * operand.depth, origin[2])
                for source, at, offset in operand.boxes(
                    self._maps[side], corner, self._peers[side]
                ):
                    address = self._pipeline.tiles(stage)[side] + offset
                    operand.box.load(
                        source, at, address, full, self._receivers[side], self._policies[side]
                    )
            self._cursor.advance()

    def wait_for_previous_kernel(
        self, origin: Sequence[Value], first_step: Value, steps: Value
    ) -> None:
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
        if self._spec.cluster_size > 1:
            # Outlive the last arrivals from the cluster's other blocks.
            with loop(0, geometry(self._spec).stages):
                ptx.wait(self._pipeline.empty(self._cursor.stage.value), self._cursor.parity.value)
                self._cursor.advance()


class Consumer:
    """One warp group. It multiplies WGMMA's rows from `first_row` on, by all of its columns.

    A decode kernel takes the rows from `b` and the columns from `a`; the others, the reverse.
    """

    def __init__(self, pipeline: Pipeline, first_row: Value) -> None:
        self._pipeline, self._first_row = pipeline, first_row
        self._shape = geometry(pipeline.spec)
        self._order = -1 if pipeline.spec.schedule == "decode" else 1
        self._cursor = Cursor(self._shape.stages, parity=0)
        self.accumulators = Registers(Float32, self._shape.accumulators)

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
        self._cursor.skip(steps)

    def _release_previous(self) -> None:
        stage, blocks = self._cursor.stage.value, self._pipeline.spec.cluster_size
        empty = self._pipeline.empty(ptx.select(stage == 0, Int32(self._shape.stages), stage) - 1)
        lane = cute.arch.lane_idx()
        if blocks == 1:
            ptx.arrive(empty, only_if=lane == 0)
        else:
            peer = self._pipeline.first_peer + (lane & (blocks - 1))
            ptx.arrive(ptx.in_block(empty, peer), lane < blocks, "shared::cluster")

    def _multiply(self, accumulate: bool) -> None:
        shape, stage = self._shape, self._cursor.stage.value
        left, right = operands_of(self._pipeline.spec)[:: self._order]
        left_tile, right_tile = self._pipeline.tiles(stage)[:: self._order]
        majors = [
            OperandMajorMode.K if o.is_k_major else OperandMajorMode.MN for o in (left, right)
        ]
        instruction = warpgroup.MmaF16BF16Op(
            ptx.ELEMENT_TYPES[left.dtype],
            Float32,
            (WGMMA_ROWS, shape.mma_columns, MMA_K),
            warpgroup.OperandSource.SMEM,
            *majors,
        )
        mma = cute.make_tiled_mma(instruction)
        strips = shape.mma_rows // WGMMA_ROWS
        layout = cute.make_layout(mma.partition_shape_C((shape.mma_rows, shape.mma_columns)))
        sums = cute.make_tensor(self.accumulators.tensor.iterator, layout)
        rows = mma.make_fragment_A(left.mma_view(left_tile, self._first_row, WGMMA_ROWS, strips))
        columns = mma.make_fragment_B(right.mma_view(right_tile, 0, shape.mma_columns, 1))

        ptx.wait(self._pipeline.full(stage), self._cursor.parity.value)
        warpgroup.fence()
        for k in range(left.depth // MMA_K):
            mma.set(warpgroup.Field.ACCUMULATE, accumulate or k > 0)
            cute.gemm(mma, sums, rows[None, None, k], columns[None, None, k], sums)
        warpgroup.commit_group()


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
