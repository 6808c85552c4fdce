"""The warp that issues the mainloop's tcgen05 MMAs."""

from collections.abc import Sequence

from cutlass import Int64, cute

from ...catalog.geometry import geometry
from ...catalog.tensor_memory import tensor_memory
from ..control_flow import Value, loop
from ..operands import operands_of
from ..pipeline import Pipeline, PipelineState
from . import instructions
from .accumulators import AccumulatorPipeline
from .atoms import copy_atoms, scales_of_slices
from .descriptors import address_field, instruction_descriptor, kind_of, operand_descriptor


class MmaWarp:
    """In a pair, the leader's issues the MMAs of both blocks, and the other's relays.

    Every load counts on a barrier of the block that it fills, as on Hopper. So gathered rows and
    scales need no other path to the first block than the operands take.
    """

    def __init__(self, pipeline: Pipeline, buffers: AccumulatorPipeline, tmem: Value) -> None:
        self._pipeline, self._buffers, self._tmem = pipeline, buffers, tmem
        self._spec = spec = pipeline.spec
        self._stage = PipelineState(geometry(spec).stages, parity=0)
        # A fresh barrier counts as having finished an odd phase: every buffer starts empty.
        self._buffer = PipelineState(tensor_memory(spec).buffers, parity=1)

    def multiply(self, steps: Value, column: Value) -> None:
        """One tile, of at least one step. `column` is its first."""
        spec, buffers, buffer = self._spec, self._buffers, self._buffer.stage.value
        blocks = spec.mma_blocks
        buffers.ring.empty[buffer].wait(self._buffer.parity.value, spec.cluster_size > 1)
        accumulator = self._tmem + buffer * tensor_memory(spec).buffer_columns
        loaders = self._loaders() if spec.cluster_size > 1 else None
        with loop(0, steps) as step:
            stage = self._await_stage()
            instructions.fence_after_sync()
            self._issue(stage, accumulator, step, column)
            instructions.commit(blocks, self._pipeline.empty[stage], loaders)
            self._stage.advance()
        readers = 0b11 << buffers.leader if blocks > 1 else None
        instructions.commit(blocks, buffers.ring.full[buffer], readers)
        self._buffer.advance()

    def relay(self, steps: Value) -> None:
        """Tells the first block of each stage that has arrived in this one."""
        with loop(0, steps):
            self._pipeline.full[self._await_stage()].signal(self._buffers.leader, in_cluster=True)
            self._stage.advance()

    def _loaders(self) -> Value:
        """The blocks that load into these stages: those in the same rows, or the same column."""
        (cluster_m, cluster_n, _), leader = self._spec.cluster, self._buffers.leader
        pair = (1 << self._spec.mma_blocks) - 1
        rows = sum(pair << (cluster_m * index) for index in range(cluster_n))
        return rows << (leader & (cluster_m - 1)) | ((1 << cluster_m) - 1) << (leader & -cluster_m)

    def _await_stage(self) -> Value:
        stage = self._stage.stage.value
        self._pipeline.full[stage].wait(self._stage.parity.value, self._spec.mma_blocks > 1)
        if self._spec.gathers:
            cute.arch.fence_proxy("async.shared", space="cta")
        return stage

    def _issue(self, stage: Value, accumulator: Value, step: Value, column: Value) -> None:
        spec, operands = self._spec, operands_of(self._spec)
        starts = [Int64(address_field(tile)) for tile in self._pipeline.tiles(stage)]
        slices: Sequence[tuple[int, Sequence[Value]]]
        if spec.scale_type:
            copy_atoms(spec, self._pipeline.scales(stage), self._tmem)
            slices = list(scales_of_slices(spec, self._tmem, column))
        else:
            slices = [(0, ())] * (operands[0].depth // operands[0].mma_k)
        for index, (scale_byte, scales) in enumerate(slices):
            pairs = zip(starts, operands, strict=True)
            matrices = [start + operand_descriptor(operand, index) for start, operand in pairs]
            shape, accumulates = instruction_descriptor(spec, scale_byte), index > 0 or step > 0
            instructions.multiply(
                spec.mma_blocks, kind_of(spec), accumulator, matrices, shape, accumulates, scales
            )
