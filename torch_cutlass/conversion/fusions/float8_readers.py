"""Finds the norms that only FP8 layers read, in their own graph or at the start of a child's."""

from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..operations import name_of
from .attention import AttentionStep, MergedStep
from .feed_forward import LayersStep, is_layer
from .graphs import step_of
from .norms import NormStep


def handed_to(x: Any, list_layers: Any, child: Any, argument: int | str) -> Any:
    """Marks a result that only `child` gets. `list_layers(child, argument)` are its readers."""
    return x


def layers_reading(x: Node) -> list[Node] | None:
    """The FP8 layers that take `x`, or None if anything else needs its values."""
    layers: list[Any] = []
    for user in x.users:
        given: Any = user.args
        rest: list[Node] = []
        if is_layer(user):
            layers.append(given[0])
        elif step := step_of(user, LayersStep):
            layers += given[2][: 1 + step.has_up]
            map_arg(user.args[2:], rest.append)
        elif step_of(user, AttentionStep) or step_of(user, MergedStep):
            layers += given[2]
            map_arg(user.args[2:], rest.append)
        elif name_of(user) not in ("getattr", "size"):
            return None
        if x in rest:
            return None
    return layers if layers and all("is_float8" in layer.meta for layer in layers) else None


def quantize_results(graph: Graph) -> None:
    for node in graph.nodes:
        if (step := step_of(node, NormStep)) and not any(node.args[4:]):
            y = next(x for x in node.users if x.args[1] == 0) if step.hands_on else node
            if [user.target for user in y.users] == [handed_to]:
                node.kwargs = {"child": next(iter(y.users)).args[1:]}
            elif layers := layers_reading(y):
                node.kwargs = {"layers": tuple(layers)}
            else:
                continue
            node.meta["callee"] = None
    for mark in graph.find_nodes(op="call_function", target=handed_to):
        mark.replace_all_uses_with(mark.args[0])
        graph.erase_node(mark)
