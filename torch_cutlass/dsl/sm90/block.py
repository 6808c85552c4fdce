"""What Hopper's persistent kernels share: the warps' roles, the tile scheduler and the K splits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cutlass import Boolean, cute

from ...catalog.geometry import MAX_STAGES, WARP_GROUP_WARPS, Geometry, geometry
from ...catalog.spec import KernelSpec
from .. import barriers
from ..arguments import Record
from ..control_flow import Value, Variable, branches, loop, when
from ..epilogue.staging import MAX_INPUT_SLOTS
from ..groups import Origin
from ..loader_warps import LoaderWarp
from ..pipeline import Pipeline, TmaProducer, prefetch_descriptors
from ..scheduler import StreamKSplit, TileScheduler, WorkTile, choose, least
from ..shared_memory import SharedStorage
from ..split_k import Sums, reduce_in_cluster, reduce_in_workspace
from ..tiling import Tiling

# TMA works in order, so more would hold up the first real loads.
PREFETCH_STEPS = 2
# Among a math warp's own barriers, this follows those of its epilogue's inputs.
PARTIAL_SUMS = MAX_INPUT_SLOTS


class Storage(SharedStorage):
    def _declare(self, shape: Geometry) -> None:
        self.turns = self._mbarriers(2)
        self.of_warp = self._mbarriers_by_warp(shape.math_warps, PARTIAL_SUMS + 1)
        self.edge_offsets = self._buffers(MAX_STAGES, 4, alignment=4)


def _log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


class PersistentBlock(ABC):
    """What one thread block does."""

    def __init__(
        self, spec: KernelSpec, args: Record, maps: Sequence[Any], tokens: Value = None
    ) -> None:
        """`maps` are those of the operands, and `tokens` is for the Tiling."""
        self._spec, self._args, self._shape = spec, args, geometry(spec)
        self._operand_maps = maps
        self._is_pingpong = spec.schedule == "pingpong"
        self._warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)

        # A cluster is `parts` sets of peers. Peers share operands; parts split K.
        rank = cute.arch.block_idx_in_cluster()
        self._peer, self._part = rank & (spec.cluster_size - 1), rank >> _log2(spec.cluster_size)

        self._storage = storage = Storage(self._shape)
        self._pipeline = self._make_pipeline(first_peer=rank - self._peer)
        self._warp_barriers = storage.of_warp[self._warp]

        schedule, cluster = args.schedule, cute.arch.cluster_idx()[0]
        self._tiling = tiling = Tiling(spec, args, self._peer, tokens)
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
            self._prefetch_descriptors()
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
        if self._spec.limited_axis:
            cute.arch.griddepcontrol_wait()
            self._split = self._tiling.read_limit(self._split, is_in_cluster=self._parts > 1)
        self._scheduler = TileScheduler(self._split, self._worker)
        if self._spec.cluster_size > 1:
            cute.arch.cluster_wait()

    def _prefetch_descriptors(self) -> None:
        prefetch_descriptors(self._operand_maps)

    def _work_tile(self, index: Value) -> WorkTile:
        work = self._scheduler.work_tile(index)
        if self._spec.ragged != "k":
            return work
        if self._spec.has_k_blocks:
            return WorkTile(work.tile, *self._tiling.blocks(work.tile, only_if=work.steps > 0))
        return replace(work, steps=self._tiling.steps(work.tile, only_if=work.steps > 0))

    def _origin(self, tile: Value) -> Origin:
        return self._tiling.origin(tile if self._spec.ragged else self._first_tile + tile)

    def _loader_origin(self, tile: Value) -> Origin:
        return self._origin(tile)

    def _load(self) -> None:
        kind, tiling = self._producer_class(), self._tiling
        producer = kind(
            self._pipeline, self._args, self._operand_maps, tiling.is_b_read_once, tiling.position
        )
        with loop(0, self._scheduler.length) as index:
            work = self._work_tile(index)
            origin = producer.aim(self._origin(work.tile))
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
            loader.load(self._loader_origin(work.tile), work.first_step, work.steps, loader_index)
        loader.close()

    @abstractmethod
    def _make_pipeline(self, first_peer: Value) -> Pipeline: ...

    @abstractmethod
    def _producer_class(self) -> type[TmaProducer]: ...

    @abstractmethod
    def _multiply(self) -> None:
        """All that the math warps do."""

    def _reduce(self, sums: Sums, tile: Value) -> Value:
        warps, peers = self._shape.math_warps, self._spec.cluster_size
        has_sum = Variable(False, Boolean)
        in_cluster, in_workspace = branches(self._parts > 1)
        with in_cluster:
            has_sum.value = reduce_in_cluster(
                sums,
                self._parts,
                self._part,
                lambda part: part * peers + self._peer,
                self._warp,
                memory=self._storage.stages.address,
                barrier=self._warp_barriers[PARTIAL_SUMS],
            )
        with in_workspace:
            has_sum.value = reduce_in_workspace(
                sums,
                self._args.schedule,
                self._split,
                self._worker,
                tile,
                warp=self._peer * warps + self._warp,
                warps=peers * warps,
            )
        return has_sum.value
