"""Reads and edits the nodes of a graph. Nothing here adds a guard on a symbolic size."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..compat import ATEN_UNSAFE_VIEW, OpOverload, inductor, is_erased

aten = torch.ops.aten

# They keep the order of the elements. Inductor turns views into reshapes after partitioning.
RESHAPES = (aten.view.default, aten.reshape.default, ATEN_UNSAFE_VIEW)
CONVERT = torch.ops.prims.convert_element_type.default
CONSTANTS = (aten.full.default, aten.scalar_tensor.default)


def value(node: Node) -> Tensor:
    tensor: Tensor = node.meta["val"]
    return tensor


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), Tensor)


def source(node: Node) -> Node:
    return node.all_input_nodes[0]


def equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Whether two lists of sizes or strides are always equal."""
    return len(left) == len(right) and statically_known_true(sym_eq(tuple(left), tuple(right)))


def is_contiguous(tensor: Tensor) -> bool:
    extent = 1
    for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(stride == extent)):
            return False
        extent = extent * size
    return True


def reshapes(node: Node) -> Iterator[Node]:
    """The node, and all that hold its elements in another shape."""
    yield node
    for user in node.users:
        if user.target in RESHAPES:
            yield from reshapes(user)


def readers(node: Node) -> Iterator[Node]:
    """The users of the node's elements, through any views."""
    for user in node.users:
        if _is_view(user):
            yield from readers(user)
        elif user.target is not aten.sym_size.int:
            yield user


def dependents(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that are computed from them."""
    found = set(nodes)
    pending = list(found)
    while pending:
        fresh = pending.pop().users.keys() - found
        found |= fresh
        pending += fresh
    return found


def is_opaque(node: Node) -> bool:
    """Whether Inductor fuses nothing with it, so that its inputs and results lie in memory."""
    target = node.target
    if target is operator.getitem:
        return is_opaque(source(node))
    if not isinstance(target, OpOverload):
        return True
    return target in inductor.needs_realized_inputs or target.namespace not in ("aten", "prims")


def is_in_memory(node: Node) -> bool:
    """Whether an op of ours can read it without Inductor having to write it first."""
    return is_in_memory(source(node)) if _is_view(node) else is_opaque(node)


def must_be_stored(node: Node) -> bool:
    return any(map(is_opaque, readers(node)))


def is_elementwise(node: Node) -> bool:
    return node.target is CONVERT or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(source(node))
    return node.target in RESHAPES or getattr(node.target, "is_view", False)


def insert(place: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Adds a call before `place`. Inductor sorts the graph after each pass of ours."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, args, kwargs)
    # The rest says where in the model the node is from, and whether it is checkpointed.
    stale = ("tensor_meta", "eager_input_vals", "unbacked_bindings")
    node.meta = {key: entry for key, entry in place.meta.items() if key not in stale}
    fake_args: Any = map_arg(args, value)
    with inductor.V.fake_mode, inductor.enable_python_dispatcher():
        node.meta["val"] = target(*fake_args, **kwargs)
    return node


def outputs(place: Node, call: Node) -> list[Node]:
    """A node for each result of a call."""
    if is_tensor(call):
        return [call]
    return [insert(place, operator.getitem, call, index) for index in range(len(value(call)))]


def erase_unused(node: Node) -> None:
    """Erases a node that has no effect but its value, and the views and arithmetic left unused."""
    if node.users or is_erased(node):
        return
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for earlier in inputs:
        if _is_view(earlier) or is_elementwise(earlier) or earlier.target in CONSTANTS:
            erase_unused(earlier)


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused(old)
