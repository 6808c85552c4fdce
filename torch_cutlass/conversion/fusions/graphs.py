"""Replaces some nodes of a graph with one step."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch.fx import Node
from torch.fx.node import map_arg

from ..code import Listing
from ..operations import name_of, works_in_place


@dataclass(frozen=True)
class Settings:
    replace_all: bool = False
    skip_fusions: tuple[str, ...] = ()

    def allows(self, fusion: str) -> bool:
        return fusion not in self.skip_fusions


@dataclass(frozen=True, eq=False)
class Step:
    """It is called with the inputs of `unfused` as a tuple, and then with arguments of its own.

    It checks the tensors of each call, and runs `unfused` for those that our ops do not take.
    """

    # The nodes that it stands for. Steps among them still fuse what they can.
    unfused: Callable[..., Any]
    __name__: ClassVar[str] = "step"

    def with_fallback(self, unfused: Callable[..., Any]) -> "Step":
        return replace(self, unfused=unfused)

    def formula(self, *arguments: Any) -> str:
        """For the report. Each of the step's own arguments is a name, or a tuple of names."""
        raise NotImplementedError


def step_of(node: object, kind: type) -> Any:
    return node.target if isinstance(node, Node) and isinstance(node.target, kind) else None


def is_pure(node: Node) -> bool:
    """All of `convert`'s nodes are. The backend's graphs hold others too."""
    if node.op in ("placeholder", "get_attr") or step_of(node, Step):
        return True
    is_private = not works_in_place(node) or name_of(node.args[0]) == "call_layer"
    return name_of(node) is not None and is_private and "out" not in node.kwargs


def only_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def operands(node: object, name: str) -> Iterable[tuple[Any, Any]]:
    """Both orders of the two arguments of a plain sum or product."""
    if isinstance(node, Node) and name_of(node) == name and len(node.args) == 2 and not node.kwargs:
        yield from (node.args, node.args[::-1])


def inputs_of(nodes: Sequence[Node]) -> list[Node]:
    members = set(nodes)
    return [*dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in members)]


def collapse(
    members: Collection[Node],
    results: Sequence[Node],
    make_step: Callable[[Callable[..., Any]], Step],
    *arguments: Any,
    copied: Collection[Node] = (),
) -> list[Node] | None:
    """Puts a step in the place of the last of `members`, and returns the nodes of its results.

    With several results, it returns a tuple. `copied` members may stay for their other users.
    Nothing changes, and this returns None, if any other value on the way is needed.
    """
    graph = results[0].graph
    nodes = [node for node in graph.nodes if node in members]
    kept = _kept(nodes, results, copied)
    needed: list[Node] = []
    map_arg(arguments, needed.append)
    if kept is None or any(x in members for x in needed) or not _sink_users(nodes, results, kept):
        return None
    inputs = inputs_of(nodes)
    result = results[0] if len(results) == 1 else tuple(results)
    step: Any = make_step(Listing(nodes, inputs, result).function())
    callees = {node.meta.get("callee") for node in nodes}
    with graph.inserting_before(nodes[-1].next):
        call = graph.create_node("call_function", step, (tuple(inputs), *arguments), name="step")
        items = range(len(results) if len(results) > 1 else 0)
        outputs = [graph.call_function(operator.getitem, (call, i)) for i in items] or [call]
    for node in (call, *outputs):
        node.meta["callee"] = next(iter(callees)) if len(callees) == 1 else None
    for old, new in zip(results, outputs, strict=True):
        new.meta = old.meta | new.meta
        if old not in inputs:
            old.replace_all_uses_with(new, lambda user: user not in members)
    for node in reversed(nodes):
        if node not in kept:
            graph.erase_node(node)
    return outputs


def _kept(nodes: list[Node], results: Sequence[Node], copied: Collection[Node]) -> set[Node] | None:
    gone, kept = set(nodes), set()
    for node in reversed(nodes):
        if node not in results and not gone.issuperset(node.users):
            gone.remove(node)
            kept.add(node)
    is_whole = kept <= set(copied) and not any(x in results for x in inputs_of([*kept]))
    return kept if is_whole else None


def _sink_users(nodes: list[Node], results: Sequence[Node], kept: set[Node]) -> bool:
    """Moves what uses a result too early to after the last member, unless a member needs it."""
    members, late = set(nodes), dict[Node, None]()
    made = members.intersection(results)
    node = nodes[0]
    while node is not nodes[-1]:
        node = node.next
        if not is_pure(node):
            return False
        if node in members:
            if any(x in late for x in node.all_input_nodes):
                return False
        elif any(x in made or x in late for x in node.all_input_nodes):
            late[node] = None
    # Each dropout is to get the same random numbers as before.
    if any(name_of(node) == "dropout" for node in late):
        return False
    for node in reversed(late):
        nodes[-1].append(node)
    return True
