"""The epilogue for four neighbouring columns that one thread holds. It takes any strides.

A kernel with the tokens on the MMA's N turns its sums round in shared memory, and then runs this.
A row vector has a partial for each row, and a column vector for each four columns.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from cutlass import Float32, Int32, Int64

from ...catalog.dtypes import DTYPES
from ...catalog.epilogues.graph import BYTE_TYPES, COLUMN, PAIRS, SCALAR, Input, Output
from ...catalog.epilogues.nodes import Node
from ...catalog.epilogues.stages import Stage
from ...catalog.geometry import QUAD
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record, address_of
from ..control_flow import Registers, Value, branches, when
from ..tma import Coordinates
from .loads import element, element_source, element_words, load_elements
from .lowering import Lowering, Source, in_registers, source
from .reductions import REDUCTIONS

# A run-time loop over a thread's quads: where each starts, and its FP32 sums of each product.
Quads = Callable[[], Iterator[tuple[Coordinates, Sequence[Sequence[Value]]]]]


class DirectEpilogue:
    def __init__(self, spec: KernelSpec, args: Record) -> None:
        self._spec, self._args, self._lowering = spec, args, Lowering(spec, args)

    def run(self, quads: Quads) -> None:
        lowering = self._lowering
        if not self._spec.operation.is_linear:
            self._finish_all(quads)
            return
        bare, general = branches(lowering.only_rounds & ~lowering.is_needed(lowering.stages.tile))
        with bare:
            for (column, row, batch), (product,) in quads():
                with when(column < Int32(self._args.n)):
                    address = address_of(lowering.matrix("out"), batch, row, column, 16)
                    ptx.store_vector("global", address, ptx.pack(self._spec.dtype_out, product))
        with general:
            self._finish_all(quads)

    def _finish_all(self, quads: Quads) -> None:
        for at, products in quads():
            self._finish(at, products)

    def _finish(self, at: Coordinates, products: Sequence[Sequence[Value]]) -> None:
        lowering, (*head, tail, can_defer) = self._lowering, self._lowering.stages
        sums = [Registers(Float32, QUAD) for _ in products]
        for registers, product in zip(sums, products, strict=True):
            registers.write(product)
        for stage in (stage for stage in head if not stage.is_empty):
            with when(lowering.is_needed(stage)):
                sources = self._sources(at, stage, "f32", sums)
                results = lowering.compute([(x, "f32") for x in stage.ends], sources, QUAD // 2)
                for registers, values in zip(sums, results, strict=True):
                    registers.write(values)
        outputs = self._spec.epilogue.outputs
        for result in lowering.result_dtypes():
            sources = self._sources(at, tail, in_registers(result) if can_defer else "f32", sums)
            wanted = [(output.node, lowering.storage(output, result)) for output in outputs]
            results = lowering.compute(wanted, sources, QUAD // 2, result)
            for output, values in zip(outputs, results, strict=True):
                with lowering.when_given(output):
                    self._send(at, output, values, result)

    def _sources(
        self, at: Coordinates, stage: Stage, dtype: str, sums: Sequence[Registers]
    ) -> dict[Node, Source]:
        starts = zip(stage.starts, sums, strict=True)
        sources = {node: source(dtype, ptx.pack(dtype, each.read())) for node, each in starts}
        return sources | {x.node: self._load(at, x) for x in stage.inputs if x.kind != SCALAR}

    def _load(self, at: Coordinates, port: Input) -> Source:
        (column, row, batch), width = at, element_words(port)
        columns = [0] if port.kind == COLUMN else [column + index for index in range(QUAD)]
        words = Registers(Int32, len(columns) * width)
        places = [((each, row, batch), each < Int32(self._args.n)) for each in columns]
        load_elements(self._lowering, port, places, words)
        values = [
            element(self._lowering, port, words.read(i, width)) for i in range(0, len(words), width)
        ]
        return element_source(port, values * (QUAD // len(values)))

    def _send(
        self, at: Coordinates, output: Output, registers: Sequence[Value], result: str
    ) -> None:
        (column, row, batch), matrix = at, self._lowering.matrix(output.name)
        dtype = self._lowering.dtype_of(output, result)
        exist = [column + index < Int32(self._args.n) for index in range(QUAD)]
        if output.reduction:
            dtype, registers = "f32", ptx.unpack(self._lowering.storage(output, result), registers)
        bits = DTYPES[dtype].bits

        def store_singly(first: Value, units: Sequence[Value], exist: Sequence[Value]) -> None:
            for index, (unit, exists) in enumerate(zip(units, exist, strict=True)):
                address = address_of(matrix, batch, row, first + index, bits)
                ptx.store("global", address, unit, bits, only_if=exists)

        if output.kind == COLUMN:
            combine, neutral = REDUCTIONS[str(output.reduction)]
            terms = (ptx.select(*pair, neutral) for pair in zip(exist, registers, strict=True))
            store_singly(column // QUAD, [reduce(combine, terms)], exist[:1])
        elif output.kind == PAIRS:
            store_singly(column // 2, registers[:: len(registers) // 2], exist[::2])
        elif dtype in BYTE_TYPES:
            store_singly(column, [ptx.pack_bytes(dtype, x, x) for x in registers], exist)
        else:
            first = address_of(matrix, batch, row, column, bits)
            is_aligned = (Int32(first) & (4 * len(registers) - 1)) == 0
            at_once, singly = branches(exist[-1] & is_aligned & (matrix.column_stride == Int64(1)))
            with at_once:
                ptx.store_vector("global", first, registers)
            with singly:
                halves = (half for word in registers for half in (word, word >> 16))
                store_singly(column, registers if bits == 32 else list(halves), exist)
