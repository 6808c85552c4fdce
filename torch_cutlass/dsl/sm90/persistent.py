"""The persistent, warp-specialised GEMM: one warp loads, and one to three warp groups multiply.

In the cooperative schedule the groups share each tile's rows. In the pingpong schedule two groups
take whole tiles in turn, so that one multiplies while the other stores.
"""

from typing import Any

from cutlass import Boolean, Int32, cute

from ...catalog.epilogues import STRIP_ROWS
from ...catalog.geometry import GROUP_WARPS, geometry
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record
from ..epilogue import Epilogue, epilogue_maps
from ..flow import Value, Variable, branches, loop, when
from ..partials import gather_partials
from ..scheduler import Division, Itinerary, Raster, ceil_div, least
from ..staging import MAX_INPUT_SLOTS
from .mainloop import PIPELINE_BARRIER_BYTES, Consumer, Pipeline, Producer
from .operands import operand_maps


def configure(spec: KernelSpec, args: Record) -> tuple[Any, Value, Value]:
    """On the host: the tensor maps, the clusters to launch and their size."""
    maps = [operand_maps(spec, args), epilogue_maps(spec, args)]
    return maps, args.schedule.workers, spec.cluster_size


class Block:
    """What one thread block does."""

    def __init__(self, spec: KernelSpec, args: Record, maps: Any) -> None:
        self._spec, self._args, self._shape = spec, args, geometry(spec)
        self._operand_maps, self._epilogue_maps = maps
        self._is_pingpong = spec.schedule == "pingpong"
        self._warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)

        shape, memory = self._shape, ptx.shared_memory()
        self._staging = memory + shape.stages * shape.stage_bytes
        barriers = self._staging + shape.math_warps * shape.staging_bytes
        self._pipeline = Pipeline(spec, memory, barriers)
        self._turns = barriers + PIPELINE_BARRIER_BYTES
        self._input_barriers = self._turns + 8 * (2 + self._warp * MAX_INPUT_SLOTS)

        block, (cluster_m, cluster_n, _) = cute.arch.block_idx()[0], spec.cluster
        self._worker, self._rank = block // spec.cluster_size, block & (spec.cluster_size - 1)
        self._position = (self._rank & (cluster_m - 1), self._rank // cluster_m)
        schedule = args.schedule
        tiles_m = ceil_div(Int32(args.m), spec.tile[0] * cluster_m)
        tiles_n = ceil_div(Int32(args.n), shape.out_columns * cluster_n)
        self._raster = Raster(tiles_m, tiles_n, schedule.along_m, schedule.group)
        self._division = Division(
            tiles=Int32(args.batch) * tiles_m * tiles_n,
            k_steps=ceil_div(Int32(args.k), spec.tile[2]),
            workers=schedule.workers,
            whole_tiles=schedule.whole_tiles,
            sharers=schedule.sharers,
        )
        self._itinerary = Itinerary(self._division, self._worker)

    def run(self) -> None:
        self._init_barriers()
        loads, multiplies = branches(self._warp >= self._shape.math_warps)
        with loads:
            cute.arch.setmaxregister_decrease(self._shape.load_registers)
            with when(self._warp == self._shape.math_warps):
                self._load()
        with multiplies:
            cute.arch.setmaxregister_increase(self._shape.math_registers)
            self._multiply()

    def _init_barriers(self) -> None:
        math_warps = self._shape.math_warps
        with when(self._warp < math_warps):
            ptx.init_barriers(self._input_barriers, MAX_INPUT_SLOTS, arrivals=1)
        with when(self._warp == math_warps):
            self._pipeline.init(GROUP_WARPS if self._is_pingpong else math_warps)
            if self._is_pingpong:
                ptx.init_barriers(self._turns, 2, GROUP_WARPS)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if self._spec.cluster_size > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    def _origin(self, tile: Value) -> tuple[Value, Value, Value]:
        """This block's first row, first column and batch in its cluster's tile."""
        batch, along_m, along_n = self._raster.place(tile)
        row = (along_m * self._spec.cluster[0] + self._position[0]) * self._spec.tile[0]
        column = (along_n * self._spec.cluster[1] + self._position[1]) * self._shape.out_columns
        return row, column, batch

    def _load(self) -> None:
        producer = Producer(self._pipeline, self._operand_maps, self._position)
        with loop(0, self._itinerary.length) as index:
            segment = self._itinerary.segment(index)
            origin = self._origin(segment.tile)
            with when(index == 0):
                for side in range(2):
                    steps = least(segment.steps, self._shape.stages)
                    producer.prefetch(side, origin, segment.first_step, steps)
                cute.arch.griddepcontrol_wait()
                cute.arch.griddepcontrol_launch_dependents()
            producer.load(origin, segment.first_step, segment.steps)
        if self._spec.cluster_size > 1:
            producer.close()

    def _multiply(self) -> None:
        shape, warp, itinerary = self._shape, self._warp, self._itinerary
        group = warp >> 2
        first_row = 0 if self._is_pingpong else group * shape.mma_rows
        consumer = Consumer(self._pipeline, first_row)
        epilogue = Epilogue(
            self._spec,
            self._args,
            self._epilogue_maps,
            consumer.accumulators,
            staging=self._staging + warp * shape.staging_bytes,
            barriers=self._input_barriers,
        )
        cute.arch.griddepcontrol_wait()
        if self._is_pingpong:
            consumer.skip(group * self._division.k_steps)

        first, stride = (group, 2) if self._is_pingpong else (0, 1)
        with loop(first, itinerary.length, stride) as index:
            segment = itinerary.segment(index)
            is_whole = segment.steps == self._division.k_steps
            if self._is_pingpong:
                ptx.wait(self._turns + 8 * group, ((index >> 1) ^ group ^ 1) & 1)
            consumer.start()
            first_held = epilogue.first_held.value
            if shape.held_chunks:
                with loop(first_held, shape.chunks) as chunk:
                    consumer.step()
                    epilogue.finish_held(chunk)

            row, column, batch = self._origin(segment.tile)
            epilogue.begin((column, row + first_row + (warp & 3) * STRIP_ROWS, batch))
            with when(is_whole):
                epilogue.request_inputs()
            with loop(1 + shape.chunks - first_held, segment.steps):
                consumer.step()
            if self._is_pingpong:
                ptx.arrive(self._turns + 8 * (group ^ 1), only_if=cute.arch.lane_idx() == 0)
            consumer.finish()

            is_complete = Variable(True, Boolean)
            if self._is_pingpong:
                consumer.skip(segment.steps)
            else:
                with when(~is_whole):
                    is_complete.value = self._gather(consumer, segment.tile)
                    with when(is_complete.value):
                        epilogue.request_inputs()
            next_steps = itinerary.segment(index + 1).steps
            epilogue.end(is_complete.value, next_steps - Int32(next_steps > 0))
        epilogue.close()

    def _gather(self, consumer: Consumer, tile: Value) -> Value:
        warps = self._shape.math_warps
        return gather_partials(
            consumer.accumulators,
            self._args.schedule,
            self._division,
            self._worker,
            tile,
            warp=self._rank * warps + self._warp,
            warps=self._spec.cluster_size * warps,
        )
