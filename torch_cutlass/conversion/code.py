"""Turns graphs into Python functions."""

import linecache
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from types import CodeType
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg


def define(parameters: Sequence[str], lines: Sequence[str], names: Mapping[str, Any]) -> Any:
    namespace = dict(names)
    exec(_compiled("\n    ".join([f"def fused({', '.join(parameters)}):", *lines])), namespace)
    return namespace["fused"]


@cache
def _compiled(text: str) -> CodeType:
    filename = f"<torch_cutlass {_compiled.cache_info().currsize}>"
    linecache.cache[filename] = len(text), None, text.splitlines(True), filename  # For tracebacks.
    return compile(text, filename, "exec")


class Listing:
    """The code of some nodes. Equal listings compute the same, whichever graphs they came from.

    The nodes of `ignored` give their first argument.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        result: Any,
        ignored: Collection[Node] = (),
    ) -> None:
        self._names = {node: f"x{i}" for i, node in enumerate((*inputs, *nodes))}
        self._constants: list[object] = []
        self._parameters = [self._names[node] for node in inputs]
        returned: list[Node] = []
        map_arg(result, returned.append)
        last_use = {each: node for node in nodes for each in node.all_input_nodes}
        self._lines = []
        for node in nodes:
            value = self._text(node.args[0]) if node in ignored else self._call(node)
            self._lines.append(f"{self._names[node]} = {value}")
            dead = [x for x in node.all_input_nodes if last_use[x] is node and x not in returned]
            self._lines += [f"del {self._names[x]}" for x in dead if x not in inputs]
        self._lines.append(f"return {self._text(result)}")
        self._key = len(inputs), *self._lines, *self._constants
        self._names.clear()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Listing) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def function(self) -> Callable[..., Any]:
        names = {f"c{i}": constant for i, constant in enumerate(self._constants)}
        found: Callable[..., Any] = define(self._parameters, self._lines, names)
        return found

    def _call(self, node: Node) -> str:
        args = [self._text(x) for x in node.args]
        args += [f"{name}={self._text(x)}" for name, x in node.kwargs.items()]
        if node.op == "call_method":
            return f"{args[0]}.{node.target}({', '.join(args[1:])})"
        return f"{self._constant(node.target)}({', '.join(args)})"

    def _text(self, value: object) -> str:
        if isinstance(value, Node):
            return self._names[value]
        if isinstance(value, tuple | list):
            items = "".join(f"{self._text(x)}, " for x in value)
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if isinstance(value, slice):
            return f"slice{self._text((value.start, value.stop, value.step))}"
        is_finite = type(value) is float and math.isfinite(value)
        if is_finite or value is None or value is ... or type(value) in (bool, int, str):
            return repr(value)
        return self._constant(value)

    def _constant(self, value: object) -> str:
        if not any(value is each for each in self._constants):
            self._constants.append(value)
        return f"c{next(i for i, each in enumerate(self._constants) if each is value)}"
