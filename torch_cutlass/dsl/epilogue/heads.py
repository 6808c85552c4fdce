"""A math warp's bias, QK-norm and RoPE, in FP32 on its accumulators. TcHeadsPart has the formula.

A lane has two rows, 8 apart, and of each a run of eight columns in every group of 32. So a run is
one load or store, a column's partner is in the same lane, and a head lies in four lanes.
Results are stored between the next tile's K steps. Its tables are then loaded into their registers.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product

from cutlass import Float32, Int32, Int64, cute

from ...catalog.epilogues.definitions.heads import HEAD_DIMS
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record
from ..control_flow import Registers, Value, Variable, cases, when

GROUP, RUN, RUN_WORDS, ROWS = 32, 8, 4, (0, 8)
ELEMENT_BYTES = 2
# The groups of half a head whose tables fit in registers.
HELD_GROUPS = 2
# How often `store` and `begin` yield together.
PAUSES = len(ROWS) + HELD_GROUPS


def parts_of(args: Record) -> tuple[Record, Record, Record]:
    return args.query, args.key, args.value


def of_part(args: Record, column: Value, choices: Sequence[Value]) -> Value:
    """The choice for the part that has this column of N."""
    of_query, of_key, of_value = choices
    later = ptx.select(column < Int32(args.value.first), of_key, of_value)
    return ptx.select(column < Int32(args.key.first), of_query, later)


class HeadsEpilogue:
    def __init__(self, spec: KernelSpec, args: Record, accumulators: Registers) -> None:
        self._args, self._sums, self._dtype = args, accumulators, spec.dtype_out
        self._groups = spec.tile[1] // GROUP
        self._results = Registers(Int32, len(accumulators) // 2)
        # Lane l has run l of the tile's bias, and of its norm's weight.
        self._bias, self._gain = Registers(Int32, RUN_WORDS), Registers(Int32, RUN_WORDS)
        # By group, row, half of the head, and cos or sin.
        self._tables = Registers(Int32, HELD_GROUPS * len(ROWS) * 4 * RUN_WORDS)
        # This lane's first row, and the tile's first column. At first there is nothing to store.
        self._row, self._column = Variable(Int32(args.m)), Variable()

    def store(self) -> Iterator[None]:
        """The last tile's results."""
        out = self._field("out", "data")
        for row in range(len(ROWS)):
            count = self._groups * RUN_WORDS
            self._store_row(out, row, self._results.read(row * count, count))
            yield

    def begin(self, row: Value, column: Value) -> Iterator[None]:
        """Turn to a new tile, and request what it needs. Nothing waits for these loads yet."""
        self._row.value, self._column.value = row, column
        first, dim = cute.arch.lane_idx() * RUN, self._args.head_dim
        own = column - Int32(self._field("first")) + first
        bias, gain = self._field("bias", "data"), self._field("norm_weight", "data")
        is_inside = own < Int32(self._field("width"))
        self._bias.write(_load_run(bias, own, (bias != 0) & is_inside))
        self._gain.write(_load_run(gain, first & (dim - 1), gain != 0))
        for group in range(HELD_GROUPS):
            self._load_tables(group, (self._field("turns") != 0) & (2 * GROUP * group < dim))
            yield

    def end(self) -> None:
        """Takes the accumulators."""
        with when(self._field("bias", "data") != 0):
            self._add_bias()
        with when((saved := self._field("saved")) != 0):
            for row in range(len(ROWS)):
                self._store_row(saved, row, self._rounded(row))
        for dim in cases(self._args.head_dim, zip(HEAD_DIMS, HEAD_DIMS, strict=True)):
            with when(self._field("has_norm") != 0):
                self._normalize(dim // GROUP)
            with when(self._field("turns") != 0):
                self._turn(dim // GROUP // 2)
        self._results.write([word for row in range(len(ROWS)) for word in self._rounded(row)])

    def _field(self, *path: str) -> Value:
        fields = [reduce(getattr, path, part) for part in parts_of(self._args)]
        return of_part(self._args, self._column.value, fields)

    def _place(self, row: int) -> tuple[Value, Value, Value]:
        """Its sequence, its token, and whether it exists."""
        index, tokens = self._row.value + ROWS[row], self._args.tokens
        sequence = index // tokens
        return Int64(sequence), Int64(index - sequence * tokens), index < Int32(self._args.m)

    def _indices(self, group: int, row: int) -> list[int]:
        """Of a run's accumulators."""
        return [16 * group + 4 * pair + 2 * row + odd for pair in range(4) for odd in (0, 1)]

    def _read(self, group: int, row: int) -> list[Value]:
        return [self._sums.read(index, 1)[0] for index in self._indices(group, row)]

    def _write(self, group: int, row: int, values: Iterator[Value]) -> None:
        for index, value in zip(self._indices(group, row), values, strict=True):
            self._sums.write([value], index)

    def _rounded(self, row: int) -> list[Value]:
        return ptx.pack(self._dtype, [x for g in range(self._groups) for x in self._read(g, row)])

    def _store_row(self, data: Value, row: int, words: Sequence[Value]) -> None:
        (sequence, token, exists), dim = self._place(row), self._args.head_dim
        first = self._column.value - Int32(self._field("first"))
        start = sequence * self._field("out", "batch_stride") + (cute.arch.lane_idx() & 3) * RUN
        start += token * self._field("out", "row_stride")
        head_stride, left = self._field("head_stride"), Int32(self._field("width")) - first
        address = data + ELEMENT_BYTES * (start + Int64(first // dim) * head_stride)
        to_next_head = ELEMENT_BYTES * (head_stride - dim)
        for group in range(self._groups):
            column, run = group * GROUP, words[group * RUN_WORDS :][:RUN_WORDS]
            if column and column % min(HEAD_DIMS) == 0:
                address += ptx.select((column & (dim - 1)) == 0, to_next_head, 0)
            ptx.store_vector(
                "global", address + ELEMENT_BYTES * column, run, exists & (column < left)
            )

    def _load_tables(self, group: int, is_needed: Value) -> None:
        args, words = self._args, []
        for row in range(len(ROWS)):
            sequence, token, exists = self._place(row)
            column = group * GROUP + (cute.arch.lane_idx() & 3) * RUN
            for half, table in product((0, args.table_half), (args.cos, args.sin)):
                start = sequence * table.batch_stride + token * table.row_stride + half
                words += _load_run(table.data, start + column, is_needed & exists)
        self._tables.write(words, group % HELD_GROUPS * len(words))

    def _shared_run(self, vector: Registers, group: int) -> list[Value]:
        lane = 4 * group + (cute.arch.lane_idx() & 3)
        return ptx.unpack(self._dtype, [cute.arch.shuffle_sync(x, lane) for x in vector.read()])

    def _add_bias(self) -> None:
        for group in range(self._groups):
            bias = self._shared_run(self._bias, group)
            for row in range(len(ROWS)):
                self._write(group, row, map(ptx.add, self._read(group, row), bias))

    def _normalize(self, head_groups: int) -> None:
        starts, factors = range(0, self._groups, head_groups), {}
        for first, row in product(starts, range(len(ROWS))):
            runs = [self._read(first + group, row) for group in range(head_groups)]
            total = reduce(ptx.add, (reduce(_plus_square, run, Float32(0)) for run in runs))
            for distance in (1, 2):
                total = ptx.add(total, cute.arch.shuffle_sync_bfly(total, distance))
            mean = ptx.fma(total, 1 / (head_groups * GROUP), self._field("eps"))
            factors[first, row] = ptx.float_op("rsqrt.approx", mean)
        # An absent weight reads as zeros.
        has_weight = self._field("norm_weight", "data") != 0
        offset = ptx.select(has_weight, self._field("offset"), 1)
        for group in range(head_groups):
            gains = [ptx.add(x, offset) for x in self._shared_run(self._gain, group)]
            for (first, row), factor in factors.items():
                units = [ptx.multiply(x, factor) for x in self._read(first + group, row)]
                self._write(first + group, row, map(ptx.multiply, units, gains))

    def _turn(self, half_groups: int) -> None:
        for group in range(half_groups):
            if group and group % HELD_GROUPS == 0:
                for later in range(group, group + HELD_GROUPS):
                    self._load_tables(later, True)
            for row in range(len(ROWS)):
                start = (group % HELD_GROUPS * len(ROWS) + row) * 4 * RUN_WORDS
                values = ptx.unpack(self._dtype, self._tables.read(start, 4 * RUN_WORDS))
                cos, sin, far_cos, far_sin = (values[i * RUN :][:RUN] for i in range(4))
                for near in range(group, self._groups, 2 * half_groups):
                    x, y = self._read(near, row), self._read(near + half_groups, row)
                    crossed = (ptx.float_op("neg", z) for z in map(ptx.multiply, y, sin))
                    self._write(near, row, map(ptx.fma, x, cos, crossed))
                    turned = map(ptx.fma, y, far_cos, map(ptx.multiply, x, far_sin))
                    self._write(near + half_groups, row, turned)


def _plus_square(total: Value, x: Value) -> Value:
    return ptx.fma(x, x, total)


def _load_run(data: Value, first: Value, only_if: Value) -> list[Value]:
    return ptx.load_words("global", data + ELEMENT_BYTES * Int64(first), only_if)
