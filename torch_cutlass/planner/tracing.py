"""Records the planner's arithmetic on sizes and strides, so that the launcher can repeat it.

The planner runs unchanged on Symbols in place of ints. Each branch on one leaves a guard. Any use
that is not recorded, such as `range` or `hash`, pins the value with a guard. So wherever a trace's
guards hold, planning would take the same path. Only text is exempt: it must never steer a plan.
"""

import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any, NamedTuple

from ..catalog import abi

# In ascending order.
Ladder = tuple[int, ...]
# An opcode and two operands, as in csrc/launcher/trace_abi.h.
Node = tuple[int, Any, Any]

AXIS, CONSTANT, GUARD, CEILING = abi.OP_AXIS, abi.OP_CONSTANT, abi.OP_GUARD, abi.OP_CEILING
ADD, SUB, MUL, FLOORDIV, MOD = abi.OP_ADD, abi.OP_SUB, abi.OP_MUL, abi.OP_FLOORDIV, abi.OP_MOD
MIN, MAX, LT, LE, EQ = abi.OP_MIN, abi.OP_MAX, abi.OP_LT, abi.OP_LE, abi.OP_EQ
FUNCTIONS: dict[int, Callable[[Any, Any], Any]] = {
    ADD: operator.add,
    SUB: operator.sub,
    MUL: operator.mul,
    FLOORDIV: operator.floordiv,
    MOD: operator.mod,
    abi.OP_GCD: math.gcd,
    abi.OP_TRUEDIV: operator.truediv,
    abi.OP_POW: operator.pow,
    abi.OP_FLOOR: lambda x, _: math.floor(x),
    MIN: min,
    MAX: max,
    LT: operator.lt,
    LE: operator.le,
    EQ: operator.eq,
}
# The operand that leaves the other as it is.
_NEUTRAL = {ADD: 0, SUB: 0, MUL: 1, FLOORDIV: 1}
_current: ContextVar["Trace | None"] = ContextVar("trace", default=None)


class UntraceableError(Exception):
    """This plan holds only for its exact sizes."""


class Extent(NamedTuple):
    """One of the sizes that a choice goes by."""

    size: int
    ladder: Ladder
    # The size of a tensor's axis that it is, or is a multiple of. None if no one axis sets it.
    axis: int | None = None


class Question(NamedTuple):
    """The one step of a plan that is looked up, and not recorded."""

    extents: Sequence[Extent]
    # The position of the extent that is likely to count tokens.
    tokens: int | None
    # From the size class: each extent, rounded up on its ladder. It must hold no Symbol.
    answer: Callable[..., Hashable]


class Trace:
    """Node i has value i. Equal nodes are one, and so are their Symbols."""

    def __init__(self, axes: Iterable[int]) -> None:
        self.nodes: list[Node] = []
        self.values: list[Any] = []
        self._symbols: dict[Node, Symbol] = {}
        self.axes: list[Any] = [self._add((AXIS, i, 0), x) for i, x in enumerate(axes)]
        self.question: Question | None = None
        self.size_class: list[Symbol] = []
        self.answer: Hashable = None
        # The nodes that came before the answer.
        self.selector_length = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def symbol(self, x: Any) -> "Symbol":
        if type(x) is Symbol:
            return x
        # The type tells 1 from 1.0, which are equal as keys.
        found = self._symbols.get(node := (CONSTANT, x, type(x)))
        return self._add(node, x) if found is None else found

    def apply(self, opcode: int, x: Any, y: Any) -> "Symbol":
        x, y = self.symbol(x), self.symbol(y)
        if (found := self._symbols.get(node := (opcode, x.index, y.index))) is None:
            found = self._add(node, FUNCTIONS[opcode](x.value, y.value))
        return found

    def guard(self, x: "Symbol") -> bool:
        truth = bool(x.value)
        if (node := (GUARD, x.index, truth)) not in self._symbols:
            self._add(node, 0)
        return truth

    def ceiling(self, x: "Symbol", ladder: Ladder) -> "Symbol":
        return self._add((CEILING, x.index, ladder), ceiling(x.value, ladder))

    def _add(self, node: Node, value: Any) -> "Symbol":
        symbol = self._symbols[node] = Symbol(self, len(self.nodes), value)
        self.nodes.append(node)
        self.values.append(value)
        return symbol


def _binary(opcode: int, *, is_reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    neutral = None if is_reflected and opcode not in (ADD, MUL) else _NEUTRAL.get(opcode)

    def method(self: "Symbol", other: Any) -> Any:
        if (kind := type(other)) is not Symbol:
            if kind not in (int, float, bool):
                return NotImplemented
            if kind is int and other == neutral and type(self.value) is int:
                return self
        x, y = (other, self) if is_reflected else (self, other)
        if opcode in (FLOORDIV, MOD) and float in (type(value_of(x)), type(value_of(y))):
            raise UntraceableError
        return self.trace.apply(opcode, x, y)

    return method


def _logical(opcode: int, function: Callable[[Any, Any], Any]) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if type(self.value) is type(value_of(other)) is bool:
            return self.trace.apply(opcode, self, other)
        return function(self.pinned(), other)

    return method


class Symbol:
    """A number that a trace computes. A comparison is one too, and guards only when tested."""

    __slots__ = ("index", "trace", "value")

    def __init__(self, trace: Trace, index: int, value: Any) -> None:
        self.trace, self.index, self.value = trace, index, value

    __add__ = __radd__ = _binary(ADD)
    __mul__ = __rmul__ = _binary(MUL)
    __sub__, __rsub__ = _binary(SUB), _binary(SUB, is_reflected=True)
    __floordiv__, __rfloordiv__ = _binary(FLOORDIV), _binary(FLOORDIV, is_reflected=True)
    __mod__, __rmod__ = _binary(MOD), _binary(MOD, is_reflected=True)
    __truediv__, __rtruediv__ = _binary(abi.OP_TRUEDIV), _binary(abi.OP_TRUEDIV, is_reflected=True)
    __pow__, __rpow__ = _binary(abi.OP_POW), _binary(abi.OP_POW, is_reflected=True)
    __lt__, __gt__ = _binary(LT), _binary(LT, is_reflected=True)
    __le__, __ge__ = _binary(LE), _binary(LE, is_reflected=True)
    __eq__ = _binary(EQ)
    __or__ = __ror__ = _logical(MAX, operator.or_)
    __and__ = __rand__ = _logical(MIN, operator.and_)

    def __ne__(self, other: object) -> Any:
        return (self == other) == 0

    def __neg__(self) -> Any:
        return 0 - self

    def __floor__(self) -> "Symbol":
        return self.trace.apply(abi.OP_FLOOR, self, self)

    def __bool__(self) -> bool:
        return self.trace.guard(self)

    def pinned(self) -> Any:
        self.trace.guard(self == self.value)
        return self.value

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __repr__(self) -> str:
        return repr(self.value)


def value_of(x: Any) -> Any:
    """Without a guard."""
    return x.value if type(x) is Symbol else x


def _without_branch(opcode: int) -> Callable[..., Any]:
    function = FUNCTIONS[opcode]

    def pair(x: Any, y: Any) -> Any:
        if type(x) is Symbol:
            return x.trace.apply(opcode, x, y)
        return y.trace.apply(opcode, x, y) if type(y) is Symbol else function(x, y)

    return lambda x, y, *others: reduce(pair, others, pair(x, y)) if others else pair(x, y)


# `min`, `max` and `math.gcd`, with no guard on which operand wins.
least: Callable[..., int] = _without_branch(MIN)
most: Callable[..., int] = _without_branch(MAX)
gcd: Callable[..., int] = _without_branch(abi.OP_GCD)


def ceiling(x: Any, ladder: Ladder) -> Any:
    """The first rung that is not below `x`. Past the last, `x`."""
    if type(x) is Symbol:
        return x.trace.ceiling(x, ladder)
    rung = bisect_left(ladder, x)
    return ladder[rung] if rung < len(ladder) else x


def is_tracing() -> bool:
    return _current.get() is not None


def refuse_tracing() -> None:
    if is_tracing():
        raise UntraceableError


def size_class(extents: Sequence[Extent]) -> list[Any]:
    return [ceiling(extent.size, extent.ladder) for extent in extents]


def ask(question: Question) -> Any:
    """Its answer. A trace holds for every size class that has the same."""
    sizes, trace = size_class(question.extents), _current.get()
    if trace is None:
        return question.answer(*sizes)
    if trace.question:
        raise UntraceableError
    trace.question, trace.size_class = question, [trace.symbol(size) for size in sizes]
    trace.selector_length = len(trace.nodes)
    trace.answer = question.answer(*map(value_of, sizes))
    return trace.answer
