"""Reads and changes the nodes of Dynamo's graph, whose targets are Python's own functions."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..conversion.fusions.graphs import is_pure
from ..conversion.operations import LINEARS, argument
from ..ops.float8.gathered_weight import GatheredWeight
from ..ops.fused.projections import PROJECT
from ..runtime.dtypes import HALF_DTYPES, torch_name
from ..runtime.policy import why_keep_pytorch
from .settings import Settings


class Layer(NamedTuple):
    """A projection, as the ops take it."""

    weight: Node
    bias: Node | None
    a: Node | None = None
    b: Node | None = None
    scale: float = 0.0
    dropout: float = 0.0
    # Its place in PRECISIONS.
    precision: float = 0.0


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def linear_parts(node: Any, settings: Settings | None = None) -> tuple[Node, Layer] | None:
    """The input and the layer of an `F.linear`. With `settings`, only one that we would run."""
    if not isinstance(node, Node) or node.target not in LINEARS or "activation" in node.kwargs:
        return None
    x, weight, bias = (argument(node, *each) for each in enumerate(("input", "weight", "bias")))
    tensors = [example(each) for each in (node, x, weight, bias) if each is not None]
    # Tensor subclasses have fake tensors inside them, and classes of their own.
    if any(type(each).__name__ != "FakeTensor" or each.layout != torch.strided for each in tensors):
        return None
    out = tensors[0]
    if (
        tensors[2].dim() != 2
        or out.dim() < 2
        or any(y.shape != out.shape[-1:] for y in tensors[3:])
    ):
        return None
    if settings and (
        not (out.dtype in HALF_DTYPES or (settings.replace_all and out.dtype is torch.float32))
        or why_keep_pytorch(out.dtype, out.device, replace_all=settings.replace_all)
    ):
        return None
    return x, Layer(weight, bias)


def projection_parts(node: Node) -> tuple[Node, Layer] | None:
    """The input and the layer of a converted layer that has its own autograd node."""
    given: Any = node.args
    if node.target is not PROJECT or len(given) != 4 or len(given[1]) != 4 or given[3] is not None:
        return None
    kinds = {type(example(x)).__name__ for x in node.all_input_nodes}
    is_plain = kinds <= {"FakeTensor", GatheredWeight.__name__}
    return (given[0], Layer(*given[1], *given[2])) if is_plain else None


def describe(x: Node, layer: Layer, dtype: torch.dtype) -> str:
    shapes = tuple(example(x).shape), tuple(example(layer.weight).shape[::-1])
    return f"linear {torch_name(dtype)} {shapes[0]} @ {shapes[1]}"


def is_quiet(first: Node, last: Node) -> bool:
    """Whether nothing between them may change a tensor or a mode."""
    node = first
    while node is not last and (is_pure(node) or node.target is PROJECT):
        node = node.next
    return node is last


def replace(old: Node, new: Node) -> None:
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
