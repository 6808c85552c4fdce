"""Runs nodes on any kind of value: tensors, registers, C++ expressions, polynomials or nodes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

from .activations import FORMULAS
from .derivative import chained, gradients
from .nodes import ONE, SIGNATURES, Node, apply, constant, ordered

# A function for each op. It gets the node's arguments, and then its `value` if it has one.
# An activation's name, or that and "_grad", may name a better function than its formula.
Ops: TypeAlias = Mapping[str, Callable[..., Any]]

_X, _GRAD = Node("input", (), "x"), Node("input", (), "grad")


class Factor:
    """What a scalar port evaluates to if it is 1, as an optional port does to None if absent."""


def evaluate(
    roots: Sequence[Node], ops: Ops, known: Mapping[Node, Any], activation: str | None = None
) -> list[Any]:
    """`known` has the products and the inputs, or any nodes that come after those.

    An absent input drops the terms that it is a factor of. `activation` is the call's.
    """
    values = {}
    for node in ordered(roots, stop_at=known):
        if node in known:
            values[node] = known[node]
        else:
            values[node] = _step(node, [values[arg] for arg in node.args], ops, activation)
    return [values[root] for root in roots]


def _step(node: Node, args: list[Any], ops: Ops, activation: str | None) -> Any:
    if node.op != "mul":
        args = [ops["constant"](1.0) if x is Factor else x for x in args]
    given = [x for x in args if x is not None and x is not Factor]
    if len(given) < len(args):
        if node.op == "mul" and any(x is None for x in args):
            return None
        return given[0] if given else None
    if node.op == "constant":
        return ops[node.op](float.fromhex(node.value))
    if node.op in ops:
        return ops[node.op](*args) if node.value is None else ops[node.op](*args, node.value)
    if node.op == "detach":
        return args[0]
    if not node.op.startswith("activate"):
        raise KeyError(node.op)
    if (name := node.value or activation) is None:
        return args[0]
    if better := ops.get(name + node.op.removeprefix("activate")):
        return better(*args)
    known = dict(zip((_X, _GRAD), args[::-1], strict=False))
    return evaluate([formula(name, is_grad=len(args) > 1)], ops, known)[0]


@cache
def formula(activation: str, *, is_grad: bool) -> Node:
    value = FORMULAS[activation](_X)
    return chained(_GRAD, *gradients([(value, ONE)], [_X])) if is_grad else value


def _rebuilt(op: str, *args: Any) -> Node:
    nodes = [x for x in args if isinstance(x, Node)]
    if op == "constant":
        return constant(*args)
    return apply(op, *nodes, value=args[-1] if len(nodes) < len(args) else None)


def substituted(roots: Sequence[Node], replacements: Mapping[Node, Any]) -> list[Node]:
    ops = {op: partial(_rebuilt, op) for op in SIGNATURES}
    leaves = {node: node for node in ordered(roots) if not node.args}
    return evaluate(roots, ops, {**leaves, **replacements})


def on_pairs(ops: Ops) -> Ops:
    """For values that are (even column, odd column). `ops` also needs "bool", for a constant."""

    def lifted(function: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        return tuple(function(*(x[i] if isinstance(x, tuple) else x for x in args)) for i in (0, 1))

    return {
        **{op: partial(lifted, function) for op, function in ops.items()},
        "partner": lambda pair: (pair[1], pair[0]),
        "is_odd": lambda: (ops["bool"](False), ops["bool"](True)),
    }
