"""Fuses an output head with the cross-entropy after it, in Dynamo's graph.

Models return their logits beside the loss. The graph then returns the head's input in their place,
and lazy logits are made from that after it has run.
"""

import math
from collections.abc import Callable, Sequence
from itertools import dropwhile, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from ..conversion.code import Listing
from ..conversion.operations import LINEARS, argument, name_of
from ..nn.converted.lazy.head import LEAST_LOGITS, logits_when_read
from ..ops.loss.derivatives import REDUCTIONS
from ..ops.loss.functions import LINEAR_CROSS_ENTROPY
from .dynamo_nodes import Layer, describe, example, is_quiet, linear_parts, replace
from .report import Outcome
from .settings import Settings

_ARGUMENTS: dict[str, object] = dict.fromkeys(("input", "target", "weight", "size_average"))
_ARGUMENTS |= {"ignore_index": -100, "reduce": None, "reduction": "mean", "label_smoothing": 0.0}


class Returned(NamedTuple):
    """Logits that the graph no longer computes. The numbers are positions."""

    output: int
    weight: int
    bias: int | None
    # From the head's logits to those that are returned.
    finish: Callable[[Tensor], Tensor]


class _Shaping(NamedTuple):
    """The loss takes `outer * tanh(inner * logits)`, or with no `outer` just `inner * logits`."""

    inner: float = 1.0
    outer: float | None = None
    # The indices that pick its rows.
    slices: tuple[Any, ...] = ()


def fuse_losses(graph: Graph, settings: Settings, outcomes: list[Outcome]) -> list[Returned]:
    losses = [node for node in graph.nodes if node.target is functional.cross_entropy]
    return [
        x for node in losses if settings.allows("loss") for x in _fuse(node, settings, outcomes)
    ]


def with_logits(compiled: Callable[..., Any], returned: Sequence[Returned]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        outputs = list(compiled(*inputs))
        for output, weight, bias, finish in returned:
            parameters = inputs[weight], None if bias is None else inputs[bias]
            outputs[output] = finish(logits_when_read(outputs[output], *parameters))
        return outputs

    return run if returned else compiled


def _fuse(loss: Node, settings: Settings, outcomes: list[Outcome]) -> list[Returned]:
    given = {name: argument(loss, i, name, x) for i, (name, x) in enumerate(_ARGUMENTS.items())}
    chain = [given.pop("input")]
    while name_of(chain[0]) and chain[0].target not in LINEARS and chain[0].all_input_nodes:
        chain.insert(0, chain[0].all_input_nodes[0])
    head, graph = chain[0], loss.graph
    found = linear_parts(head, settings)
    shaping = found and _shaping(chain)
    if not (found and shaping and _is_usual(example(chain[-1]), **given) and is_quiet(head, loss)):
        return []
    (x, layer), logits = found, example(head)
    is_small = statically_known_true(logits.numel() < LEAST_LOGITS) and not settings.replace_all
    returned = _returned(chain, loss, layer)
    if is_small or returned is None:
        return []
    outcomes.append(Outcome("forward", describe(x, layer, logits.dtype), None, ("loss",)))
    with graph.inserting_before(loss):
        x = rows = graph.call_method("to", (x, logits.dtype))
        for index in shaping.slices:
            rows = graph.call_method("__getitem__", (rows, index))
        rows = graph.call_method("flatten", (rows, 0, -2))
        tensors = rows, layer.weight, given["target"], layer.bias, given["weight"]
        keywords = {name: given[name] for name in ("reduction", "ignore_index", "label_smoothing")}
        keywords |= {"softcap": shaping.outer, "logit_scale": shaping.inner * (shaping.outer or 1)}
        fused = graph.call_function(LINEAR_CROSS_ENTROPY, tensors, keywords)
        replace(loss, graph.call_method("to", (fused, example(loss).dtype)))
    for node in reversed(chain):
        node.replace_all_uses_with(x)
        graph.erase_node(node)
    return returned


def _is_usual(logits: Tensor, target: Node, weight: Node | None, **others: Any) -> bool:
    classes = example(target)
    return (
        logits.dim() == 2
        and (classes.dim(), classes.dtype) == (1, torch.int64)
        and not (weight and example(weight).requires_grad)
        and (others["size_average"], others["reduce"]) == (None, None)
        and others["reduction"] in REDUCTIONS
        and not any(isinstance(value, Node) for value in others.values())
    )


def _shaping(chain: list[Any]) -> _Shaping | None:
    """None unless each step keeps every row whole, and scales or caps it at most."""
    inner, outer, slices, head = 1.0, None, [], example(chain[0])
    is_reshaped = False
    for before, node in pairwise(chain):
        name, value = name_of(node), example(node)
        # `2 * x` has the tensor second.
        others = node.args[:1] if name == "mul" and node.args[1:] == (before,) else node.args[1:]
        factor: Any = others[0] if len(others) == 1 and not node.kwargs else None
        if (
            not isinstance(value, Tensor)
            or value.dim() < 2
            or not statically_known_true(value.shape[-1] == head.shape[-1])
        ):
            return None
        if (
            name in ("mul", "div", "truediv")
            and type(factor) in (int, float)
            and 0 < factor < math.inf
        ):
            factor = factor if name == "mul" else 1 / factor
            inner, outer = (inner * factor, None) if outer is None else (inner, outer * factor)
        elif name == "tanh" and outer is None:
            outer = 1.0
        elif name == "getitem" and not is_reshaped and _cuts_rows(factor, example(before).dim()):
            slices.append(factor)
        elif name in ("view", "reshape", "flatten", "contiguous", "float", "to"):
            is_reshaped |= name in ("view", "reshape", "flatten")
            if value.dtype not in (head.dtype, torch.float32) or value.device != head.device:
                return None
        else:
            return None
    return _Shaping(inner, outer, tuple(slices))


def _cuts_rows(index: Any, rank: int) -> bool:
    """Whether it takes slices of the leading axes alone."""
    parts = index if isinstance(index, tuple) else (index,)
    reaches_last = len(parts) == rank or any(x is ... for x in parts)
    is_simple = all(x is ... or isinstance(x, slice) for x in parts)
    return is_simple and (not reaches_last or parts[-1] is ... or parts[-1] == slice(None))


def _returned(chain: list[Node], loss: Node, layer: Layer) -> list[Returned] | None:
    """None if anything else needs the logits, or if those that are returned cannot be lazy."""
    graph = loss.graph
    output: Any = graph.output_node()
    if not all({*chain, loss, output}.issuperset(node.users) for node in chain):
        return None
    inputs, returned = graph.find_nodes(op="placeholder"), []
    # The parameters are read again after the graph, so nothing in it may change them.
    later = [*dropwhile(lambda node: node is not loss, graph.nodes)]
    are_untouched = all(x in inputs and x.users.keys().isdisjoint(later) for x in layer[:2] if x)
    for position, node in enumerate(output.args[0]):
        if node in chain:
            steps = chain[1 : chain.index(node) + 1]
            is_closed = all(len(step.all_input_nodes) == 1 for step in steps)
            # Without gradients, logits are returned to be read.
            if not (is_closed and are_untouched and example(node).requires_grad):
                return None
            weight = inputs.index(layer.weight)
            bias = None if layer.bias is None else inputs.index(layer.bias)
            finish = Listing(steps, chain[:1], node).function()
            returned.append(Returned(position, weight, bias, finish))
    return returned
