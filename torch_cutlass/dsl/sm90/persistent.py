"""Hopper's persistent, warp-specialised GEMM.

Cooperative consumers share each tile's rows. Pingpong has two that take whole tiles in turn.

warps              role
1-3 warp groups    consumers ("math warps"): the WGMMA mainloop, then the epilogue
the next warp      producer: TMA loads, multicast among the cluster's peers
0, 1 or 3 more     loader warps: block scales, or gathered rows of `a`

shared memory      holds
stages             a tile of `a` and one of `b` each; in the end, a cluster's split-K partial sums
staging            each math warp's epilogue buffers
barriers           1 KiB: the pipeline's ring, `turns`, `of_warp`
scales             each stage's block scales, then `scale_table`

mbarrier           completed by                                 awaited by
full[stage]        producer, loader warps, and their bytes      consumers
empty[stage]       each warp that read it, in every peer        producer, loader warps
turns[i]           the other warp group, after its last WGMMA   pingpong's warp group i
of_warp[w][0..3]   warp w, and an epilogue input's bytes        warp w
of_warp[w][4]      warp w, and the other blocks' partial sums   warp w
"""

from dataclasses import replace
from typing import Any

from cutlass import Boolean, Int32, cute

from ...catalog.epilogues.graph import STRIP_ROWS
from ...catalog.geometry import WARP_GROUP_WARPS, Geometry, geometry, scale_slack
from ...catalog.spec import KernelSpec
from .. import barriers
from ..arguments import Record
from ..control_flow import Value, Variable, branches, loop, when
from ..epilogue.staged import PHASES, StagedEpilogue, epilogue_maps
from ..epilogue.staging import MAX_INPUT_SLOTS
from ..groups import Origin
from ..loader_warps import LoaderWarp
from ..operands import operand_maps
from ..pipeline import Pipeline, TmaProducer, prefetch_descriptors
from ..scheduler import StreamKSplit, TileScheduler, WorkTile, choose, least
from ..shared_memory import SharedStorage
from ..split_k import reduce_in_cluster, reduce_in_workspace
from ..tiling import Tiling
from .consumers import make_consumer
from .mainloop import Consumer, Pacer

# TMA works in order, so more would hold up the first real loads.
PREFETCH_STEPS = 2
# Among a math warp's own barriers, this follows those of its epilogue's inputs.
PARTIAL_SUMS = MAX_INPUT_SLOTS


class Storage(SharedStorage):
    def _declare(self, shape: Geometry) -> None:
        self.turns = self._mbarriers(2)
        self.of_warp = self._mbarriers_by_warp(shape.math_warps, PARTIAL_SUMS + 1)


def _log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def tensor_maps(spec: KernelSpec, args: Record) -> Any:
    """On the host."""
    return [operand_maps(spec, args), epilogue_maps(spec, args)]


class Block:
    """What one thread block does."""

    def __init__(self, spec: KernelSpec, args: Record, maps: Any) -> None:
        self._spec, self._args, self._shape = spec, args, geometry(spec)
        self._operand_maps, self._epilogue_maps = maps
        self._is_pingpong = spec.schedule == "pingpong"
        self._warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)

        # A cluster is `parts` sets of peers. Peers share operands; parts split K.
        rank = cute.arch.block_idx_in_cluster()
        self._peer, self._part = rank & (spec.cluster_size - 1), rank >> _log2(spec.cluster_size)

        self._storage = storage = Storage(self._shape)
        self._pipeline = Pipeline(spec, storage, first_peer=rank - self._peer)
        self._warp_barriers = storage.of_warp[self._warp]

        schedule, cluster = args.schedule, cute.arch.cluster_idx()[0]
        self._tiling = tiling = Tiling(spec, args, self._peer)
        # A cluster that splits K has one tile, and its parts are that tile's workers.
        self._parts = parts = 1 if spec.ragged else schedule.cluster_split
        self._worker, self._first_tile = (
            choose(parts > 1, self._part, cluster),
            cluster * (parts > 1),
        )
        self._split = StreamKSplit(
            tiles=choose(parts > 1, 1, tiling.tiles),
            k_steps=tiling.k_steps,
            workers=choose(parts > 1, parts, schedule.workers),
            whole_tiles=choose(parts > 1, 0, schedule.whole_tiles),
            stream_k_workers=choose(parts > 1, parts, schedule.stream_k_workers),
        )

    def run(self) -> None:
        self._prepare()
        loads, multiplies = branches(self._warp >= self._shape.math_warps)
        with loads:
            cute.arch.setmaxregister_decrease(self._shape.load_registers)
            with when(self._warp == self._shape.math_warps):
                self._load()
            if loaders := self._shape.loader_warps:
                loader_index = self._warp - self._shape.math_warps - 1
                with when((loader_index >= 0) & (loader_index < loaders)):
                    self._load_beside(loader_index)
        with multiplies:
            cute.arch.setmaxregister_increase(self._shape.math_registers)
            self._multiply()

    def _prepare(self) -> None:
        """Different warps do different things at once, since all of it delays the first load."""
        math_warps = self._shape.math_warps
        with when(self._warp == math_warps + 1):
            prefetch_descriptors(self._operand_maps)
        with when(self._warp == math_warps + 2):
            readers = WARP_GROUP_WARPS if self._is_pingpong else math_warps
            self._pipeline.init(readers * self._spec.cluster_size)
            if self._is_pingpong:
                barriers.init(self._storage.turns, arrivals=WARP_GROUP_WARPS)
        with when(self._warp < math_warps):
            barriers.init(self._warp_barriers, arrivals=1)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if self._spec.cluster_size > 1:
            cute.arch.cluster_arrive_relaxed()
        if ragged := self._spec.ragged:
            cute.arch.griddepcontrol_wait()
            self._tiling.read_routing(ragged)
            tiles = self._tiling.tiles
            self._split = replace(self._split, tiles=tiles, whole_tiles=tiles, stream_k_workers=0)
        self._scheduler = TileScheduler(self._split, self._worker)
        if self._spec.cluster_size > 1:
            cute.arch.cluster_wait()

    def _work_tile(self, index: Value) -> WorkTile:
        work = self._scheduler.work_tile(index)
        if self._spec.ragged != "k":
            return work
        return replace(work, steps=self._tiling.steps(work.tile, only_if=work.steps > 0))

    def _origin(self, tile: Value) -> Origin:
        return self._tiling.origin(tile if self._spec.ragged else self._first_tile + tile)

    def _load(self) -> None:
        tiling = self._tiling
        producer = TmaProducer(
            self._pipeline, self._args, self._operand_maps, tiling.is_b_read_once, tiling.position
        )
        with loop(0, self._scheduler.length) as index:
            work = self._work_tile(index)
            origin = self._origin(work.tile)
            with when(not self._spec.ragged and index == 0):
                early_steps = least(work.steps, PREFETCH_STEPS)
                producer.wait_for_previous_kernel(origin, work.first_step, early_steps)
            producer.load(origin, work.first_step, work.steps)
        producer.close()

    def _load_beside(self, loader_index: Value) -> None:
        loader = LoaderWarp(self._pipeline, self._args)
        cute.arch.griddepcontrol_wait()
        with loop(0, self._scheduler.length) as index:
            work = self._work_tile(index)
            loader.load(self._origin(work.tile), work.first_step, work.steps, loader_index)
        loader.close()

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
            consumer.start()
            done = 1 + self._finish_deferred(consumer, epilogue, work.steps)

            if not self._is_pingpong:
                epilogue.begin(self._origin(work.tile), warp_row)
                with when(is_whole):
                    epilogue.request_inputs()
            with loop(done, work.steps):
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
                    is_complete.value = self._reduce(consumer, work.tile)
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

    def _reduce(self, consumer: Consumer, tile: Value) -> Value:
        warps, peers = self._shape.math_warps, self._spec.cluster_size
        has_sum = Variable(False, Boolean)
        in_cluster, in_workspace = branches(self._parts > 1)
        with in_cluster:
            has_sum.value = reduce_in_cluster(
                consumer.accumulators,
                self._parts,
                self._part,
                lambda part: part * peers + self._peer,
                self._warp,
                memory=self._storage.stages.address,
                barrier=self._warp_barriers[PARTIAL_SUMS],
            )
        with in_workspace:
            has_sum.value = reduce_in_workspace(
                consumer.accumulators,
                self._args.schedule,
                self._split,
                self._worker,
                tile,
                warp=self._peer * warps + self._warp,
                warps=peers * warps,
            )
        return has_sum.value
