"""Finds the parts of a graph that treat each row of one tensor alike, whatever their spelling.

Such a part may use only operations from a short list, along the last axis. So a few probes in FP64
tell whether it is a norm, a rotation or an activation, for all inputs.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from ... import compat
from ...nn.converted.choice import ROW_DTYPES, autocast_dtype
from ..code import Listing
from ..operations import ARITHMETIC, CASTS, argument, name_of

# Formulas write constants such as sqrt(2 / pi) to ten digits.
_TOLERANCE = 1e-9
_LAST_AXIS = (-1, (-1,), [-1])
# The position of each operation's axis among its arguments.
_AXES = {"mean": 1, "sum": 1, "var": 1, "cat": 1, "concat": 1, "stack": 1, "chunk": 2, "split": 2}
# Stands for a finding that has not been looked for.
UNKNOWN: Any = object()
_PLAIN = (Tensor, torch.nn.Parameter)


class Formula:
    """A function of a tensor and its `leaves`, which are tensors and dtypes."""

    def __init__(self, faithful: Listing, exact: Listing, numbers: tuple[float, ...]) -> None:
        # The second skips all casts.
        self.run, self._exact = faithful.function(), exact.function()
        # The constants in its code.
        self.numbers = numbers

    def probe(self, *args: object) -> Tensor | None:
        try:
            value = self._exact(*args)
        except (RuntimeError, TypeError, ValueError, LookupError):
            return None
        return value if isinstance(value, Tensor) else None


_formula = lru_cache(maxsize=1024)(Formula)


class Part(NamedTuple):
    nodes: list[Node]
    leaves: list[Node]
    # Nodes that depend on no element of the tensor: sizes, dtypes, and functions of parameters.
    copied: set[Node]
    names: set[str | None]

    def formula(self, x: Node) -> Formula:
        code = self.nodes, [x, *self.leaves], self.nodes[-1]
        values: list[Any] = []
        map_aggregate([(node.args, node.kwargs) for node in self.nodes], values.append)
        numbers = tuple(sorted({y for y in values if type(y) in (int, float)}))
        casts = [node for node in self.nodes if name_of(node) in CASTS]
        return _formula(Listing(*code), Listing(*code, ignored=casts), numbers)


def parts_after(x: Node, names: Collection[str]) -> Iterator[Part]:
    """Each part that starts from `x` and uses only operations of `names`, the longest first."""
    reached, node = {x: None}, x
    while (node := node.next).op != "output":
        if any(y in reached for y in node.all_input_nodes) and _is_row_wise(node, names):
            reached[node] = None
    for end in reversed(reached):
        if end is not x and not _describes(end):
            yield _part(x, end, reached, names)


def _part(x: Node, end: Node, reached: Collection[Node], names: Collection[str]) -> Part:
    members: set[Node] = set()
    leaves: list[Node] = []

    def visit(node: Node) -> None:
        if node is x or node in members or node in leaves:
            return
        if node in reached or _is_derived(node, names):
            members.add(node)
            for each in node.all_input_nodes:
                visit(each)
        else:
            leaves.append(node)

    visit(end)
    nodes = [node for node in x.graph.nodes if node in members]
    copied = {node for node in nodes if node not in reached or _describes(node)}
    return Part(nodes, leaves, copied, set(map(name_of, nodes)))


def is_dtype(node: Any) -> bool:
    return name_of(node) == "getattr" and node.args[1:] == ("dtype",)


def _is_shape(node: Any) -> bool:
    return name_of(node) == "getattr" and node.args[1:] == ("shape",)


def _is_width(node: Node) -> bool:
    """Whether it is a tensor's last size, or arithmetic on such sizes."""
    match name_of(node):
        case "getitem":
            return _is_shape(node.args[0]) and node.args[1:] == (-1,)
        case "size":
            return bool(argument(node, 1, "dim") == -1)
        case "add" | "sub" | "mul" | "floordiv" | "truediv" | "pow":
            return all(map(_is_width, node.all_input_nodes))
    return False


def _is_one_size(shape: Any) -> bool:
    """Whether it is `(n,)`, or the shape of a parameter that is a vector."""
    sizes = shape.args[0].meta.get("parameter") if _is_shape(shape) else shape
    return isinstance(sizes, tuple | list) and len(sizes) == 1


def _describes(node: Node) -> bool:
    return is_dtype(node) or _is_shape(node) or _is_width(node)


def _is_derived(node: Node, names: Collection[str]) -> bool:
    """Whether it follows from widths and parameters alone."""
    if _is_shape(node) or _is_width(node):
        return "getitem" in names
    sources = node.all_input_nodes
    is_simple = name_of(node) in ARITHMETIC | CASTS or is_dtype(node)
    return (
        is_simple
        and _is_row_wise(node, names)
        and all("parameter" in x.meta or _is_derived(x, names) for x in sources)
    )


def _is_row_wise(node: Node, names: Collection[str]) -> bool:
    name = name_of(node)
    if _describes(node):
        return "getitem" in names
    if name in ("layer_norm", "rms_norm"):
        return name in names and _is_one_size(argument(node, 1, "normalized_shape"))
    if name not in names or any(_is_shape(x) for x in node.all_input_nodes):
        return False
    if name in _AXES:
        return argument(node, _AXES[name], "dim") in _LAST_AXIS and "dtype" not in node.kwargs
    match name, node.args[1:], dict(node.kwargs):
        case ("to", (target,), {**others}) | ("to", (), {"dtype": target, **others}):
            return not others and (target is torch.float32 or is_dtype(target))
        case ("flatten", (-2,), {**others}):
            return not others
        case ("getitem", (int(),), _):
            return name_of(node.args[0]) in ("unpack", "chunk", "split")
        case ("getitem", ((*firsts, slice()),), _):
            return firsts in ([...], [slice(None)] * 3)
        case ("div", _, _):
            return "rounding_mode" not in node.kwargs
    return name not in ("to", "flatten", "getitem")


def samples(*shape: int, seed: int = 0) -> Tensor:
    """Values with no pattern. They are not random, since `vmap` forbids drawing any."""
    numbers = torch.arange(1, prod(shape) + 1, dtype=torch.float64, device="cpu").view(shape)
    return 2 * (numbers * numbers * (0.37 + seed)).sin()


def agree(found: Tensor | None, expected: Tensor) -> bool:
    if found is None or found.shape != expected.shape:
        return False
    return torch.allclose(found, expected, _TOLERANCE, _TOLERANCE)


def unobserved(find: Callable[..., Any], *args: Any) -> Any:
    """Probes run inside a user's call, whose modes and autograd must not see them."""
    with torch.no_grad(), compat.without_modes():
        return find(*args)


def signature(x: Tensor, leaves: Sequence[Any]) -> tuple[object, ...] | None:
    """What a finding depends on, beside the rows. None if our kernels cannot take a leaf."""
    key: list[object] = [x.device, autocast_dtype(x)]
    for leaf in leaves:
        if type(leaf) in _PLAIN and (dtype := leaf.dtype) in ROW_DTYPES and (shape := leaf.shape):
            key += dtype, len(shape), shape[-1], leaf.device
        elif type(leaf) is torch.dtype and leaf in ROW_DTYPES:
            key.append(leaf)
        else:
            return None
    return tuple(key)
