"""Hopper's persistent GEMM whose tiles fit any number of tokens.

The weights are WGMMA's rows and the tokens its columns. A launch chooses a tile's tokens, in steps
of 8. The kernel has a main loop for each width, and a narrower tile gets more stages. A tile at an
edge moves back inside the matrices, and stores only what no other tile does.

warps              role
1-3 warp groups    consumers ("math warps"): the WGMMA mainloop, then the epilogue
the next warp      producer: TMA loads, multicast among the cluster's peers
0 or 1 more        loader warp: the scales of a packed weight

shared memory      holds
stages             a tile of `b`, its scales, and a tile of `a` each; in the end, partial sums
staging            each warp group's ring of results
barriers           1 KiB, as in persistent.py. Warp group i also has named barrier 1 + i
"""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import Boolean, Float32, Int32, cute

from ...catalog.geometry import MAX_STAGES, WGMMA_ROWS, geometry, narrowed, tile_tokens, token_step
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record
from ..control_flow import Registers, Value, Variable, branches, cases, loop, when
from ..epilogue.direct import DirectEpilogue
from ..epilogue.transpose import SwappedTile, moved_inside
from ..epilogue.turned import TurnedEpilogue, turned_maps
from ..groups import Origin
from ..operands import SWIZZLE_BYTES, operands_of, weight_maps
from ..pipeline import Pipeline, PipelineState, TmaProducer, prefetch_descriptors
from ..scheduler import least
from ..split_k import Sums
from ..token_map import TokenMap
from .block import PersistentBlock
from .consumers import make_consumer
from .mainloop import Width


def _token_bytes(spec: KernelSpec) -> int:
    return spec.tile[2] * spec.operand.bytes


def _weight_bytes(spec: KernelSpec) -> int:
    """Of a stage, with the scales."""
    return geometry(spec).stage_bytes - spec.tile[0] * _token_bytes(spec)


def stages_for(spec: KernelSpec, tokens: Value) -> tuple[Value, Value]:
    """Their number and their bytes, which `geometry` gives only for a constant width."""
    shape, pitch = geometry(spec), _weight_bytes(spec) + tokens * _token_bytes(spec)
    return least((shape.stages * shape.stage_bytes + shape.slack_bytes) // pitch, MAX_STAGES), pitch


def tensor_maps(spec: KernelSpec, args: Record) -> Any:
    """On the host, which also does the divisions that would delay the first load."""
    tokens = tile_tokens(spec, Int32(args.m), args.schedule.group)
    stages, pitch = stages_for(spec, tokens)
    token_map = TokenMap.of(args, spec.operand.bytes, rows=tokens // spec.cluster[1])
    operand_maps = [[token_map], weight_maps(spec, args)]
    return [operand_maps, turned_maps(spec, args), *map(Int32, (tokens, stages, pitch))]


@dataclass(frozen=True)
class SwappedPipeline(Pipeline):
    tokens: Value = None
    stage_count: Value = None
    pitch: Value = None

    @property
    def stages(self) -> Value:
        return self.stage_count

    def tiles(self, stage: Value) -> tuple[Value, Value]:
        start = self.storage.stages[0] + stage * self.pitch
        return start + _weight_bytes(self.spec), start

    def scales(self, stage: Value) -> Value:
        return self.tiles(stage)[1] + operands_of(self.spec)[1].bytes


class SwappedProducer(TmaProducer):
    _pipeline: SwappedPipeline

    def _address_of(self, source: Any) -> Value:
        return source.address if isinstance(source, TokenMap) else super()._address_of(source)

    def aim(self, origin: Origin) -> Origin:
        self._token_bytes = ptx.uniform(self._pipeline.tokens * _token_bytes(self._spec))
        return moved_inside(self._spec, self._args, origin, self._pipeline.tokens)

    def _fill(self, stage: Value, origin: Origin, step: Value, other_bytes: int = 0) -> None:
        """Each peer's rows start anywhere: the swizzle goes by the address."""
        spec, pipeline, peers = self._spec, self._pipeline, self._spec.cluster[1]
        super()._fill(stage, origin, step, self._token_bytes)
        first = self._peers[0] * (pipeline.tokens >> (peers.bit_length() - 1))
        for block, byte in enumerate(range(0, _token_bytes(spec), SWIZZLE_BYTES)):
            k = step * spec.tile[2] + byte // spec.operand.bytes
            ptx.copy_box(
                pipeline.tiles(stage)[0] + (block * pipeline.tokens + first) * SWIZZLE_BYTES,
                self._addresses[0][0],
                (k, origin.row + first, origin.batch),
                pipeline.full[stage].address,
                self._receivers[0] if peers > 1 else None,
            )


class Block(PersistentBlock):
    _pipeline: SwappedPipeline

    def __init__(self, spec: KernelSpec, args: Record, maps: Any) -> None:
        operand_maps, self._turned_maps, self._tokens, self._stages, self._pitch = maps
        super().__init__(spec, args, operand_maps, self._tokens)

    def _make_pipeline(self, first_peer: Value) -> Pipeline:
        sizes = self._tokens, self._stages, self._pitch
        return SwappedPipeline(self._spec, self._storage, first_peer, *sizes)

    def _producer_class(self) -> type[TmaProducer]:
        return SwappedProducer

    def _prefetch_descriptors(self) -> None:
        self._operand_maps[0][0].prefetch()
        prefetch_descriptors([self._operand_maps[1], [*self._turned_maps.values()][:1]])

    def _loader_origin(self, tile: Value) -> Origin:
        return moved_inside(self._spec, self._args, self._origin(tile), self._tokens)

    def _multiply(self) -> None:
        spec, args, shape = self._spec, self._args, self._shape
        state = PipelineState(self._stages, parity=0)
        sums = Sums(Registers(Float32, shape.accumulators), shape.strips, self._tokens >> 1)
        turned = TurnedEpilogue(spec, args, self._turned_maps, self._storage.staging[0], self._warp)
        cute.arch.griddepcontrol_wait()
        with loop(0, self._scheduler.length) as index:
            work = self._work_tile(index)
            origin = self._origin(work.tile)
            tile = SwappedTile(spec, args, sums.registers, self._tokens, origin, self._warp)
            turned.begin(tile)
            self._run_mainloop(state, ptx.uniform(work.steps), sums)
            is_whole = work.steps == self._split.k_steps
            # The warps of a split tile may finish in different blocks.
            by_tma, directly = branches(is_whole & turned.serves)
            with by_tma:
                turned.finish(tile)
            with directly:
                is_complete = Variable(True, Boolean)
                with when(~is_whole):
                    is_complete.value = self._reduce(sums, work.tile)
                with when(is_complete.value):
                    DirectEpilogue(spec, args).run(tile.quads)
        turned.close()

    def _run_mainloop(self, state: PipelineState, steps: Value, sums: Sums) -> None:
        """Each width has accumulators of its own, or the assembler would wait after every WGMMA."""
        widest, step = self._spec.tile[0], token_step(self._spec)
        first_row = (self._warp >> 2) * WGMMA_ROWS if self._shape.math_warp_groups > 1 else 0
        for width in cases(self._tokens, [(x, x) for x in range(step, widest + 1, step)]):
            pitch = geometry(narrowed(self._spec, width)).stage_bytes
            pipeline = replace(self._pipeline, pitch=pitch)
            consumer = make_consumer(pipeline, self._args, first_row, Width(width, state))
            consumer.start()
            with loop(1, steps):
                consumer.step()
            consumer.finish()
            for strip in range(sums.strips):
                values = consumer.accumulators.read(strip * width // 2, width // 2)
                sums.registers.write(values, strip * widest // 2)
