"""The epilogue for four neighbouring columns that one thread holds. It takes any strides.

A kernel with the tokens on the MMA's N transposes its sums, and then runs this.
A row vector has a partial for each row, and a column vector for each four columns.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from ...catalog.dtypes import DTYPES
from ...catalog.epilogues.graph import BYTE_TYPES, COLUMN, PAIRS, ROW, SCALAR, Input, Output
from ...catalog.epilogues.nodes import Node
from ...catalog.epilogues.stages import Stage
from ...catalog.geometry import QUAD
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record, address_of
from ..control_flow import Registers, Value, branches, when
from .loads import element, element_source, element_words, load_elements
from .lowering import Lowering, Source, in_registers, source
from .reductions import REDUCTIONS


class Quads(NamedTuple):
    """The same four columns of a few rows."""

    column: Value
    batch: Value
    # Each row, and whether it is this thread's to finish.
    rows: Sequence[tuple[Value, Value]]
    # The registers of each product, row after row.
    products: Sequence[Sequence[Value]]


# A run-time loop over a thread's quads, whose sums it gives in the type that it is passed.
QuadLoop = Callable[[str], Iterator[Quads]]


def _by_row(quads: Quads, registers: Sequence[Value]) -> Iterator[tuple[Value, Value, list[Value]]]:
    count = len(registers) // len(quads.rows)
    for index, (row, is_own) in enumerate(quads.rows):
        yield row, is_own, [*registers[index * count : (index + 1) * count]]


def _halves(words: list[Value]) -> list[Value]:
    return [half for word in words for half in (word, word >> 16)]


class DirectEpilogue:
    def __init__(self, spec: KernelSpec, args: Record) -> None:
        self._spec, self._args, self._lowering = spec, args, Lowering(spec, args)

    def run(self, loop: QuadLoop) -> None:
        lowering = self._lowering
        if not self._spec.operation.is_linear:
            self._finish_all(loop)
            return
        bare, general = branches(lowering.only_rounds & ~lowering.is_needed(lowering.stages.tile))
        with bare:
            for quads in loop(self._spec.dtype_out):
                is_inside, out = quads.column < Int32(self._args.n), lowering.matrix("out")
                for row, is_own, words in _by_row(quads, quads.products[0]):
                    address = address_of(out, quads.batch, row, quads.column, 16)
                    ptx.store_vector("global", address, words, only_if=is_inside & is_own)
        with general:
            self._finish_all(loop)

    def _finish_all(self, loop: QuadLoop) -> None:
        stages = self._lowering.stages
        if stages.takes_narrow_products:
            for quads in loop(dtype := self._spec.dtype_out):
                self._run_tail(quads, dtype, quads.products, dtype)
            return
        for quads in loop("f32"):
            sums = self._run_head(quads)
            for result in self._lowering.result_dtypes():
                dtype = in_registers(result) if stages.can_defer else "f32"
                self._run_tail(quads, dtype, [ptx.pack(dtype, x.read()) for x in sums], result)

    def _run_head(self, quads: Quads) -> list[Registers]:
        lowering, count = self._lowering, QUAD * len(quads.rows)
        sums = [Registers(Float32, count) for _ in quads.products]
        for registers, product in zip(sums, quads.products, strict=True):
            registers.write(product)
        for stage in (stage for stage in lowering.stages[:2] if not stage.is_empty):
            with when(lowering.is_needed(stage)):
                sources = self._sources(quads, stage, "f32", [each.read() for each in sums])
                results = lowering.compute([(x, "f32") for x in stage.ends], sources, count // 2)
                for registers, values in zip(sums, results, strict=True):
                    registers.write(values)
        return sums

    def _run_tail(
        self, quads: Quads, dtype: str, starts: Sequence[Sequence[Value]], result: str
    ) -> None:
        lowering, outputs = self._lowering, self._spec.epilogue.outputs
        sources = self._sources(quads, lowering.stages.tail, dtype, starts)
        wanted = [(output.node, lowering.storage(output, result)) for output in outputs]
        results = lowering.compute(wanted, sources, QUAD * len(quads.rows) // 2, result)
        for output, values in zip(outputs, results, strict=True):
            with lowering.when_given(output):
                self._send(quads, output, values, result)

    def _sources(
        self, quads: Quads, stage: Stage, dtype: str, starts: Sequence[Sequence[Value]]
    ) -> dict[Node, Source]:
        sources = {x: source(dtype, each) for x, each in zip(stage.starts, starts, strict=True)}
        return sources | {x.node: self._load(quads, x) for x in stage.inputs if x.kind != SCALAR}

    def _load(self, quads: Quads, port: Input) -> Source:
        columns = [0] if port.kind == COLUMN else [quads.column + index for index in range(QUAD)]
        rows, width = [(0, True)] if port.kind == ROW else quads.rows, element_words(port)
        places = [
            ((column, row, quads.batch), (column < Int32(self._args.n)) & is_own)
            for row, is_own in rows
            for column in columns
        ]
        words = Registers(Int32, len(places) * width)
        load_elements(self._lowering, port, places, words)
        values = [
            element(self._lowering, port, words.read(i, width)) for i in range(0, len(words), width)
        ]
        values = [value for value in values for _ in range(QUAD // len(columns))]
        return element_source(port, values * (len(quads.rows) // len(rows)))

    def _send(self, quads: Quads, output: Output, registers: Sequence[Value], result: str) -> None:
        (column, batch, *_), matrix = quads, self._lowering.matrix(output.name)
        dtype = self._lowering.dtype_of(output, result)
        exist = [column + index < Int32(self._args.n) for index in range(QUAD)]
        if output.reduction:
            dtype, registers = "f32", ptx.unpack(self._lowering.storage(output, result), registers)
        bits, rows = DTYPES[dtype].bits, list(_by_row(quads, registers))

        def store_singly(
            first: Value, units_of: Callable[[list[Value]], Sequence[Value]], exist: Sequence[Value]
        ) -> None:
            for row, is_own, values in rows:
                for index, (unit, exists) in enumerate(zip(units_of(values), exist, strict=True)):
                    address = address_of(matrix, batch, row, first + index, bits)
                    ptx.store("global", address, unit, bits, only_if=exists & is_own)

        def reduced(values: list[Value]) -> list[Value]:
            combine, neutral = REDUCTIONS[str(output.reduction)]
            terms = (ptx.select(*pair, neutral) for pair in zip(exist, values, strict=True))
            return [reduce(combine, terms)]

        if output.kind == COLUMN:
            store_singly(column // QUAD, reduced, exist[:1])
        elif output.kind == PAIRS:
            store_singly(column // 2, lambda values: values[:: len(values) // 2], exist[::2])
        elif dtype in BYTE_TYPES:
            store_singly(
                column, lambda values: [ptx.pack_bytes(dtype, x, x) for x in values], exist
            )
        else:
            starts = [address_of(matrix, batch, row, column, bits) for row, *_ in rows]
            is_aligned = (reduce(or_, map(Int32, starts)) & (QUAD * bits // 8 - 1)) == 0
            at_once, singly = branches(exist[-1] & is_aligned & (matrix.column_stride == Int64(1)))
            with at_once:
                for start, (_, is_own, values) in zip(starts, rows, strict=True):
                    ptx.store_vector("global", start, values, only_if=is_own)
            with singly:
                store_singly(column, list if bits == 32 else _halves, exist)
