"""Hopper's persistent, warp-specialised GEMM.

Cooperative consumers share each tile's rows. Pingpong has two that take whole tiles in turn.

warps              role
1-3 warp groups    consumers ("math warps"): the WGMMA mainloop, then the epilogue
the next warp      producer: TMA loads, multicast among the cluster's peers
0, 1 or 3 more     loader warps: block scales, or gathered rows of `a`

shared memory      holds
stages             a tile of `a` and one of `b` each; in the end, a cluster's split-K partial sums
staging            each math warp's epilogue buffers
barriers           1 KiB: the pipeline's ring, `turns`, `of_warp`, `edge_offsets`
scales             each stage's block scales, then `scale_table`

mbarrier           completed by                                 awaited by
full[stage]        producer, loader warps, and their bytes      consumers
empty[stage]       each warp that read it, in every peer        producer, loader warps
turns[i]           the other warp group, after its last WGMMA   pingpong's warp group i
of_warp[w][0..3]   warp w, and an epilogue input's bytes        warp w
of_warp[w][4]      warp w, and the other blocks' partial sums   warp w
"""

from typing import Any

from cutlass import Boolean, Int32, cute

from ...catalog.epilogues.graph import STRIP_ROWS
from ...catalog.geometry import moves_edges, scale_slack
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record
from ..control_flow import Value, Variable, loop, when
from ..epilogue.staged import PHASES, StagedEpilogue, epilogue_maps
from ..operands import operand_maps
from ..pipeline import Pipeline, TmaProducer
from ..scheduler import least
from ..split_k import Sums
from .block import PersistentBlock
from .consumers import make_consumer
from .edges import EdgeProducer
from .mainloop import Consumer, Pacer


def tensor_maps(spec: KernelSpec, args: Record) -> Any:
    """On the host."""
    return [operand_maps(spec, args), epilogue_maps(spec, args)]


class Block(PersistentBlock):
    def __init__(self, spec: KernelSpec, args: Record, maps: Any) -> None:
        super().__init__(spec, args, maps[0])
        self._epilogue_maps = maps[1]

    def _make_pipeline(self, first_peer: Value) -> Pipeline:
        return Pipeline(self._spec, self._storage, first_peer)

    def _producer_class(self) -> type[TmaProducer]:
        return EdgeProducer if moves_edges(self._spec) else TmaProducer

    def _multiply(self) -> None:
        shape, warp, scheduler = self._shape, self._warp, self._scheduler
        warp_group, ragged = warp >> 2, self._spec.ragged
        first_row = 0 if self._is_pingpong else warp_group * shape.mma_rows
        consumer = make_consumer(self._pipeline, self._args, first_row)
        epilogue = StagedEpilogue(
            self._spec,
            self._args,
            self._epilogue_maps,
            consumer.accumulators,
            staging=self._storage.staging[warp],
            barriers=self._warp_barriers,
        )
        cute.arch.griddepcontrol_wait()
        if self._is_pingpong:
            consumer.skip(warp_group * self._work_tile(Int32(0)).steps)

        first, stride = (warp_group, 2) if self._is_pingpong else (0, 1)
        with loop(first, scheduler.length, stride) as index:
            work = self._work_tile(index)
            is_whole = Boolean(bool(ragged) or work.steps == self._split.k_steps)
            warp_row = first_row + (warp & 3) * STRIP_ROWS
            if self._is_pingpong:
                # While it waits for its turn: after that, any delay idles the tensor cores.
                epilogue.begin(self._origin(work.tile), warp_row)
                epilogue.request_inputs()
                self._storage.turns[warp_group].wait(((index >> 1) ^ warp_group ^ 1) & 1)
            if scale_slack(self._spec):
                consumer.turn_to_group(self._tiling.routing.entry(work.tile).start)
            consumer.start(epilogue.store_waiting)
            done = 1 + self._finish_deferred(consumer, epilogue, work.steps)

            if not self._is_pingpong:
                epilogue.begin(self._origin(work.tile), warp_row)
                with when(is_whole):
                    epilogue.request_inputs()
            with loop(done, ptx.uniform(work.steps) if self._spec.promotes else work.steps):
                consumer.step()
            if self._is_pingpong:
                self._storage.turns[warp_group ^ 1].arrive(only_if=cute.arch.lane_idx() == 0)
            next_steps = self._work_tile(index + 1).steps
            consumer.finish()

            is_complete = Variable(True, Boolean)
            if self._is_pingpong:
                consumer.skip(next_steps)
            elif not ragged:
                with when(~is_whole):
                    sums = Sums(consumer.accumulators, 1, shape.accumulators)
                    is_complete.value = self._reduce(sums, work.tile)
                    with when(is_complete.value):
                        epilogue.request_inputs()
            epilogue.end(is_complete.value, next_steps)
        consumer.close()
        epilogue.close()

    def _finish_deferred(
        self, consumer: Consumer, epilogue: StagedEpilogue, tile_steps: Value
    ) -> Value:
        """Finish the previous tile between K steps of this one. Returns how many that took."""
        if not self._shape.deferred_chunks:
            return 0
        first = epilogue.first_deferred.value
        pauses = (self._shape.chunks - first) * PHASES
        # The first step is taken, and the last is kept to hide the loads of the bias.
        steps = least(pauses, (tile_steps - 2) * (tile_steps > 2))
        pacer = Pacer(consumer, steps, pauses)
        with loop(first, self._shape.chunks) as chunk:
            for _ in epilogue.finish_deferred(chunk):
                pacer.pause()
        return steps
