"""The persistent, warp-specialised GEMM: one warp loads, and one to three warp groups multiply.

In the cooperative schedule the groups share each tile's rows. In the pingpong schedule two groups
take whole tiles in turn, so that one multiplies while the other stores.
"""

from dataclasses import replace
from typing import Any

from cutlass import Boolean, Int32, cute

from ...catalog.epilogues import STRIP_ROWS
from ...catalog.geometry import GROUP_WARPS, geometry, scale_slack
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record
from ..epilogue import PHASES, Epilogue, epilogue_maps
from ..flow import Value, Variable, branches, loop, when
from ..groups import Origin, Routing
from ..partials import gather_in_cluster, gather_in_workspace
from ..scheduler import Division, Itinerary, Raster, Segment, ceil_div, choose, least
from ..staging import MAX_INPUT_SLOTS
from .consumers import make_consumer
from .helper import Helper
from .mainloop import (
    PIPELINE_BARRIER_BYTES,
    Consumer,
    Pacer,
    Pipeline,
    Producer,
    prefetch_descriptors,
)
from .operands import operand_maps

# TMA works in order, so more would hold up the first real loads.
PREFETCH_STEPS = 2
# A math warp's own: for its epilogue's inputs, then one for partial sums.
WARP_BARRIERS = MAX_INPUT_SLOTS + 1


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
        rank, (cluster_m, cluster_n, _) = cute.arch.block_idx_in_cluster(), spec.cluster
        self._peer, self._part = rank & (spec.cluster_size - 1), rank >> _log2(spec.cluster_size)
        self._position = (self._peer & (cluster_m - 1), self._peer >> _log2(cluster_m))

        shape, memory = self._shape, ptx.shared_memory()
        self._staging = memory + shape.stages * shape.stage_bytes
        barriers = self._staging + shape.math_warps * shape.staging_bytes
        self._pipeline = Pipeline(spec, memory, barriers, first_peer=rank - self._peer)
        self._turns = barriers + PIPELINE_BARRIER_BYTES
        self._warp_barriers = self._turns + 8 * (2 + self._warp * WARP_BARRIERS)

        schedule, cluster = args.schedule, cute.arch.cluster_idx()[0]
        tiles_m = ceil_div(Int32(args.m), spec.tile[0] * cluster_m)
        tiles_n = ceil_div(Int32(args.n), shape.out_columns * cluster_n)
        self._raster = Raster(tiles_m, tiles_n, schedule.along_m, schedule.group)
        # A cluster that splits K has one tile, and its parts are that tile's workers.
        self._parts = parts = 1 if spec.ragged else schedule.cluster_split
        self._worker, self._first_tile = (
            choose(parts > 1, self._part, cluster),
            cluster * (parts > 1),
        )
        self._division = Division(
            tiles=choose(parts > 1, 1, Int32(args.batch) * tiles_m * tiles_n),
            k_steps=ceil_div(Int32(args.k), spec.tile[2]),
            workers=choose(parts > 1, parts, schedule.workers),
            whole_tiles=choose(parts > 1, 0, schedule.whole_tiles),
            sharers=choose(parts > 1, parts, schedule.sharers),
        )

    def run(self) -> None:
        self._prepare()
        loads, multiplies = branches(self._warp >= self._shape.math_warps)
        with loads:
            cute.arch.setmaxregister_decrease(self._shape.load_registers)
            with when(self._warp == self._shape.math_warps):
                self._load()
            if helpers := self._shape.helper_warps:
                helper = self._warp - self._shape.math_warps - 1
                with when((helper >= 0) & (helper < helpers)):
                    self._help(helper)
        with multiplies:
            cute.arch.setmaxregister_increase(self._shape.math_registers)
            self._multiply()

    def _prepare(self) -> None:
        """Different warps do different things at once, since all of it delays the first load."""
        math_warps = self._shape.math_warps
        with when(self._warp == math_warps + 1):
            prefetch_descriptors(self._operand_maps)
        with when(self._warp == math_warps + 2):
            self._pipeline.init(GROUP_WARPS if self._is_pingpong else math_warps)
            if self._is_pingpong:
                ptx.init_barriers(self._turns, 2, GROUP_WARPS)
        with when(self._warp < math_warps):
            ptx.init_barriers(self._warp_barriers, WARP_BARRIERS, arrivals=1)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if self._spec.cluster_size > 1:
            cute.arch.cluster_arrive_relaxed()
        if ragged := self._spec.ragged:
            cute.arch.griddepcontrol_wait()
            rows = self._spec.tile[0] * self._spec.cluster[0]
            self._routing = Routing(ragged, self._args.groups.table, self._raster, rows)
            tiles = self._routing.tiles
            self._division = replace(self._division, tiles=tiles, whole_tiles=tiles, sharers=0)
        self._itinerary = Itinerary(self._division, self._worker)
        if self._spec.cluster_size > 1:
            cute.arch.cluster_wait()

    def _segment(self, index: Value) -> Segment:
        segment = self._itinerary.segment(index)
        if self._spec.ragged != "k":
            return segment
        entry = self._routing.entry(segment.tile, only_if=segment.steps > 0)
        depth = self._spec.tile[2]
        steps = (entry.end - entry.start + depth - 1) // depth
        return replace(segment, steps=cute.arch.make_warp_uniform(steps))

    def _origin(self, tile: Value) -> Origin:
        """Of this block's part of its cluster's tile."""
        spec, start, end = self._spec, None, None
        if spec.ragged:
            (batch, start, end, _), along_m, along_n = self._routing.place(tile)
        else:
            batch, along_m, along_n = self._raster.place(self._first_tile + tile)
        row = (along_m * spec.cluster[0] + self._position[0]) * spec.tile[0]
        column = (along_n * spec.cluster[1] + self._position[1]) * self._shape.out_columns
        return Origin(row + start if spec.ragged == "m" else row, column, batch, start, end)

    def _load(self) -> None:
        # Two tiles along M run side by side, and so read `b` as one.
        is_b_read_once = self._raster.tiles_m * self._spec.cluster[0] <= 2
        producer = Producer(
            self._pipeline, self._args, self._operand_maps, is_b_read_once, self._position
        )
        with loop(0, self._itinerary.length) as index:
            segment = self._segment(index)
            origin = self._origin(segment.tile)
            with when(not self._spec.ragged and index == 0):
                early_steps = least(segment.steps, PREFETCH_STEPS)
                producer.wait_for_previous_kernel(origin, segment.first_step, early_steps)
            producer.load(origin, segment.first_step, segment.steps)
        producer.close()

    def _help(self, helper: Value) -> None:
        loader = Helper(self._pipeline, self._args)
        cute.arch.griddepcontrol_wait()
        with loop(0, self._itinerary.length) as index:
            segment = self._segment(index)
            loader.help(self._origin(segment.tile), segment.first_step, segment.steps, helper)
        loader.close()

    def _multiply(self) -> None:
        shape, warp, itinerary = self._shape, self._warp, self._itinerary
        group, ragged = warp >> 2, self._spec.ragged
        first_row = 0 if self._is_pingpong else group * shape.mma_rows
        consumer = make_consumer(self._pipeline, self._args, first_row)
        epilogue = Epilogue(
            self._spec,
            self._args,
            self._epilogue_maps,
            consumer.accumulators,
            staging=self._staging + warp * shape.staging_bytes,
            barriers=self._warp_barriers,
        )
        cute.arch.griddepcontrol_wait()
        if self._is_pingpong:
            consumer.skip(group * self._segment(Int32(0)).steps)

        first, stride = (group, 2) if self._is_pingpong else (0, 1)
        with loop(first, itinerary.length, stride) as index:
            segment = self._segment(index)
            is_whole = Boolean(bool(ragged) or segment.steps == self._division.k_steps)
            if self._is_pingpong:
                ptx.wait(self._turns + 8 * group, ((index >> 1) ^ group ^ 1) & 1)
            if scale_slack(self._spec):
                consumer.turn_to_group(self._routing.entry(segment.tile).start)
            consumer.start()
            done = 1 + self._finish_held(consumer, epilogue, segment.steps)

            epilogue.begin(self._origin(segment.tile), first_row + (warp & 3) * STRIP_ROWS)
            with when(is_whole):
                epilogue.request_inputs()
            with loop(done, segment.steps):
                consumer.step()
            if self._is_pingpong:
                ptx.arrive(self._turns + 8 * (group ^ 1), only_if=cute.arch.lane_idx() == 0)
            next_steps = self._segment(index + 1).steps
            consumer.finish()

            is_complete = Variable(True, Boolean)
            if self._is_pingpong:
                consumer.skip(next_steps)
            elif not ragged:
                with when(~is_whole):
                    is_complete.value = self._gather(consumer, segment.tile)
                    with when(is_complete.value):
                        epilogue.request_inputs()
            epilogue.end(is_complete.value, next_steps)
        consumer.close()
        epilogue.close()

    def _finish_held(self, consumer: Consumer, epilogue: Epilogue, tile_steps: Value) -> Value:
        """Finish the previous tile between K steps of this one. Returns how many that took."""
        if not self._shape.held_chunks:
            return 0
        first = epilogue.first_held.value
        pauses = (self._shape.chunks - first) * PHASES
        # The first step is taken, and the last is kept to hide the loads of the bias.
        steps = least(pauses, (tile_steps - 2) * (tile_steps > 2))
        pacer = Pacer(consumer, steps, pauses)
        with loop(first, self._shape.chunks) as chunk:
            for _ in epilogue.finish_held(chunk):
                pacer.pause()
        return steps

    def _gather(self, consumer: Consumer, tile: Value) -> Value:
        warps, peers = self._shape.math_warps, self._spec.cluster_size
        has_sum = Variable(False, Boolean)
        in_cluster, in_workspace = branches(self._parts > 1)
        with in_cluster:
            has_sum.value = gather_in_cluster(
                consumer.accumulators,
                self._parts,
                self._part,
                lambda part: part * peers + self._peer,
                self._warp,
                memory=self._pipeline.address,
                barrier=self._warp_barriers + 8 * MAX_INPUT_SLOTS,
            )
        with in_workspace:
            has_sum.value = gather_in_workspace(
                consumer.accumulators,
                self._args.schedule,
                self._division,
                self._worker,
                tile,
                warp=self._peer * warps + self._warp,
                warps=peers * warps,
            )
        return has_sum.value
