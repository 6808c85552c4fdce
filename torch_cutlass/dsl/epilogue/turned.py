"""A warp group's results in a swapped kernel, transposed by stmatrix and stored by TMA.

The group has 64 columns of each row, which is a whole line: lanes that store their own sums reach
only a quarter of one. A chunk is 32 rows, and goes through a ring of buffers. Each warp writes its
16 columns of a chunk, and then stores 8 of its rows. One named barrier for each chunk says both
that it is written and that the next buffer is free.
"""

from collections.abc import Mapping, Sequence

from cutlass import Boolean, Int32, cute

from ...catalog.dtypes import HALF_TYPES
from ...catalog.epilogues.graph import MATRIX, ROW, SCALAR, STRIP_ROWS, Output
from ...catalog.geometry import (
    TURNED_CHUNK_BYTES,
    WARP_GROUP_THREADS,
    WARP_GROUP_WARPS,
    WGMMA_ROWS,
    geometry,
)
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record, is_wide
from ..barriers import NamedBarrier
from ..control_flow import Registers, Value, Variable, branches, loop, when
from ..scheduler import ceil_div
from ..tma import Box, TensorMap, swizzled
from .loads import element, element_source, load_elements
from .lowering import Lowering, source
from .transpose import QUAD_TOKENS, SwappedTile

BOX = Box(WGMMA_ROWS, QUAD_TOKENS)
CHUNK_QUADS = WARP_GROUP_WARPS
CHUNK_ROWS = CHUNK_QUADS * QUAD_TOKENS


def can_turn(lowering: Lowering) -> bool:
    """Whether some calls need nothing but 16-bit matrices stored, after a bias at most."""
    stages, epilogue = lowering.stages, lowering.epilogue
    is_stored = [
        x.kind == MATRIX and lowering.dtype_of(x, lowering.spec.dtype_out) in HALF_TYPES
        for x in epilogue.outputs
    ]
    is_elementwise = not epilogue.has_pairs and all(x.kind == SCALAR for x in stages.tail.inputs)
    has_head = not (lowering.spec.operation.is_linear or stages.only_adds_biases)
    return all(is_stored) and is_elementwise and not has_head


def turned_maps(spec: KernelSpec, args: Record) -> dict[str, TensorMap]:
    """On the host."""
    lowering, sizes = Lowering(spec, args), (args.n, args.m, args.batch)
    return {
        output.name: BOX.tensor_map(x.data, sizes, (x.row_stride, x.batch_stride), store=True)
        for output in (spec.epilogue.outputs if can_turn(lowering) else ())
        for x in [lowering.matrix(output.name)]
    }


class TurnedEpilogue:
    def __init__(
        self,
        spec: KernelSpec,
        args: Record,
        maps: Mapping[str, TensorMap],
        staging: Value,
        warp: Value,
    ) -> None:
        """`staging` is where the first warp group's buffers start."""
        self._spec, self._args, self._maps, self._warp = spec, args, maps, warp
        self._shape, self._lowering = geometry(spec), Lowering(spec, args)
        self._bytes = WARP_GROUP_WARPS * self._shape.staging_bytes
        self._address, self._turn = staging + (warp >> 2) * self._bytes, Variable()
        self._strips = self._shape.strips // spec.epilogue.products
        rows = (x for x in self._lowering.stages.tile.inputs if x.kind == ROW)
        self._vectors = {port: Registers(Int32, 2 * self._strips) for port in rows}

    @property
    def serves(self) -> Value:
        """Whether it can finish this call's tiles."""
        lowering, stages = self._lowering, self._lowering.stages
        serves = Boolean(can_turn(lowering)) & (self._args.schedule.tma_stores != 0)
        if self._spec.operation.is_linear:
            serves &= ~is_wide(lowering.matrix("out"))
        return serves if stages.chunk.is_empty else serves & ~lowering.is_needed(stages.chunk)

    def begin(self, tile: SwappedTile) -> None:
        """Before the main loop, which hides the loads of the bias."""
        first = tile.corner.column + self._warp * STRIP_ROWS + (cute.arch.lane_idx() >> 2)
        pitch = self._shape.math_warps * STRIP_ROWS
        columns = [first + i * pitch + below for i in range(self._strips) for below in (0, 8)]
        places = [((x, 0, tile.origin.batch), x < Int32(self._args.n)) for x in columns]
        for port, words in self._vectors.items():
            load_elements(self._lowering, port, places, words)

    def finish(self, tile: SwappedTile) -> None:
        """All four warps must have their whole sums."""
        lowering, dtype = self._lowering, self._spec.dtype_out
        if not can_turn(lowering):
            return
        if not lowering.stages.tile.is_empty:
            with when(lowering.is_needed(lowering.stages.tile)):
                self._run_on_tile(tile.accumulators)
        plain, others = branches(self._spec.operation.is_linear and lowering.only_rounds)
        with plain:
            for strip in range(self._strips * self._spec.operation.is_linear):
                for chunk in range(ceil_div(self._shape.mma_columns, CHUNK_ROWS)):
                    with when(tile.tokens > chunk * CHUNK_ROWS):
                        words = ptx.pack(dtype, tile.sums(strip, chunk, CHUNK_QUADS))
                        self._send(tile, "out", strip, chunk, words)
        with (
            others,
            loop(0, self._strips) as strip,
            loop(0, ceil_div(tile.tokens, CHUNK_ROWS)) as chunk,
        ):
            self._run_tail(tile, strip, chunk)

    def close(self) -> None:
        ptx.wait_for_stores(0)

    def _run_on_tile(self, sums: Registers) -> None:
        lowering, stage = self._lowering, self._lowering.stages.tile
        length = len(sums) // self._shape.strips
        for strip in range(self._strips):
            firsts = range(strip * length, len(sums), self._strips * length)
            starts = zip(stage.starts, firsts, strict=True)
            sources = {node: source("f32", sums.read(first, length)) for node, first in starts}
            for port, words in self._vectors.items():
                upper, lower = (element(lowering, port, [x]) for x in words.read(2 * strip, 2))
                sources[port.node] = element_source(port, [upper, upper, lower, lower] * length)
            results = lowering.compute([(x, "f32") for x in stage.ends], sources, length // 2)
            for values, first in zip(results, firsts, strict=True):
                sums.write(values, first)

    def _run_tail(self, tile: SwappedTile, strip: Value, chunk: Value) -> None:
        lowering, dtype = self._lowering, self._spec.dtype_out
        outputs: Sequence[Output] = self._spec.epilogue.outputs
        starts = zip(
            lowering.stages.tail.starts, tile.chunk(strip, chunk, CHUNK_QUADS, dtype), strict=True
        )
        sources = {node: source(dtype, words) for node, words in starts}
        wanted = [(output.node, lowering.storage(output, dtype)) for output in outputs]
        results = lowering.compute(wanted, sources, 2 * CHUNK_QUADS, dtype)
        for output, words in zip(outputs, results, strict=True):
            with lowering.when_given(output):
                self._send(tile, output.name, strip, chunk, words)

    def _send(
        self, tile: SwappedTile, name: str, strip: Value, chunk: Value, words: Sequence[Value]
    ) -> None:
        lane, warp, group = cute.arch.lane_idx(), self._warp & 3, self._warp >> 2
        buffer, row_bytes = self._address + self._turn.value, BOX.row_bytes
        # Of four 8 x 8 matrices, the second has the next columns and the third the next rows.
        offset = ((lane & 7) + (lane >> 4) * 8) * row_bytes + warp * 2 * STRIP_ROWS + (lane & 8) * 2
        for index in range(0, len(words), 4):
            address = buffer + swizzled(offset, row_bytes) + 4 * index * row_bytes
            ptx.store_matrices(address, words[index : index + 4], turned=True)
        ptx.wait_for_stores(self._bytes // TURNED_CHUNK_BYTES - 2)
        ptx.hand_to_tma()
        NamedBarrier(1 + group, WARP_GROUP_THREADS).sync()
        down, corner, origin = chunk * CHUNK_ROWS + warp * QUAD_TOKENS, tile.corner, tile.origin
        row = corner.row + down
        column = corner.column + (strip * self._shape.math_warp_groups + group) * WGMMA_ROWS
        with when((down < tile.tokens) & (row >= origin.row) & (column >= origin.column)):
            piece = buffer + warp * QUAD_TOKENS * row_bytes
            BOX.store(self._maps[name], (column, row, origin.batch), piece)
        cute.arch.cp_async_bulk_commit_group()
        following = self._turn.value + TURNED_CHUNK_BYTES
        self._turn.value = ptx.select(following == self._bytes, Int32(0), following)
