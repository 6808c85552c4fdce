"""Hopper's GEMM for few tokens, which is bound by reading the weights.

The weights are WGMMA's rows and the tokens its columns, so a tile can be as few as 8 tokens.
A cluster computes one tile: its blocks split K, and add their partial sums in the order of rank.

warps              role, until all of them run the epilogue
1-2 warp groups    consumers ("math warps"): the WGMMA mainloop
the next warp      producer: TMA loads
0 or 1 more        loader warp: block scales, or gathered rows of `a`

shared memory      holds
stages             a tile of `a` and one of `b` each; in the end, FP32 partial sums by token
barriers           1 KiB: the pipeline's ring
scales             each stage's block scales

barrier            completed by                             awaited by
full[stage]        producer, loader warp, and their bytes   consumers
empty[stage]       each math warp                           producer, loader warp
named 1            math warps, done with the stages         math warps, to write partial sums
block or cluster   all, once the partial sums are written   all, to read them
cluster            all, once they are read                  all, to exit (only if K is split)
"""

from collections.abc import Iterator, Sequence
from typing import Any

from cutlass import Float32, Int32, cute

from ...catalog.dtypes import DTYPES
from ...catalog.epilogues.graph import RESULT, ROW, STRIP_ROWS
from ...catalog.geometry import (
    MAX_CLUSTER,
    PARTIAL_PADDING,
    QUAD,
    WARP_THREADS,
    WGMMA_ROWS,
    Geometry,
    geometry,
)
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record, address_of, cluster_parts, is_present
from ..barriers import NamedBarrier
from ..control_flow import Registers, Value, branches, loop, when
from ..epilogue.direct import DirectEpilogue, Quads
from ..epilogue.lowering import Lowering
from ..groups import Origin, Routing
from ..loader_warps import LoaderWarp
from ..operands import operand_maps, operands_of
from ..pipeline import Pipeline, TmaProducer, prefetch_descriptors
from ..scheduler import Raster, ceil_div, least
from ..shared_memory import SharedStorage
from .consumers import make_consumer

# Of a block's weights: about what memory can deliver while the previous kernel ends.
PREFETCH_BYTES = 80 * 1024

tensor_maps = operand_maps


def drained_barrier(shape: Geometry) -> NamedBarrier:
    return NamedBarrier(1, shape.math_warps * WARP_THREADS)


def prefetch_rows(spec: KernelSpec, args: Record, column: Value, batch: Value) -> None:
    """A column of each row vector, such as a bias. Its miss would take a fifth of a small call."""
    lowering = Lowering(spec, args)
    for port in (port for port in spec.epilogue.inputs if port.kind == ROW):
        matrix = lowering.matrix(port.name)
        for dtype in lowering.dtypes(port):
            bits = 16 if port.dtype == RESULT and dtype != "f32" else DTYPES[dtype].bits
            is_there = is_present(matrix) & (column < Int32(args.n))
            address = address_of(matrix, batch, 0, column, bits)
            ptx.effect("prefetch.global.L1 [{$r0}];", address, only_if=is_there)


class Block:
    """What one thread block does."""

    def __init__(self, spec: KernelSpec, args: Record, maps: Any) -> None:
        self._spec, self._args, self._maps, self._shape = spec, args, maps, geometry(spec)
        self._thread = cute.arch.thread_idx()[0]
        self._warp = cute.arch.make_warp_uniform(self._thread >> 5)
        storage = SharedStorage(self._shape)
        self._pipeline, self._partials = Pipeline(spec, storage), storage.stages.address

        self._tile, self._rank = cute.arch.cluster_idx()[0], cute.arch.block_idx_in_cluster()
        self._splits, k_steps = cluster_parts(args), ceil_div(Int32(args.k), spec.tile[2])
        self._first_step = self._rank * k_steps // self._splits
        self._steps = (self._rank + 1) * k_steps // self._splits - self._first_step

    def run(self) -> None:
        """Tiles that share weights are neighbours, so that they run together."""
        args, tokens, columns = self._args, self._spec.tile[0], self._shape.out_columns
        tiles_m, tiles_n = ceil_div(Int32(args.m), tokens), ceil_div(Int32(args.n), columns)
        if not self._spec.ragged:
            weights = self._tile // tiles_m
            batch = weights // tiles_n
            row, column = (self._tile - weights * tiles_m) * tokens, weights - batch * tiles_n
            self._compute(Origin(row, column * columns, batch, 0, Int32(args.m)))
            return
        cute.arch.griddepcontrol_wait()
        routing = Routing("m", args.groups.table, Raster(tiles_m, tiles_n, 1, 1), tokens)
        with when(self._tile < routing.tiles):
            (group, start, end, _), along_m, along_n = routing.place(self._tile)
            self._compute(Origin(start + along_m * tokens, along_n * columns, group, start, end))

    def _compute(self, origin: Origin) -> None:
        self._origin = origin
        is_producer = self._warp == self._shape.math_warps
        with when(is_producer):
            prefetch_descriptors(self._maps)
        with when(self._warp == 0):
            self._pipeline.init(self._shape.math_warps)
            cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        loads, multiplies = branches(self._warp >= self._shape.math_warps)
        with loads:
            with when(is_producer):
                self._load()
            if self._shape.loader_warps:
                with when(~is_producer):
                    cute.arch.griddepcontrol_wait()
                    loader = LoaderWarp(self._pipeline, self._args)
                    loader.load(origin, self._first_step, self._steps, 0)
                    loader.close()
        with multiplies:
            self._multiply()

        alone, shared = branches(self._splits == 1)
        with alone:
            cute.arch.sync_threads()
        with shared:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        DirectEpilogue(self._spec, self._args).run(self._quads)
        # No block may leave while another still reads its sums.
        with when(self._splits > 1):
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    def _load(self) -> None:
        is_b_read_once = self._origin.end - self._origin.start <= self._spec.tile[0]
        producer = TmaProducer(self._pipeline, self._args, self._maps, is_b_read_once)
        if not self._spec.ragged:
            early_steps = least(self._steps, PREFETCH_BYTES // operands_of(self._spec)[1].bytes)
            producer.wait_for_previous_kernel(self._origin, self._first_step, early_steps)
        producer.load(self._origin, self._first_step, self._steps)
        producer.close()

    def _multiply(self) -> None:
        shape = self._shape
        first_row = (self._warp >> 2) * shape.mma_rows
        consumer = make_consumer(self._pipeline, self._args, first_row)
        cute.arch.griddepcontrol_wait()
        with when(self._thread < shape.out_columns):
            column, batch = self._origin.column + self._thread, self._origin.batch
            prefetch_rows(self._spec, self._args, column, batch)
        consumer.start()
        with loop(1, self._steps):
            consumer.step()
        consumer.finish()

        # The sums take the stages' place, so every warp must have finished reading those.
        drained_barrier(shape).sync()
        lane = cute.arch.lane_idx()
        corner = self._partial(
            (lane & 3) * 2, first_row + (self._warp & 3) * STRIP_ROWS + (lane >> 2)
        )
        for index, value in enumerate(consumer.accumulators.read()):
            strip, in_strip = divmod(index, shape.mma_columns // 2)
            token = in_strip // 4 * 8 + in_strip % 2
            weight = strip * WGMMA_ROWS + in_strip % 4 // 2 * 8
            ptx.store("shared", self._partials + corner + self._partial(token, weight), value)

    def _partial(self, token: Value, weight: Value) -> Value:
        return 4 * (token * (self._spec.tile[1] + PARTIAL_PADDING) + weight)

    def _quads(self, dtype: str) -> Iterator[Quads]:
        """A run-time loop over this thread's share of the tile."""
        shape, (row, column, batch, _, end) = self._shape, self._origin
        row_quads = shape.out_columns // QUAD
        quads = least(end - row, self._spec.tile[0]) * row_quads
        first = self._rank * shape.threads + self._thread
        with loop(first, quads, self._splits * shape.threads) as quad:
            token, weight = quad >> (row_quads.bit_length() - 1), (quad & (row_quads - 1)) * QUAD
            products = [
                self._sum(self._partials + self._partial(token, weight + half * shape.out_columns))
                for half in range(self._spec.epilogue.products)
            ]
            rounded = [ptx.pack(dtype, product) for product in products]
            yield Quads(column + weight, batch, [(row + token, True)], rounded)

    def _sum(self, address: Value) -> Sequence[Value]:
        total = Registers(Float32, QUAD)
        alone, shared = branches(self._splits == 1)
        with alone:
            total.write(ptx.load_floats("shared", address, QUAD))
        with shared:
            terms = [
                ptx.load_floats(
                    "shared::cluster",
                    ptx.in_block(address, least(rank, self._splits - 1)),
                    QUAD,
                    only_if=rank < self._splits,
                )
                for rank in range(MAX_CLUSTER)
            ]
            total.write(terms[0])
            for term in terms[1:]:
                total.write([ptx.add(*pair) for pair in zip(total.read(), term, strict=True)])
        return total.read()
