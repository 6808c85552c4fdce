"""The operations that a graph may hold. Their only side effect is dropout's random numbers."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.nn import functional

from .. import compat
from ..nn.converted.interception import genuine
from ..ops.dense.linear import LINEAR

ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "rsqrt"}
ACTIVATING = {"tanh", "erf", "sigmoid", "relu", "gelu", "silu"}
CLAMPING = {"clamp", "clip"}
STATISTICS = {"mean", "sum", "var", "layer_norm", "rms_norm"}
CASTS = {"to", "float", "type_as"}
REARRANGING = {"chunk", "split", "cat", "concat", "stack", "flatten"}
_OTHERS = {"view", "reshape", "transpose", "permute", "unsqueeze", "unbind", "contiguous", "size"}
_OTHERS |= {"expand", "repeat_interleave", "clone", "dropout"}
_NAMES = ARITHMETIC | ACTIVATING | CLAMPING | STATISTICS | CASTS | REARRANGING | _OTHERS

# Only the backend's graphs hold these, and padding. A converted layer calls the second.
LINEARS = (functional.linear, LINEAR)
METHODS = {name for name in _NAMES if hasattr(Tensor, name)}
ATTRIBUTES = {"shape", "dtype", "device", "ndim"}


def call_layer(layer: nn.Module, x: Tensor) -> Any:
    return layer(x)


def unpack(values: Iterable[object], count: int) -> tuple[object, ...]:
    values = tuple(values)
    if len(values) != count:
        raise ValueError(f"{len(values)} values to unpack, but {count} were expected")
    return values


def join(*parts: Iterable[object]) -> tuple[object, ...]:
    """`(*a, b, *c)` is `join(a, (b,), c)`."""
    return sum(map(tuple, parts), ())


def sizes(*parts: Iterable[object]) -> object:
    """The arguments of `view(*a, b)`, as one."""
    joined = join(*parts)
    return joined[0] if len(joined) == 1 else joined


# A function that is patched now is not among these, and so counts as any other Python.
FUNCTIONS: dict[Callable[..., Any], str] = {
    function: name
    for home in (torch, functional)
    for name in sorted(_NAMES)
    if callable(getattr(home, name, None)) and (function := genuine(home, name))
}
# With another order of arguments than `F.dropout`'s.
del FUNCTIONS[torch.dropout]
_OPERATORS: tuple[Any, ...] = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.neg),
    *(operator.pow, operator.getitem, getattr, call_layer, unpack, join, sizes),
    *(*LINEARS, compat.NATIVE_PAD),
)
_ALL = FUNCTIONS | {function: function.__name__ for function in _OPERATORS}


def name_of(node: object) -> str | None:
    """The same for a function, a method and an operator."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return None
    if isinstance(node.target, str):
        return node.target if node.target in METHODS else None
    return _ALL.get(node.target)


def argument(node: Node, position: int, name: str, default: object = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def works_in_place(node: Node) -> bool:
    position = {"relu": 1, "silu": 1, "dropout": 3}.get(name_of(node) or "")
    return position is not None and argument(node, position, "inplace", False) is not False
