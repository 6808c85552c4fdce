"""A math warp's epilogue in a persistent kernel.

The warp's share of a tile is cut into chunks of 16 rows. Where registers allow, it only rounds the
accumulators to 16 bits and holds them. It finishes them between the K steps of the next tile,
so that activations, loads and stores all run under that tile's MMAs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from cutlass import Boolean, Float32, Int32, Int64, cute

from ...catalog.dtypes import DTYPES
from ...catalog.operations import OPERATIONS, STRIP_ROWS
from ...catalog.geometry import WARP_THREADS, WGMMA_ROWS, geometry
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record, address_of, halves, is_plain, is_present, is_wide
from ..control_flow import Registers, Value, Variable, branches, cases, loop, when
from ..groups import Origin
from ..scheduler import ceil_div
from ..tma import Coordinates, TensorMap
from .activations import evaluate
from .staging import Inbox, Outbox, Target, byte_box, piece_map, strip_window, turned_box

# The matrices of TcEpilogue that each operation reads and writes through TMA.
INPUTS = {
    "gemm": ("c",),
    "gated_gemm": (),
    "activation_grad": ("pre",),
    "gate_grad": ("pre", "pre_up"),
    "scaled_gemm": (),
    "mixed_gemm": (),
    "triangular_gemm": (),
}
OUTPUTS = {
    "gemm": ("out", "pre"),
    "gated_gemm": ("out", "pre", "pre_up"),
    "activation_grad": ("out",),
    "gate_grad": ("out", "out_up"),
    "scaled_gemm": ("out",),
    "mixed_gemm": ("out",),
    "triangular_gemm": ("out",),
}
# Fetching, computing and storing a chunk each take about as long as the other warp group's K step.
PHASES = 3


def epilogue_maps(spec: KernelSpec, args: Record) -> dict[str, TensorMap]:
    """On the host."""
    shape, fields = geometry(spec), args.epilogue
    map_of = partial(piece_map, window=strip_window(spec))
    maps = {
        name: map_of(
            shape.chunk_columns, args, getattr(fields, name), name in OUTPUTS[spec.dense_op]
        )
        for name in INPUTS[spec.dense_op] + OUTPUTS[spec.dense_op]
    }
    out, bits = fields.out, DTYPES[spec.dtype_out].bits
    if OPERATIONS[spec.op].is_linear and bits == 16:
        maps["wide"] = map_of(shape.wide_columns, args, out, store=True)
    if bits == 8:
        sizes, strides = (args.n, args.m, args.batch), (out.row_stride, out.batch_stride)
        maps["bytes"] = byte_box(shape.chunk_columns).tensor_map(out.data, sizes, strides, True)
    if spec.op == "triangular_gemm":
        mirror, sizes = fields.out_up, (args.m, args.n, args.batch)
        strides = (mirror.row_stride, mirror.batch_stride)
        maps["mirror"] = turned_box(shape.chunk_columns).tensor_map(
            mirror.data, sizes, strides, True
        )
    return maps


def _at_once(phases: Iterator[None]) -> None:
    for _ in phases:
        pass


class Epilogue:
    def __init__(
        self,
        spec: KernelSpec,
        args: Record,
        maps: Mapping[str, TensorMap],
        accumulators: Registers,
        staging: Value,
        barriers: Value,
    ) -> None:
        self._spec, self._args, self._maps, self._accumulators = spec, args, maps, accumulators
        self._shape = shape = geometry(spec)
        self._fields = fields = args.epilogue
        self._window = strip_window(spec)
        self._products = OPERATIONS[spec.op].products
        self._is_linear = OPERATIONS[spec.op].is_linear
        # Of the narrow result. A linear operation can also write 32 bits.
        self._bits = DTYPES[spec.dtype_out].bits
        self._is_integer = args.arithmetic == "s32"
        self._fma = ptx.integer_fma if self._is_integer else ptx.fma
        self._chunk_values = shape.chunk_columns // 2
        self._strip_chunks = shape.out_columns // shape.chunk_columns
        self._held = Registers(Int32, max(1, shape.held_chunks * self._held_words))
        # The warp's first column and row, then its batch, or else the end of its group's rows.
        self._origin = Registers(Int32, 3)
        self._bias = Registers(Int32, ceil_div(shape.out_columns, WARP_THREADS))
        # The previous tile's chunks from here on are held.
        self.first_held = Variable(shape.chunks)

        pieces = len(INPUTS[spec.dense_op]) * shape.chunks
        if spec.dense_op == "gemm":
            pieces = Int32(is_present(fields.c)) * halves(fields.c) * shape.chunks
        self._inbox = Inbox(shape, staging, barriers, pieces, self._visit_input)
        is_aligned = bool(spec.ragged) or args.schedule.tma_stores != 0
        self._outbox = Outbox(spec, args, staging, Boolean(pieces > 0), is_aligned)

    def begin(self, origin: Origin, first_row: Value) -> None:
        """Turn to a new tile, given this warp's first row in it."""
        last = origin.end if self._spec.ragged == "m" else origin.batch
        self._origin.write((origin.column, origin.row + first_row, last))
        if self._is_linear:
            self._load_bias(origin.batch if self._spec.ragged else 0)

    def request_inputs(self) -> None:
        if INPUTS[self._spec.dense_op]:
            self._inbox.open()

    def end(self, is_complete: Value, next_steps: Value) -> None:
        """Take the accumulators, and finish what cannot wait for the next tile's K steps."""
        shape, fields = self._shape, self._fields
        can_hold, in_chunks = next_steps > 0, is_complete
        if self._is_linear:
            self._scale_and_add_bias()
        if self._is_linear and self._bits == 16:
            can_hold &= ~(is_present(fields.c) | is_wide(fields.out))
            is_hidden = (next_steps > shape.chunks) & (shape.held_chunks >= shape.chunks - 1)
            in_strips = is_complete & is_plain(self._args) & ~is_hidden
            if self._spec.op == "triangular_gemm":
                in_strips &= ~self._is_mirrored
            if self._window and self._window.stays_inside:
                # Only chunks can be stored without TMA.
                in_strips &= self._origin.read()[2] >= STRIP_ROWS
            in_chunks &= ~in_strips
            with when(in_strips):
                self._store_strips()
        first_held = shape.chunks - Int32(can_hold) * shape.held_chunks
        with loop(0, ptx.select(in_chunks, first_held, 0)) as chunk:
            self._finish_from_accumulators(chunk)
        self.first_held.value = ptx.select(in_chunks, first_held, shape.chunks)
        # Unconditional, so that the compiler sees the old words die before the main loop.
        for index, chunk in enumerate(self._holdable):
            words = ptx.pack(self._spec.dtype_out, self._chunk(chunk))
            self._held.write(words, index * self._held_words)

    def finish_held(self, chunk: Value) -> Iterator[None]:
        """Yields after each of its PHASES."""
        words = Registers(Int32, self._held_words)
        for index in cases(chunk, [(key, index) for index, key in enumerate(self._holdable)]):
            words.write(self._held.read(index * self._held_words, self._held_words))
        return self._finish_words(chunk, words.read())

    def close(self) -> None:
        self._outbox.close()

    @property
    def _held_words(self) -> int:
        return self._products * self._chunk_values // 2

    @property
    def _is_mirrored(self) -> Value:
        """A cluster's tile on the diagonal is computed whole."""
        (column, row, _), side = self._origin.read(), self._spec.tile[0] * self._spec.cluster[0]
        return is_present(self._fields.out_up) & (row // side != column // side)

    @property
    def _holdable(self) -> range:
        return range(self._shape.chunks - self._shape.held_chunks, self._shape.chunks)

    def _chunk(self, chunk: int) -> list[Value]:
        """Its accumulators: for a gate, those of both products."""
        strip, index = divmod(chunk, self._strip_chunks)
        first = strip * self._shape.mma_columns // 2 + index * self._chunk_values
        starts = (first + half * self._shape.out_columns // 2 for half in range(self._products))
        return [v for start in starts for v in self._accumulators.read(start, self._chunk_values)]

    def _place(self, chunk: Value, stores: bool = True) -> Coordinates:
        column, row, last = self._origin.read()
        strips = range(1, self._shape.mma_rows // WGMMA_ROWS)
        strip = sum(Int32(chunk >= index * self._strip_chunks) for index in strips)
        column += (chunk - strip * self._strip_chunks) * self._shape.chunk_columns
        row += strip * WGMMA_ROWS
        if self._window:
            return column, *(self._window.at(row, last) if stores else (row, 0))
        return column, row, last

    def _target(self, name: str) -> Target:
        return Target(getattr(self._fields, name), self._maps[name])

    def _visit_input(self, index: Value, action: Callable[[TensorMap, Coordinates], None]) -> None:
        if self._spec.dense_op == "gemm":
            wide = Int32(is_wide(self._fields.c))
            column, row, batch = self._place(index >> wide, stores=False)
            column = (column << wide) + (index & wide) * self._shape.chunk_columns
            action(self._maps["c"], (column, row, batch))
            return
        names = INPUTS[self._spec.dense_op]
        at = self._place(index >> (len(names) - 1), stores=False)
        for name in cases(index & (len(names) - 1), enumerate(names)):
            action(self._maps[name], at)

    def _load_bias(self, group: Value) -> None:
        """One column to a lane. Nothing looks at the words yet, so the loads do not stall."""
        bias = self._fields.bias
        first = self._origin.read()[0] + cute.arch.lane_idx()
        present, absent = branches(is_present(bias))
        with present:
            for arm, bits in zip(branches(is_wide(bias)), (32, 16), strict=True):
                with arm:
                    for index in range(len(self._bias)):
                        column = Int64(first + index * WARP_THREADS)
                        offset = Int64(group) * bias.batch_stride + column * bias.column_stride
                        address = bias.data + offset * (bits // 8)
                        word = ptx.load("global", address, bits, only_if=column < self._args.n)
                        self._bias.write([word], index)
        with absent:
            self._bias.write([0] * len(self._bias))

    def _scale_and_add_bias(self) -> None:
        fields, shape = self._fields, self._shape
        with when(is_present(fields.bias) | (fields.alpha != 1)):
            pair = (cute.arch.lane_idx() & 3) * 2
            dtype, wide = self._spec.dtype_out, is_wide(fields.bias)
            biases = [ptx.widen(dtype, word, wide) for word in self._bias.read()]
            for column in (
                eight + odd for eight in range(0, shape.out_columns, 8) for odd in (0, 1)
            ):
                bias = cute.arch.shuffle_sync(biases[column // 32], pair + column % 32)
                for strip in range(0, len(self._accumulators), shape.mma_columns // 2):
                    for index in (strip + column // 8 * 4 + column % 2 + below for below in (0, 2)):
                        scaled = self._fma(self._accumulators.read(index, 1)[0], fields.alpha, bias)
                        self._accumulators.write([scaled], index)

    def _store_strips(self) -> None:
        count = self._shape.mma_columns // 2
        for strip in range(len(self._accumulators) // count):
            words = ptx.pack(self._spec.dtype_out, self._accumulators.read(strip * count, count))
            at = self._place(Int32(strip * self._strip_chunks))
            self._outbox.send_strip(self._maps["wide"], self._maps["out"], at, words)

    def _finish_from_accumulators(self, chunk: Value) -> None:
        values = Registers(Float32, self._products * self._chunk_values)
        for index in cases(chunk, enumerate(range(self._shape.chunks))):
            values.write(self._chunk(index))
        if not self._is_linear:
            _at_once(self._finish_words(chunk, ptx.pack(self._spec.dtype_out, values.read())))
            return
        if "c" in INPUTS[self._spec.dense_op]:
            with when(is_present(self._fields.c)):
                self._add_c(chunk, values)
        for bits in self._widths(self._fields.out):
            if bits == 16:
                _at_once(self._finish_words(chunk, ptx.pack(self._spec.dtype_out, values.read())))
            else:
                send = self._outbox.send_floats if bits == 32 else self._send_bytes
                _at_once(self._finish_forward(chunk, "f32", [values.read()], send))

    def _widths(self, matrix: Record) -> Iterator[int]:
        """A run-time switch on the bits of its elements."""
        if self._bits == 32:
            yield 32
            return
        for arm, bits in zip(branches(is_wide(matrix)), (32, self._bits), strict=True):
            with arm:
                yield bits

    def _send_bytes(self, _: Target, at: Coordinates, values: Sequence[Value]) -> None:
        dtype = self._spec.dtype_out
        pairs = [ptx.pack_bytes(dtype, *values[i : i + 2]) for i in range(0, len(values), 2)]
        self._outbox.send_bytes(self._maps["bytes"], at, pairs)

    def _add_c(self, chunk: Value, values: Registers) -> None:
        def add(addends: Sequence[Value], start: int = 0) -> None:
            pairs = zip(addends, values.read(start, len(addends)), strict=True)
            values.write([self._fma(c, self._fields.beta, value) for c, value in pairs], start)

        for bits in self._widths(self._fields.c):
            if bits == 16:
                add(ptx.unpack(self._spec.dtype_out, self._inbox.take_words(chunk)))
                continue
            for half in range(2):
                add(self._inbox.take_floats(2 * chunk + half), half * self._chunk_values // 2)

    def _finish_words(self, chunk: Value, words: Sequence[Value]) -> Iterator[None]:
        count = self._chunk_values // 2
        products = [words[start : start + count] for start in range(0, len(words), count)]
        if not self._spec.dense_op.endswith("_grad"):
            return self._finish_forward(
                chunk, self._spec.dtype_out, products, self._outbox.send_words
            )
        return self._finish_backward(chunk, *products)

    def _finish_forward(
        self,
        chunk: Value,
        dtype: str,
        products: Sequence[Sequence[Value]],
        send: Callable[[Target, Coordinates, Sequence[Value]], None],
    ) -> Iterator[None]:
        for name, product in zip(OUTPUTS[self._spec.dense_op][1:], products, strict=False):
            with when(is_present(getattr(self._fields, name))):
                send(self._target(name), self._place(chunk), product)
        yield
        op, activation = self._spec.dense_op, self._fields.activation
        (result,) = products if self._is_integer else evaluate(op, activation, dtype, products)
        yield
        send(self._target("out"), self._place(chunk), result)
        if self._spec.op == "triangular_gemm" and dtype != "f32":
            with when(self._is_mirrored):
                self._outbox.send_turned(self._maps["mirror"], self._place(chunk), result)
        yield

    def _finish_backward(self, chunk: Value, product: Sequence[Value]) -> Iterator[None]:
        op, inputs = self._spec.dense_op, len(INPUTS[self._spec.dense_op])
        saved = [self._inbox.take_words(chunk * inputs + index) for index in range(inputs)]
        yield
        results = evaluate(op, self._fields.activation, self._spec.dtype_out, [product, *saved])
        yield
        for name, result in zip(OUTPUTS[op], results, strict=True):
            self._outbox.send_words(self._target(name), self._place(chunk), result)
        if op == "activation_grad":
            with when(is_present(self._fields.strip_sums)):
                self._sum_strip(self._place(chunk), results[0])
        yield

    def _sum_strip(self, at: Coordinates, words: Sequence[Value]) -> None:
        """Rows past M hold zeros. Each exchange halves the columns that a lane looks after."""
        column, row, batch = at
        lane, values = cute.arch.lane_idx(), ptx.unpack(self._spec.dtype_out, words)
        sums = [ptx.add(values[i], values[i + 2]) for i in range(len(values)) if i % 4 < 2]
        kept, is_writer = Int32(0), row < Int32(self._args.m)
        for bit in (16, 8, 4):
            upper, half = (lane & bit) != 0, len(sums) // 2
            if half:
                pairs = list(zip(sums[:half], sums[half:], strict=True))
                sums = [ptx.select(upper, high, low) for low, high in pairs]
                given = [ptx.select(upper, low, high) for low, high in pairs]
                kept += Int32(upper) * half
            else:
                given, is_writer = sums, is_writer & ((lane & bit) == 0)
            received = [cute.arch.shuffle_sync_bfly(value, bit) for value in given]
            sums = [ptx.add(*pair) for pair in zip(sums, received, strict=True)]
        column += (kept >> 1) * 8 + (lane & 3) * 2 + (kept & 1)
        address = address_of(self._fields.strip_sums, batch, row // STRIP_ROWS, column)
        ptx.store("global", address, sums[0], only_if=is_writer & (column < Int32(self._args.n)))
