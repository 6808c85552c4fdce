"""Finds the patterns of a transformer in a graph, and puts a step in the place of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..code import Listing
from ..operations import works_in_place
from .attention import fuse_attention
from .feed_forward import fuse_feed_forward, fuse_residuals, is_layer_of
from .float8_readers import handed_to, layers_reading, quantize_results
from .formulas import unobserved
from .graphs import Settings, Step, step_of
from .norms import find_norms, fuse_additions, narrow_results, protect_inputs
from .rotations import find_rotations

__all__ = ["Fused", "Input", "Settings", "fuse", "handed_to"]

_NOTES = ("callee", "parameter", "is_float8")


@dataclass(frozen=True)
class Input:
    """Stands for a node: the placeholder at this position, or with -1 any other."""

    position: int


class Fused(NamedTuple):
    # A function of the graph's placeholders.
    run: Callable[..., Any]
    # The steps that no child would run by itself, each with its own arguments.
    steps: tuple[tuple[Step, tuple[Any, ...]], ...]
    # The inputs that only FP8 layers read, each with those layers. All are placeholders' positions.
    float8_readers: dict[int, list[int]]


@dataclass(frozen=True)
class _Request:
    """Blocks of one class give equal requests, and so share one result."""

    listing: Listing
    notes: tuple[object, ...]
    changed: tuple[int, ...]
    settings: Settings
    graphs: list[Graph] = field(compare=False)


def fuse(graph: Graph, changed: Sequence[int], settings: Settings) -> Fused | None:
    """`changed` are the positions of the outputs that later code may change in place."""
    if any(works_in_place(x) and len(x.args[0].users) > 1 for x in graph.nodes):
        return None
    notes = tuple(x.meta.get(key) for x in graph.nodes for key in _NOTES)
    found: Fused | None = unobserved(
        _fuse, _Request(_listing(graph), notes, tuple(changed), settings, [graph])
    )
    return found


@lru_cache(maxsize=256)
def _fuse(request: _Request) -> Fused | None:
    graph, settings = request.graphs.pop(), request.settings
    changed: list[Node] = []
    if settings.allows("norm"):
        find_norms(graph, settings)
    if settings.allows("rope"):
        find_rotations(graph, settings)
    if settings.allows("qkv"):
        fuse_attention(graph, settings)
    fuse_feed_forward(graph, settings)
    outputs: Any = graph.output_node().args[0]
    map_arg([outputs[i] for i in request.changed], changed.append)
    protect_inputs(graph, changed)
    if settings.allows("residual"):
        fuse_additions(graph)
        fuse_residuals(graph)
    narrow_results(graph, is_layer_of)
    quantize_results(graph)
    inputs: dict[Node, Any] = dict.fromkeys(graph.nodes, Input(-1))
    inputs |= {x: Input(i) for i, x in enumerate(graph.find_nodes(op="placeholder"))}
    steps = tuple(
        (step, map_arg(node.args[1:], inputs.__getitem__))
        for node in graph.nodes
        if (step := step_of(node, Step)) and node.meta["callee"] is None
    )
    readers = {
        inputs[x].position: [inputs[layer].position for layer in layers]
        for x in graph.find_nodes(op="placeholder")
        if (layers := layers_reading(x))
    }
    return Fused(_listing(graph).function(), steps, readers) if steps else None


def _listing(graph: Graph) -> Listing:
    nodes = [node for node in graph.nodes if node.op.startswith("call")]
    return Listing(nodes, graph.find_nodes(op="placeholder"), graph.output_node().args[0])
