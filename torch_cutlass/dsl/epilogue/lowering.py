"""Turns an epilogue's stages into instructions, wherever a kernel keeps the elements.

The unit is a pair of neighbouring columns, which is one 32-bit word if it has 16 bits. Every kernel
computes through this class, so all give the same bits.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any, TypeAlias

from cutlass import Boolean, Float32, Int32

from ...catalog.dtypes import DTYPES, HALF_TYPES
from ...catalog.epilogues.evaluation import evaluate, on_pairs
from ...catalog.epilogues.graph import (
    ACCUMULATOR,
    INDEX_TYPES,
    MATRIX,
    OPERAND,
    RESULT,
    SCALAR,
    Input,
    Output,
)
from ...catalog.epilogues.nodes import Node, ordered
from ...catalog.epilogues.stages import Stage, stages
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record, is_present, is_wide
from ..control_flow import Registers, Value, branches, when
from ..fp32_math import INTEGER_OPS, OPS, Number
from .activations import activation_ops, switch

Pair: TypeAlias = tuple[Any, ...]
# Gives the pair of each index.
Source: TypeAlias = Callable[[int], Pair]
Sources: TypeAlias = Mapping[Node, Source]


@dataclass(frozen=True)
class Packed(tuple[Number, ...]):
    """A pair as its word. It is unpacked only where it is used, which saves registers."""

    dtype: str
    word: Value

    def __new__(cls, *_: object) -> "Packed":
        return super().__new__(cls)

    def __getitem__(self, index: Any) -> Any:
        return Number(ptx.unpack(self.dtype, [self.word])[index])


def source(dtype: str, registers: Sequence[Value]) -> Source:
    """They are words if `dtype` has 16 bits, and else single values."""
    if dtype in HALF_TYPES:
        return lambda index: Packed(dtype, registers[index])
    wrap = (lambda x: x) if dtype in INDEX_TYPES else Number
    return lambda index: (wrap(registers[2 * index]), wrap(registers[2 * index + 1]))


def in_registers(dtype: str) -> str:
    """The type in which results of `dtype` are computed and held until they are stored."""
    return dtype if dtype in HALF_TYPES else "f32"


def _stored(dtype: str, pair: Pair) -> list[Value]:
    if isinstance(pair, Packed) and pair.dtype == dtype:
        return [pair.word]
    return ptx.pack(dtype, [Float32(pair[0].value), Float32(pair[1].value)])


def _rounded(pair: Pair, dtype: str) -> Pair:
    return Packed(dtype, *_stored(dtype, pair)) if dtype in HALF_TYPES else pair


def _by_column(nodes: Sequence[Node], sources: Sources) -> list[Node]:
    """Of ordered nodes, those that come before any op on a whole pair."""
    found: dict[Node, None] = {}
    for node in nodes:
        is_single = node.op not in ("round", "narrow", "partner", "is_odd")
        if is_single and all(arg in sources or arg in found for arg in node.args):
            found[node] = None
    return list(found)


class Lowering:
    def __init__(self, spec: KernelSpec, args: Record) -> None:
        self.spec, self.args, self.epilogue = spec, args, spec.epilogue
        self.stages = stages(spec.epilogue)

    def matrix(self, name: str) -> Record:
        return self.epilogue.field(self.args.epilogue, name)

    def dtype_of(self, port: Input | Output, result: str = RESULT) -> str:
        named = {OPERAND: self.spec.dtype_out, ACCUMULATOR: "f32", RESULT: result}
        return named.get(port.dtype, port.dtype)

    def dtypes(self, port: Input | Output) -> Iterator[str]:
        """A run-time switch, if the call chooses the port's type. 32-bit integers pass as "f32"."""
        own = self.spec.dtype_out
        if port.dtype != RESULT or DTYPES[own].bits == 32 or not self.spec.operation.is_linear:
            yield self.dtype_of(port, own.replace("s32", "f32"))
            return
        for arm, dtype in zip(branches(is_wide(self.matrix(port.name))), ("f32", own), strict=True):
            with arm:
                yield dtype

    def result_dtypes(self) -> Iterator[str]:
        """What `narrow` rounds to."""
        first = self.epilogue.outputs[0]
        return self.dtypes(first) if first.dtype == RESULT else iter([self.spec.dtype_out])

    def is_needed(self, stage: Stage) -> Value:
        """Of a stage that is not empty."""
        if not stage.may_be_skipped:
            return Boolean(True)
        # Where a stage adds a matrix, its scalar only scales that.
        matrices = [port for port in stage.inputs if port.kind == MATRIX]
        return reduce(or_, map(self._counts, matrices or stage.inputs))

    def when_given(self, port: Output) -> AbstractContextManager[None]:
        return when(is_present(self.matrix(port.name)) if port.is_optional else True)

    @property
    def only_rounds(self) -> Value:
        """Whether a linear epilogue has nothing to do after its first stage but store aligned."""
        ports = self.epilogue.ports.values()
        others = (
            is_present(self.matrix(x.name)) for x in ports if x.is_optional and x.kind == MATRIX
        )
        has_more = reduce(or_, others, is_wide(self.matrix("out")))
        return (
            ~has_more & (self.args.epilogue.activation == 0) & (self.args.schedule.tma_stores != 0)
        )

    def storage(self, output: Output, result: str) -> str:
        """The type in which `compute` should give it. A reduction shares a rounded node's words."""
        if not output.reduction:
            return in_registers(self.dtype_of(output, result))
        return in_registers(
            {"narrow": result, "round": output.node.value}.get(output.node.op, "f32")
        )

    def compute(
        self, wanted: Sequence[tuple[Node, str]], sources: Sources, pairs: int, result: str = "f32"
    ) -> list[list[Value]]:
        """Each wanted node, as words of its 16-bit type or as FP32 values."""
        distinct = list(dict.fromkeys(wanted))
        nodes = [node for node, _ in distinct]
        found = {
            (node, dtype): Registers(
                *((Int32, pairs) if dtype in HALF_TYPES else (Float32, 2 * pairs))
            )
            for node, dtype in distinct
        }
        ops, used = self._ops(result), ordered(nodes, stop_at=sources)
        sources = {x: read for x, read in {**self._scalars(), **sources}.items() if x in used}
        computed = [x for x in used if x not in sources]
        on_pair = dict(on_pairs(ops))
        on_pair.update(round=_rounded, narrow=partial(_rounded, dtype=result))
        # The order changes no bits. The 128x256 gate_grad has no register to spare: it spills
        # with both columns side by side, and its grouped form with one after the other.
        single = [] if self.spec.ragged else _by_column(computed, sources)
        arguments = {x for node in computed for x in node.args}

        def column(known: Mapping[Node, Pair], odd: int, activation: str | None) -> list[Any]:
            # Unpacked where it is used, or the compiler hoists all unpacking out of the switch.
            def own(x: Any) -> Any:
                return x[odd] if isinstance(x, tuple) else x

            lifted = {op: lambda *args, f=f: f(*map(own, args)) for op, f in ops.items()}
            values = map(own, evaluate(single, lifted, known, activation))
            # A Number puts its last multiplication off, which would keep both factors alive.
            ends = zip(single, values, strict=True)
            return [value if x in arguments else Number(value.value) for x, value in ends]

        for activation in self._activations(computed):
            for index in range(pairs):
                known = {node: read(index) for node, read in sources.items()}
                even, odd = (column(known, odd, activation) for odd in (0, 1))
                known.update(zip(single, zip(even, odd, strict=True), strict=True))
                values = evaluate(nodes, on_pair, known, activation)
                for key, pair in zip(distinct, values, strict=True):
                    registers = _stored(key[1], pair)
                    found[key].write(registers, index * len(registers))
        return [found[key].read() for key in wanted]

    def _counts(self, port: Input) -> Value:
        if port.kind == SCALAR:
            return getattr(self.args.epilogue, port.name) != 1
        return is_present(self.matrix(port.name))

    def _scalars(self) -> Sources:
        def scalar(name: str, _: int) -> tuple[Number, Number]:
            return (Number(getattr(self.args.epilogue, name)),) * 2

        return {x.node: partial(scalar, x.name) for x in self.epilogue.inputs if x.kind == SCALAR}

    def _ops(self, result: str) -> Mapping[str, Callable[..., Any]]:
        is_wide = result not in HALF_TYPES or not self.stages.can_defer
        is_integer = self.args.arithmetic == "s32"
        code = self.args.epilogue.activation
        return INTEGER_OPS if is_integer else {**OPS, **activation_ops(is_wide, code)}

    def _activations(self, nodes: Sequence[Node]) -> Iterator[str | None]:
        """A run-time switch, if one of these takes the call's activation."""
        takes_it = any(node.op.startswith("activate") and not node.value for node in nodes)
        if not takes_it or self.args.arithmetic == "s32":
            return iter([None])
        return switch(self.args.epilogue.activation)
