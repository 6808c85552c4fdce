"""A math warp's epilogue in a persistent kernel, staged through shared memory.

The warp's share of a tile is cut into chunks of 16 rows. Where epilogue and registers allow,
the warp only rounds the accumulators to 16 bits, and defers the tail. It runs that between the K
steps of the next tile, so that activations, loads and stores all hide under that tile's MMAs.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from cutlass import Boolean, Float32, Int32, Uint32, cute

from ...catalog.dtypes import DTYPES, HALF_TYPES
from ...catalog.epilogues.graph import (
    BYTE_TYPES,
    COLUMN,
    MATRIX,
    MIRROR,
    PAIRS,
    RESULT,
    ROW,
    STRIP_ROWS,
    Input,
    Output,
)
from ...catalog.epilogues.nodes import Node
from ...catalog.epilogues.stages import Stage
from ...catalog.geometry import WARP_THREADS, WGMMA_ROWS, geometry
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record, halves, is_present, is_wide
from ..barriers import Mbarriers
from ..control_flow import Registers, Value, Variable, cases, loop, when
from ..groups import Origin
from ..tma import Coordinates, TensorMap
from .loads import Action, Inbox, Vector, element_source
from .lowering import Lowering, Source, in_registers, source
from .reductions import Reduction
from .staging import Target, byte_box, byte_map, piece_box, piece_map, strip_window, turned_box
from .stores import Outbox

# Fetching, computing and storing a chunk each take about as long as the other warp group's K step.
PHASES = 3


def epilogue_maps(spec: KernelSpec, args: Record) -> dict[str, TensorMap]:
    """On the host. By the name of a port, or for other forms of `out` by what no port can have."""
    shape, lowering, window = geometry(spec), Lowering(spec, args), strip_window(spec)
    columns, maps = shape.chunk_columns, {}
    for name, port in spec.epilogue.ports.items():
        matrix, store = lowering.matrix(name), isinstance(port, Output)
        size = DTYPES[lowering.dtype_of(port, "f32")].bytes
        if port.kind == MIRROR:
            sizes, strides = (args.m, args.n, args.batch), (matrix.row_stride, matrix.batch_stride)
            maps[name] = turned_box(columns).tensor_map(matrix.data, sizes, strides, store)
        elif port.kind == PAIRS or (port.kind == MATRIX and size == 1):
            maps[name] = byte_map(columns, args, matrix, store, size)
        elif port.kind == MATRIX:
            maps[name] = piece_map(columns, args, matrix, store, window)
    if spec.operation.is_linear and spec.dtype_out in HALF_TYPES:
        maps["out, wide"] = piece_map(shape.wide_columns, args, args.epilogue.out, True, window)
    if spec.dtype_out in BYTE_TYPES:
        maps["out, bytes"] = byte_map(columns, args, args.epilogue.out, store=True)
    return maps


def _at_once(phases: Iterator[None]) -> None:
    for _ in phases:
        pass


class StagedEpilogue:
    def __init__(
        self,
        spec: KernelSpec,
        args: Record,
        maps: Mapping[str, TensorMap],
        accumulators: Registers,
        staging: Value,
        barriers: Mbarriers,
    ) -> None:
        self._spec, self._args, self._maps, self._accumulators = spec, args, maps, accumulators
        self._shape, self._window = geometry(spec), strip_window(spec)
        self._lowering = lowering = Lowering(spec, args)
        shape, self._stages = self._shape, lowering.stages
        self._products = spec.epilogue.products
        self._chunk_values = shape.chunk_columns // 2
        self._strip_chunks = shape.out_columns // shape.chunk_columns
        self._deferred = Registers(Int32, max(1, shape.deferred_chunks * self._deferred_words))
        # The warp's first column and row, then its batch, or else the end of its group's rows.
        self._origin = Registers(Int32, 3)
        # The previous tile's chunks from here on are deferred.
        self.first_deferred = Variable(shape.chunks)
        # A kernel that promotes starts a tile in other registers than its accumulators. If those
        # take the whole tile at once, starting it early measures slower.
        has_subtiles = 0 < shape.promoted_columns < shape.mma_columns * shape.strips
        self._strips_wait = has_subtiles and spec.schedule == "cooperative" and "out, wide" in maps
        self._is_waiting = Variable(False, Boolean)

        inputs = dict.fromkeys(port for stage in self._stages[:3] for port in stage.inputs)
        self._vectors = {x: Vector(lowering, x) for x in inputs if x.kind in (ROW, COLUMN)}
        self._reductions = {x: Reduction(lowering, x) for x in spec.epilogue.reductions}
        self._matrices = [port for port in inputs if port.kind == MATRIX]
        # Where each matrix starts among the pieces of a chunk. The last is their count.
        self._first_pieces = list(accumulate(map(self._pieces, self._matrices), initial=0))
        pieces = self._first_pieces[-1] * shape.chunks
        self._inbox = Inbox(shape, staging, barriers, pieces, self._visit_input, self._input_bytes)
        is_aligned = bool(spec.ragged) or args.schedule.tma_stores != 0
        self._outbox = Outbox(spec, args, staging, Boolean(pieces > 0), is_aligned)

    def begin(self, origin: Origin, first_row: Value) -> None:
        """Turn to a new tile, given this warp's first row in it."""
        last = origin.end if self._spec.ragged == "m" else origin.batch
        self._origin.write((origin.column, origin.row + first_row, last))
        for vector in self._vectors.values():
            vector.load(origin.column, origin.row + first_row, origin.batch)

    def request_inputs(self) -> None:
        if self._matrices:
            self._inbox.open()

    def end(self, is_complete: Value, next_steps: Value) -> None:
        """Take the accumulators, and finish what cannot wait for the next tile's K steps."""
        shape, lowering, stages = self._shape, self._lowering, self._stages
        may_defer, in_chunks = next_steps > 0, is_complete
        if not stages.tile.is_empty:
            with when(lowering.is_needed(stages.tile)):
                self._run_on_tile(stages.tile)
        if not stages.chunk.is_empty:
            may_defer &= ~lowering.is_needed(stages.chunk)
        if "out, wide" in self._maps:
            may_defer &= ~is_wide(lowering.matrix("out"))
            is_hidden = (next_steps > shape.chunks) & (shape.deferred_chunks >= shape.chunks - 1)
            in_strips = is_complete & lowering.only_rounds & ~is_hidden
            if "mirror" in self._maps:
                in_strips &= ~self._is_mirrored
            if self._window and self._window.stays_inside:
                # Only chunks can be stored without TMA.
                in_strips &= self._origin.read()[2] >= STRIP_ROWS
            in_chunks &= ~in_strips
            if self._strips_wait:
                self._is_waiting.value = in_strips
            else:
                with when(in_strips):
                    self._store_strips()
        first_deferred = shape.chunks - Int32(may_defer) * shape.deferred_chunks
        with loop(0, ptx.select(in_chunks, first_deferred, 0)) as chunk:
            self._finish_from_accumulators(chunk)
        self.first_deferred.value = ptx.select(in_chunks, first_deferred, shape.chunks)
        # Unconditional, so that the compiler sees the old words die before the main loop.
        for index, chunk in enumerate(self._deferrable):
            words = ptx.pack(self._spec.dtype_out, self._chunk(chunk))
            self._deferred.write(words, index * self._deferred_words)

    def finish_deferred(self, chunk: Value) -> Iterator[None]:
        """Yields after each of its PHASES."""
        words = Registers(Int32, self._deferred_words)
        for index in cases(chunk, [(key, index) for index, key in enumerate(self._deferrable)]):
            words.write(self._deferred.read(index * self._deferred_words, self._deferred_words))
        dtype = self._spec.dtype_out
        return self._run_tail(chunk, self._starts(self._stages.tail, dtype, words.read()), dtype)

    def store_waiting(self) -> None:
        """The last tile, from the accumulators, while the next one's first WGMMA runs."""
        if self._strips_wait:
            with when(self._is_waiting.value):
                self._store_strips()

    def close(self) -> None:
        self.store_waiting()
        self._outbox.close()

    @property
    def _deferred_words(self) -> int:
        return self._products * self._chunk_values // 2

    @property
    def _is_mirrored(self) -> Value:
        """A cluster's tile on the diagonal is computed whole."""
        (column, row, _), side = self._origin.read(), self._spec.tile[0] * self._spec.cluster[0]
        return is_present(self._lowering.matrix("mirror")) & (row // side != column // side)

    @property
    def _deferrable(self) -> range:
        return range(self._shape.chunks - self._shape.deferred_chunks, self._shape.chunks)

    def _chunk(self, chunk: int) -> list[Value]:
        """Its accumulators: for a gate, those of both products."""
        strip, index = divmod(chunk, self._strip_chunks)
        first = strip * self._shape.mma_columns // 2 + index * self._chunk_values
        starts = (first + half * self._shape.out_columns // 2 for half in range(self._products))
        return [v for start in starts for v in self._accumulators.read(start, self._chunk_values)]

    def _strip_of(self, chunk: Value) -> tuple[Value, Value]:
        """Its strip, and its index there."""
        strips = range(1, self._shape.mma_rows // WGMMA_ROWS)
        strip = sum(Int32(chunk >= index * self._strip_chunks) for index in strips)
        return strip, chunk - strip * self._strip_chunks

    def _place(self, chunk: Value, stores: bool = True) -> Coordinates:
        column, row, last = self._origin.read()
        strip, index = self._strip_of(chunk)
        column += index * self._shape.chunk_columns
        row += strip * WGMMA_ROWS
        if self._window:
            return column, *(self._window.at(row, last) if stores else (row, 0))
        return column, row, last

    def _starts(self, stage: Stage, dtype: str, registers: Sequence[Value]) -> dict[Node, Source]:
        """From the registers of each product in turn."""
        count = len(registers) // self._products
        return {x: source(dtype, registers[i * count :]) for i, x in enumerate(stage.starts)}

    def _pieces(self, port: Input) -> Value:
        """In a chunk. Only a sole matrix, `c`, may leave that to the call."""
        matrix = self._lowering.matrix(port.name)
        if port.dtype == RESULT:
            return Int32(is_present(matrix)) * halves(matrix)
        return 2 if self._lowering.dtype_of(port) == "f32" else 1

    def _input_bytes(self, index: Value) -> Value:
        """Of that piece of a tile. One of 8-bit values is half as large."""
        starts = zip(self._matrices, self._first_pieces, strict=False)
        count, half = self._first_pieces[-1], self._shape.piece_bytes // 2
        return half * (2 - sum(Int32(index % count == i) for x, i in starts if x.dtype == "u8"))

    def _visit_input(self, index: Value, action: Action) -> None:
        columns, count = self._shape.chunk_columns, self._first_pieces[-1]
        if isinstance(count, int):
            # Unsigned, the division by a constant takes fewer instructions.
            chunk = Int32(Uint32(index) // count)
            part = index - chunk * count
            arms = [(x, half) for x in self._matrices for half in range(self._pieces(x))]
        else:
            wide = Int32(is_wide(self._lowering.matrix(self._matrices[0].name)))
            chunk, part, arms = index >> wide, 0, [(self._matrices[0], index & wide)]
        column, row, batch = self._place(chunk, stores=False)
        for port, half in cases(part, enumerate(arms)):
            first = column * self._pieces(port) + half * columns
            box = byte_box(columns) if port.dtype == "u8" else piece_box(columns)
            action(box, self._maps[port.name], (first, row, batch))

    def _take_inputs(self, chunk: Value, stage: Stage) -> dict[Node, Source]:
        sources = {x.node: self._take_matrix(chunk, x) for x in stage.inputs if x.kind == MATRIX}
        strip, index = self._strip_of(chunk)
        for port in (port for port in stage.inputs if port in self._vectors):
            if port.kind == ROW:
                columns = self._shape.chunk_columns
                values = self._read_row(port, index * columns, columns, repeats=2)
            else:
                row = cute.arch.lane_idx() >> 2
                upper, lower = self._vectors[port].read(strip * STRIP_ROWS, [row, row + 8])
                values = [upper, upper, lower, lower] * (self._chunk_values // 4)
            sources[port.node] = element_source(port, values)
        return sources

    def _read_row(self, port: Input, first: Value, columns: int, repeats: int) -> list[Value]:
        """This lane's pair in each eight columns, once for each of the rows that it has."""
        pair = (cute.arch.lane_idx() & 3) * 2
        run, vector = min(columns, WARP_THREADS), self._vectors[port]
        offsets = [eight + pair + odd for eight in range(0, run, 8) for odd in (0, 1)]
        values = [x for left in range(0, columns, run) for x in vector.read(first + left, offsets)]
        return [x for i in range(0, len(values), 2) for x in values[i : i + 2] * repeats]

    def _take_matrix(self, chunk: Value, port: Input) -> Source:
        first = chunk * self._first_pieces[-1] + self._first_pieces[self._matrices.index(port)]

        def take(dtype: str) -> list[Value]:
            if dtype == "f32":
                return [x for half in range(2) for x in self._inbox.take_floats(first + half)]
            return self._inbox.take_bytes(first) if dtype == "u8" else self._inbox.take_words(first)

        if port.dtype != RESULT:
            dtype = self._lowering.dtype_of(port)
            return source(dtype, take(dtype))
        values = Registers(Float32, self._chunk_values)
        for dtype in self._lowering.dtypes(port):
            values.write(ptx.unpack(dtype, take(dtype)))
        return source("f32", values.read())

    def _run_on_tile(self, stage: Stage) -> None:
        """Eight columns at a time, through all of the warp's rows."""
        shape, sums = self._shape, self._accumulators
        for column in range(0, shape.out_columns, 8):
            strips = range(column // 2, len(sums), shape.mma_columns // 2)
            starts = [
                [i + p * shape.out_columns // 2 for i in strips] for p in range(self._products)
            ]
            values = [x for of_product in starts for i in of_product for x in sums.read(i, 4)]
            sources = self._starts(stage, "f32", values)
            for port in (port for port in stage.inputs if port.kind == ROW):
                row = self._read_row(port, column, 8, repeats=2 * len(strips))
                sources[port.node] = element_source(port, row)
            results = self._lowering.compute(
                [(x, "f32") for x in stage.ends], sources, 2 * len(strips)
            )
            for of_product, result in zip(starts, results, strict=True):
                for strip, start in enumerate(of_product):
                    sums.write(result[4 * strip : 4 * strip + 4], start)

    def _store_strips(self) -> None:
        count = self._shape.mma_columns // 2
        for strip in range(len(self._accumulators) // count):
            words = ptx.pack(self._spec.dtype_out, self._accumulators.read(strip * count, count))
            at = self._place(Int32(strip * self._strip_chunks))
            self._outbox.send_strip(self._maps["out, wide"], self._maps["out"], at, words)

    def _finish_from_accumulators(self, chunk: Value) -> None:
        lowering, (_, stage, tail, can_defer) = self._lowering, self._stages
        values = Registers(Float32, self._products * self._chunk_values)
        for index in cases(chunk, enumerate(range(self._shape.chunks))):
            values.write(self._chunk(index))
        if not stage.is_empty:
            with when(lowering.is_needed(stage)):
                sources = self._take_inputs(chunk, stage) | self._starts(
                    stage, "f32", values.read()
                )
                wanted = [(node, "f32") for node in stage.ends]
                results = lowering.compute(wanted, sources, self._chunk_values // 2)
                values.write([x for result in results for x in result])
        for result in lowering.result_dtypes():
            dtype = in_registers(result) if can_defer else "f32"
            starts = self._starts(tail, dtype, ptx.pack(dtype, values.read()))
            _at_once(self._run_tail(chunk, starts, result))

    def _run_tail(self, chunk: Value, starts: dict[Node, Source], result: str) -> Iterator[None]:
        """What only saves a product goes first, beside the loads."""
        lowering, outputs = self._lowering, self._spec.epilogue.outputs

        def compute(outputs: Sequence[Output], sources: dict[Node, Source]) -> list[list[Value]]:
            wanted = [(output.node, lowering.storage(output, result)) for output in outputs]
            return lowering.compute(wanted, sources, self._chunk_values // 2, result)

        def send(outputs: Sequence[Output], values: Sequence[Sequence[Value]]) -> None:
            for output, registers in zip(outputs, values, strict=True):
                with lowering.when_given(output):
                    self._send(chunk, output, registers, result)

        early = [output for output in outputs if output.node in starts]
        late = [output for output in outputs if output.node not in starts]
        send(early, compute(early, starts))
        inputs = self._take_inputs(chunk, self._stages.tail)
        yield
        values = compute(late, starts | inputs)
        yield
        send(late, values)
        yield

    def _send(self, chunk: Value, output: Output, registers: Sequence[Value], result: str) -> None:
        outbox, at = self._outbox, self._place(chunk)
        dtype = self._lowering.dtype_of(output, result)
        if output.reduction:
            values = ptx.unpack(self._lowering.storage(output, result), registers)
            if output.kind == ROW:
                self._reductions[output].over_rows(at, values)
            else:
                (strip, index), (column, row, last) = self._strip_of(chunk), self._origin.read()
                batch, end = (0, last) if self._window else (last, Int32(self._args.m))
                at, is_last = (
                    (at[0], row + strip * WGMMA_ROWS, batch),
                    index == self._strip_chunks - 1,
                )
                self._reductions[output].over_columns(at, values, column, is_last, end)
            return
        tensor_map = self._maps[output.name]
        if output.kind == MIRROR:
            # A plan mirrors only 16-bit results.
            if dtype in HALF_TYPES:
                with when(self._is_mirrored):
                    outbox.send_turned(tensor_map, at, registers)
        elif output.kind == PAIRS:
            evens = registers[::2] if dtype == "f32" else registers
            outbox.send_units(tensor_map, at, evens, DTYPES[dtype].bits)
        elif dtype in BYTE_TYPES:
            pairs = [
                ptx.pack_bytes(dtype, *registers[i : i + 2]) for i in range(0, len(registers), 2)
            ]
            outbox.send_units(
                self._maps["out, bytes"] if output.dtype == RESULT else tensor_map, at, pairs, 16
            )
        else:
            send = outbox.send_floats if dtype == "f32" else outbox.send_words
            send(Target(self._lowering.matrix(output.name), tensor_map), at, registers)
