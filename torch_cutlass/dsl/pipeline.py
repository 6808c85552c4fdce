"""The mainloop's ring of stages in shared memory, and the producers that fill it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass

from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from ..catalog.geometry import geometry
from ..catalog.spec import KernelSpec
from . import ptx
from .arguments import Record
from .barriers import Mbarriers
from .control_flow import Value, Variable, loop
from .groups import Origin, Window
from .operands import operands_of
from .scales import ScaleCopier
from .scheduler import ceil_div
from .shared_memory import SharedStorage
from .tma import EVICT_FIRST, EVICT_NORMAL, TensorMap, address_of_map


@dataclass(frozen=True)
class Pipeline:
    """A ring of stages, each a tile of `a` and one of `b` with a full and an empty barrier.

    Block scales have room beside each stage. On Hopper other scales take a stage of their own,
    after the last K step of a tile, and so cost no memory.
    """

    spec: KernelSpec
    storage: SharedStorage
    # The first of the blocks in the cluster that share operands with this one.
    first_peer: Value = 0

    def init(self, releases: int, relays: Value = 0) -> None:
        """By one warp. `releases` arrivals empty a stage. `relays` come from the rest of a pair."""
        self.storage.pipeline.init(1 + geometry(self.spec).loader_warps + relays, releases)

    @property
    def stages(self) -> Value:
        return geometry(self.spec).stages

    @property
    def full(self) -> Mbarriers:
        return self.storage.pipeline.full

    @property
    def empty(self) -> Mbarriers:
        return self.storage.pipeline.empty

    def tiles(self, stage: Value) -> tuple[Value, Value]:
        start = self.storage.stages[stage]
        return start, start + operands_of(self.spec)[0].bytes

    @property
    def has_scale_step(self) -> bool:
        spec = self.spec
        return spec.operation.is_quantized and not (spec.scale_block or spec.is_blackwell)

    def scales(self, stage: Value) -> Value:
        return (self.storage.stages if self.has_scale_step else self.storage.scales)[stage]


class PipelineState:
    def __init__(self, stages: Value, parity: int) -> None:
        self._stages, self.stage, self.parity = stages, Variable(), Variable(parity)
        self.count = Variable()

    def among(self, stages: int) -> "PipelineState":
        """The same place, in code for which the number of stages is a constant."""
        view = copy(self)
        view._stages = stages
        return view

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


class Producer:
    """One warp that fills stages."""

    def __init__(self, pipeline: Pipeline, args: Record) -> None:
        self._pipeline, self._spec, self._args = pipeline, pipeline.spec, args
        # A fresh barrier counts as having finished an odd phase: every stage starts empty.
        self._state = PipelineState(pipeline.stages, parity=1)

    def load_scales(self, origin: Origin, first_step: Value, steps: Value) -> None:
        pipeline, stop = self._pipeline, ptx.uniform(first_step + steps)
        copier = ScaleCopier(self._spec, self._args, origin)
        for fill_stage in copier.cases():
            with loop(first_step, stop) as step, self._empty_stage() as stage:
                if not pipeline.has_scale_step:
                    self._follow_plain_loads()
                full, count = pipeline.full[stage], self._state.count.value
                fill_stage(step, pipeline.scales(stage), full)
                copier.fill_table(
                    step, step == first_step, stop, count, pipeline.storage.scale_table, full
                )
                self._hand_over(stage)

    def close(self) -> None:
        if self._spec.operation.is_quantized or self._spec.gathers:
            ptx.wait_for_copies()

    def _follow_plain_loads(self) -> None:
        """The empty barrier alone does not keep TMA behind what math warps read with `ld.shared`.

        The fence may stand on either side of the barrier. It costs less on this one.
        """
        cute.arch.fence_proxy("async.shared", space="cta")

    def _hand_over(self, stage: Value) -> None:
        cute.arch.sync_warp()
        self._pipeline.full[stage].arrive(only_if=cute.arch.lane_idx() == 0)

    @contextmanager
    def _empty_stage(self) -> Iterator[Value]:
        stage = self._state.stage.value
        self._pipeline.empty[stage].wait(self._state.parity.value)
        yield stage
        self._state.advance()


class TmaProducer(Producer):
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
        self._addresses = [[ptx.uniform(self._address_of(x)) for x in each] for each in maps]
        # Weights that stream through must not push the activations out of L2.
        upper = ptx.select(is_b_read_once, Int32(EVICT_FIRST >> 32), EVICT_NORMAL >> 32)
        self._policies = (None, Int64(ptx.uniform(upper)) << 32)
        (cluster_m, cluster_n, _), (row, column) = self._spec.cluster, position
        # The blocks of a pair hold half of `b` each, and share it with that half of other pairs.
        blocks, b = self._spec.mma_blocks, operands_of(self._spec)[1]
        half = row & 1 if blocks > 1 else 0
        self._first_column = half * (b.extent // b.sources)
        self._peers = (column, row >> (blocks - 1))
        self._receivers = (
            sum(1 << (cluster_m * index) for index in range(cluster_n))
            << (pipeline.first_peer + row),
            sum(1 << index for index in range(0, cluster_m, blocks))
            << (pipeline.first_peer + cluster_m * column + half),
        )

    def _address_of(self, source: TensorMap) -> Value:
        return address_of_map(source)

    def aim(self, origin: Origin) -> Origin:
        """Turn to a tile. Returns where its loads start."""
        return origin

    def load(self, origin: Origin, first_step: Value, steps: Value) -> None:
        # This loop sets the pace of a small tile, so nothing is left for it to work out again.
        corner, stop = Origin(*map(ptx.uniform, origin)), ptx.uniform(first_step + steps)
        if self._spec.is_extended:
            self._load_extended(corner, first_step, stop)
            return
        with loop(first_step, stop) as step, self._empty_stage() as stage:
            if self._spec.dense_op == "mixed_gemm":
                self._follow_plain_loads()
            self._fill(stage, corner, step)
        if self._pipeline.has_scale_step:
            self.load_scales(origin, 0, 1)

    def _load_extended(self, corner: Origin, first_step: Value, stop: Value) -> None:
        """The extension starts a step of its own: TMA fills the one before it with zeros."""
        joint = ceil_div(Int32(self._args.k), self._spec.stored_k)
        own_stop = ptx.uniform(ptx.minimum(stop, joint))
        with loop(first_step, own_stop) as step, self._empty_stage() as stage:
            self._fill(stage, corner, step)
        extension = copy(self)  # It shares the place in the ring.
        extension._addresses = self._addresses[2:]
        first = ptx.select(first_step > joint, first_step - joint, Int32(0))
        with loop(first, stop - joint) as step, self._empty_stage() as stage:
            extension._fill(stage, corner, step)

    def _fill(self, stage: Value, origin: Origin, step: Value, other_bytes: int = 0) -> None:
        """`other_bytes` are those that the caller goes on to load."""
        skips_a = self._spec.gathers or self._spec.schedule == "swapped"
        operands = list(enumerate(operands_of(self._spec)))[skips_a:]
        full = self._pipeline.full[stage]
        full.arrive_and_expect(other_bytes + sum(operand.bytes for _, operand in operands))
        for side, operand in operands:
            k, batch = step * operand.depth, origin.batch
            if operand.is_ragged:
                k, batch = Window(operand.depth, stores=False).at(origin.start + k, origin.end)
            corner = (origin.column + self._first_column if side else origin.row, k, batch)
            for source, at, offset in operand.boxes(
                self._addresses[side], corner, self._peers[side]
            ):
                address = self._pipeline.tiles(stage)[side] + offset
                operand.box.load(
                    source, at, address, full, self._receivers[side], self._policies[side]
                )

    def wait_for_previous_kernel(self, origin: Origin, first_step: Value, steps: Value) -> None:
        """Meanwhile bring `steps` of `b` into L2, which is safe even if that kernel writes it."""
        operand = operands_of(self._spec)[1]
        with loop(first_step, first_step + steps) as step:
            corner = (origin.column + self._first_column, step * operand.depth, origin.batch)
            for source, at, _ in operand.boxes(self._maps[1], corner, self._peers[1]):
                operand.box.prefetch(source, at)
        cute.arch.griddepcontrol_wait()

    def close(self) -> None:
        # Not earlier, so that the next kernel's prefetch falls where memory would otherwise idle.
        cute.arch.griddepcontrol_launch_dependents()
        super().close()
        if self._spec.cluster_size > 1 or self._spec.is_blackwell:
            # Outlive the last arrivals from the cluster's other blocks, or from the tensor cores.
            with loop(0, self._pipeline.stages), self._empty_stage():
                pass
