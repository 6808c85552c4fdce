"""Blackwell's persistent, warp-specialised GEMM. In a 2-SM pair, the first block is the leader.

warps              role
4 or 8             epilogue ("math warps"): from TMEM to registers, then Hopper's epilogue
the next 4         TMA producer; MMA warp, which owns TMEM; tile scheduler, in block 0; idle
0 or 4 more        loader warps: gathered rows of `a`

shared memory      holds
stages             a tile of `a` and one of `b` each
staging            each epilogue warp's buffers
barriers           1 KiB: the pipeline's ring, then the fields of storage.py
scales             each stage's MX or NVFP4 scales

barrier              completed by                                     awaited by
full[stage]          producer, loader warps, bytes; a pair's relay    MMA warp
empty[stage]         the commit of each MMA warp that read the load   producer, loader warps
accumulators.full    the leader's commit                              epilogue warps
accumulators.empty   epilogue warps, of both blocks of a pair         the leader's MMA warp
tile_ring.full       tile scheduler, in every block                   all other working warps
tile_ring.empty      those warps of every block, in block 0           tile scheduler
started              block 0's producer, as it starts a tile          tile scheduler
answered             tile scheduler, and a cancellation's bytes       tile scheduler
inputs[w]            warp w, and an epilogue input's bytes            warp w
named 1              MMA and epilogue warps: TMEM is allocated        the same
named 2, or cluster  all: TMEM may be freed                           all
"""

from typing import Any

from cutlass import Boolean, Int32, cute

from ...catalog.geometry import WARP_GROUP_THREADS, WARP_GROUP_WARPS, WARP_THREADS, geometry
from ...catalog.spec import KernelSpec
from ...catalog.tensor_memory import tensor_memory
from .. import barriers, ptx
from ..arguments import Record
from ..barriers import NamedBarrier
from ..control_flow import Value, branches, when
from ..epilogue.staged import StagedEpilogue, epilogue_maps
from ..loader_warps import LoaderWarp
from ..operands import operand_maps
from ..pipeline import Pipeline, TmaProducer, prefetch_descriptors
from ..tiling import Tiling
from . import instructions
from .accumulators import AccumulatorPipeline, AccumulatorReader, Share
from .atoms import AtomProducer, atom_maps
from .factors import ScaleFactors
from .mainloop import MmaWarp
from .storage import Storage
from .tile_scheduler import TileQueue

PRODUCER, MMA, SCHEDULER = range(3)
# By the warp groups of a block: the registers of an epilogue's thread and of any other.
# Two warp groups have all that a thread can address.
REGISTERS = {3: (216, 72), 4: (200, 56)}


def tensor_maps(spec: KernelSpec, args: Record) -> Any:
    """On the host."""
    scales = [atom_maps(spec, args)] if spec.scale_type else []
    return [operand_maps(spec, args) + scales, epilogue_maps(spec, args)]


class Block:
    """What one thread block does."""

    def __init__(self, spec: KernelSpec, args: Record, maps: Any) -> None:
        self._spec, self._args, self._shape = spec, args, geometry(spec)
        self._operand_maps, self._epilogue_maps = maps
        self._warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)
        self._role = self._warp - self._shape.math_warps
        self._rank = rank = cute.arch.block_idx_in_cluster()
        self._tiling = Tiling(spec, args, rank)

        self._storage = storage = Storage(spec)
        self._pipeline = Pipeline(spec, storage)
        self._queue = TileQueue(spec, storage, rank)
        self._buffers = AccumulatorPipeline(
            spec, storage.accumulators, leader=rank & -spec.mma_blocks
        )
        self._input_barriers = storage.inputs[self._warp]
        self._allocated = NamedBarrier(1, (self._shape.math_warps + 1) * WARP_THREADS)
        self._finished = NamedBarrier(2, self._shape.threads)

    def run(self) -> None:
        self._prepare()
        registers = REGISTERS.get(self._shape.threads // WARP_GROUP_THREADS)
        mainloop, epilogue = branches(self._role >= 0)
        with mainloop:
            if registers:
                cute.arch.setmaxregister_decrease(registers[1])
            self._run_mainloop_warps()
        with epilogue:
            if registers:
                cute.arch.setmaxregister_increase(registers[0])
            self._run_epilogue()
            self._sync_cluster()

    def _prepare(self) -> None:
        spec, shape = self._spec, self._shape
        with when(self._role == PRODUCER):
            prefetch_descriptors(self._operand_maps)
        with when(self._role == MMA):
            has_relay = (self._rank == self._buffers.leader) & (spec.mma_blocks > 1)
            in_row_or_column = spec.cluster[0] // spec.mma_blocks + spec.cluster[1] - 1
            self._pipeline.init(in_row_or_column, relays=Int32(has_relay))
            self._buffers.init()
        with when(self._role == SCHEDULER):
            self._queue.init(readers=shape.math_warps + 2 + shape.loader_warps)
        with when(self._role < 0):
            barriers.init(self._input_barriers, arrivals=1)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if spec.cluster_size > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        # Before tensor memory is taken, which the previous kernel may still need.
        cute.arch.griddepcontrol_wait()
        if spec.ragged:
            self._tiling.read_routing(spec.ragged)

    def _run_mainloop_warps(self) -> None:
        spec, columns = self._spec, tensor_memory(self._spec).allocated_columns
        with when(self._role == PRODUCER):
            self._load()
        with when(self._role == MMA):
            instructions.allocate(spec.mma_blocks, self._storage.tmem_address, columns)
            self._multiply()
        with when((self._role == SCHEDULER) & (self._rank == 0)):
            self._queue.schedule(self._args.schedule, self._tiling.tiles)
        if spec.gathers:
            with when(self._role >= WARP_GROUP_WARPS):
                self._gather()
        self._sync_cluster()
        with when(self._role == MMA):
            instructions.fence_after_sync()
            instructions.deallocate(
                spec.mma_blocks, ptx.load("shared", self._storage.tmem_address), columns
            )

    def _sync_cluster(self) -> None:
        """After this no warp of the cluster uses tensor memory, or signals to another block."""
        cute.arch.sync_warp()
        if self._spec.cluster_size > 1:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            self._finished.sync()

    def _tmem_address(self) -> Value:
        """The MMA warp, which allocated it, syncs with the epilogue warps."""
        instructions.fence_before_sync()
        self._allocated.sync()
        instructions.fence_after_sync()
        return cute.arch.make_warp_uniform(ptx.load("shared", self._storage.tmem_address))

    def _load(self) -> None:
        tiling, kind = self._tiling, AtomProducer if self._spec.scale_type else TmaProducer
        producer = kind(
            self._pipeline, self._args, self._operand_maps, tiling.is_b_read_once, tiling.position
        )
        with self._queue.tiles() as tile:
            self._queue.report_start()
            producer.load(tiling.origin(tile), 0, tiling.steps(tile))
        producer.close()

    def _gather(self) -> None:
        tiling, loader = self._tiling, LoaderWarp(self._pipeline, self._args)
        with self._queue.tiles() as tile:
            loader.load(tiling.origin(tile), 0, tiling.steps(tile), self._role - WARP_GROUP_WARPS)
        loader.close()

    def _multiply(self) -> None:
        tiling = self._tiling
        mma = MmaWarp(self._pipeline, self._buffers, self._tmem_address())
        with self._queue.tiles() as tile:
            steps, is_leader = tiling.steps(tile), self._rank == self._buffers.leader
            with when(is_leader):
                mma.multiply(steps, tiling.origin(tile).column if self._spec.scale_type else 0)
            if self._spec.mma_blocks > 1:
                with when(~is_leader):
                    mma.relay(steps)

    def _run_epilogue(self) -> None:
        spec, share = self._spec, Share.of(self._spec, self._warp)
        reader = AccumulatorReader(self._buffers, self._tmem_address(), share)
        epilogue = StagedEpilogue(
            spec,
            self._args,
            self._epilogue_maps,
            reader.accumulators,
            staging=self._storage.staging[self._warp],
            barriers=self._input_barriers,
        )
        with self._queue.tiles() as tile:
            origin = self._tiling.origin(tile)
            corner = origin._replace(
                row=origin.row + share.row, column=origin.column + share.column
            )
            epilogue.begin(corner, first_row=0)
            epilogue.request_inputs()
            factors = (
                ScaleFactors(spec, self._args, corner) if spec.dense_op == "scaled_gemm" else None
            )
            reader.take()
            if factors:
                factors.apply(reader.accumulators)
            epilogue.end(is_complete=Boolean(True), next_steps=Int32(0))
        epilogue.close()
