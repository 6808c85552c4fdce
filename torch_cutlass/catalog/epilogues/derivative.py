"""Reverse-mode derivatives of nodes, with PyTorch's choices where a function has a kink."""

import math
from collections.abc import Callable, Iterable, Sequence

from .nodes import FLOAT, ZERO, Node, apply, exp, ordered, partner, where


def _of_extreme(grad: Node, is_tied: Node, loses: Node) -> Node:
    return where(loses, 0, where(is_tied, grad * 0.5, grad))


def _maximum(grad: Node, _: Node, x: Node, y: Node) -> list[Node]:
    is_tied = apply("eq", x, y)
    return [_of_extreme(grad, is_tied, x < y), _of_extreme(grad, is_tied, y < x)]


def _power(grad: Node, out: Node, x: Node, y: Node) -> list[Node]:
    is_flat = apply("and", apply("eq", x, 0), y >= 0)
    return [
        where(apply("eq", y, 0), 0, grad * (y * apply("pow", x, y - 1))),
        grad * where(is_flat, 0, out * apply("log", x)),
    ]


# From the gradient, the node and its arguments: the arguments' gradients. None is zero.
_RULES: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda grad, *_: [grad, grad],
    "sub": lambda grad, *_: [grad, -grad],
    "mul": lambda grad, _, x, y: [grad * y, grad * x],
    "div": lambda grad, out, _, y: [grad / y, -grad * (out / y)],
    "pow": _power,
    "maximum": _maximum,
    "minimum": lambda grad, out, x, y: _maximum(grad, out, y, x),
    "neg": lambda grad, *_: [-grad],
    "abs": lambda grad, _, x: [grad * where(x < 0, -1, apply("to_float", x > 0))],
    "relu": lambda grad, _, x: [where(x <= 0, 0, grad)],
    "floor": lambda *_: [None],
    "nearest": lambda *_: [None],
    "sqrt": lambda grad, out, _: [grad / (2 * out)],
    "rsqrt": lambda grad, out, _: [-0.5 * grad * out**3],
    "exp": lambda grad, out, _: [grad * out],
    "exp2": lambda grad, out, _: [grad * (out * math.log(2))],
    "expm1": lambda grad, out, _: [grad * (out + 1)],
    "log": lambda grad, _, x: [grad / x],
    "log1p": lambda grad, _, x: [grad / (x + 1)],
    "sigmoid": lambda grad, out, _: [grad * (out - out * out)],
    "tanh": lambda grad, out, _: [grad * (1 - out * out)],
    "erf": lambda grad, _, x: [grad * (2 / math.sqrt(math.pi) * exp(-(x * x)))],
    "sin": lambda grad, _, x: [grad * apply("cos", x)],
    "cos": lambda grad, _, x: [-grad * apply("sin", x)],
    "where": lambda grad, _, condition, *__: [
        None,
        where(condition, grad, 0),
        where(condition, 0, grad),
    ],
    "to_float": lambda *_: [None],
    "detach": lambda *_: [None],
    "partner": lambda grad, *_: [partner(grad)],
    "round": lambda grad, *_: [grad],
    "narrow": lambda grad, *_: [grad],
    "activate": lambda grad, out, x: [apply("activate_grad", grad, x, value=out.value)],
}


def gradients(seeds: Iterable[tuple[Node, Node]], leaves: Sequence[Node]) -> list[Node]:
    """The gradient of each leaf, where `seeds` pairs each result with its own."""
    found: dict[Node, Node] = {}

    def add(node: Node, grad: Node) -> None:
        found[node] = found[node] + grad if node in found else grad

    for node, grad in seeds:
        add(node, grad)
    for node in reversed(ordered(list(found), stop_at=leaves)):
        if node not in found or node in leaves or not node.args:
            continue
        if node.op not in _RULES:
            raise TypeError(f"the node {node.op!r} has no derivative")
        terms = _RULES[node.op](found[node], node, *node.args)
        for arg, term in zip(node.args, terms, strict=True):
            if term is not None and arg.type == FLOAT:
                add(arg, term)
    return [found.get(leaf, ZERO) for leaf in leaves]


def chained(grad: Node, slope: Node) -> Node:
    """`grad * slope`, but zero where the slope is masked, even if `grad` is infinite there."""
    if slope.op == "where" and slope.args[1] is ZERO:
        return where(slope.args[0], 0, chained(grad, slope.args[2]))
    return grad * slope
