"""The nodes of an epilogue. Each is a value for every element of the product.

A node is a float (FP32, or FP64 beside FP64 operands), an integer or a truth value. Equal nodes
are one object, so a graph shares its common subexpressions.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

FLOAT, INTEGER, BOOL = "float", "integer", "bool"
TRANSCENDENTAL = ("exp", "exp2", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "sin", "cos")
UNARY = ("neg", "abs", "relu", "floor", "nearest", "sqrt", "rsqrt", *TRANSCENDENTAL)
# `maximum` and `minimum` give NaN if either argument is.
BINARY = ("add", "sub", "mul", "div", "pow", "maximum", "minimum")
COMPARISONS = ("lt", "le", "eq")

# By op: the types of the arguments that it takes, and that of the result.
SIGNATURES: dict[str, dict[tuple[str, ...], str]] = {
    # `value` counts the products: a gate has two.
    "product": {(): FLOAT},
    # `value` is the name of a port.
    "input": {(): FLOAT},
    "index": {(): INTEGER},
    # `value` is the number's `hex()`, which keeps NaN equal to itself and -0.0 apart from 0.0.
    "constant": {(): FLOAT},
    "integer": {(): INTEGER},
    # Columns 2j and 2j + 1 are a pair. `partner` is its argument in the other column.
    "is_odd": {(): BOOL},
    "partner": {(FLOAT,): FLOAT},
    # To the 16-bit type that `value` names.
    "round": {(FLOAT,): FLOAT},
    # A kernel may round here to its 16-bit result type. That lets it defer what follows.
    "narrow": {(FLOAT,): FLOAT},
    # Its argument, through which no gradient passes.
    "detach": {(FLOAT,): FLOAT},
    # `value` names the activation, or is None for the call's. The second is `grad * act'(x)`.
    "activate": {(FLOAT,): FLOAT},
    "activate_grad": {(FLOAT, FLOAT): FLOAT},
    "to_float": {(INTEGER,): FLOAT, (BOOL,): FLOAT},
    "where": {(BOOL, FLOAT, FLOAT): FLOAT},
    "not": {(BOOL,): BOOL},
    **{op: {(BOOL, BOOL): BOOL} for op in ("and", "or")},
    **{op: {(FLOAT,): FLOAT} for op in UNARY},
    **{op: {(FLOAT, FLOAT): FLOAT} for op in BINARY},
    **{op: {(FLOAT, FLOAT): BOOL, (INTEGER, INTEGER): BOOL} for op in COMPARISONS},
}

Term: TypeAlias = "Node | float"
_nodes: "WeakValueDictionary[tuple[Any, ...], Node]" = WeakValueDictionary()


def _operator(op: str, is_reflected: bool = False) -> Callable[["Node", Term], "Node"]:
    return lambda x, y: apply(op, y, x) if is_reflected else apply(op, x, y)


class Node:
    op: str
    args: tuple["Node", ...]
    value: Any
    type: str

    def __new__(cls, op: str, args: tuple["Node", ...] = (), value: Any = None) -> "Node":
        if (found := _nodes.get((op, args, value))) is not None:
            return found
        types = tuple(arg.type for arg in args)
        if types not in SIGNATURES.get(op, ()):
            raise TypeError(f"an epilogue has no node {op!r} that takes {types}")
        node = super().__new__(cls)
        vars(node).update(op=op, args=args, value=value, type=SIGNATURES[op][types])
        return _nodes.setdefault((op, args, value), node)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a node cannot change")

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.op, self.args, self.value)

    def __repr__(self) -> str:
        return f"<{self.op}{'' if self.value is None else f' {self.value}'}>"

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __pow__(self, exponent: Term) -> "Node":
        if exponent in (2, 3):
            return self * self if exponent == 2 else self * self * self
        return apply("pow", self, exponent)


def constant(term: Term) -> Node:
    return term if isinstance(term, Node) else Node("constant", (), float(term).hex())


ZERO, ONE = constant(0), constant(1)
PRODUCT, UP_PRODUCT = Node("product", (), 0), Node("product", (), 1)
IS_ODD = Node("is_odd")


def apply(op: str, *terms: Term, value: Any = None) -> Node:
    args = tuple(map(constant, terms))
    if op == "mul" and ONE in args and all(arg.type == FLOAT for arg in args):
        return args[args[0] is ONE]
    return Node(op, args, value)


relu, exp, sigmoid, tanh, erf, where, partner, narrow, activate = (
    partial(apply, op)
    for op in ("relu", "exp", "sigmoid", "tanh", "erf", "where", "partner", "narrow", "activate")
)


def ordered(roots: Iterable[Node], stop_at: Iterable[Node] = ()) -> list[Node]:
    """All that `roots` are computed from, arguments first. Those of `stop_at` count as leaves."""
    done: dict[Node, None] = {}
    leaves, stack = set(stop_at), list(roots)[::-1]
    while stack:
        node = stack[-1]
        if node not in leaves and (waiting := [arg for arg in node.args if arg not in done]):
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)
