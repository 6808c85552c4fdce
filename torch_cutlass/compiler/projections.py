"""Fuses LoRA, q, k and v, and gates in one weight. In Dynamo's graph a layer is still one node.

Their backward passes differ from the one that autograd would derive, so a later pass cannot do it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..compat import is_erased
from ..conversion.fusions.feed_forward import LayersStep, fuse_after, is_layer
from ..conversion.fusions.graphs import Settings as Fusions
from ..conversion.fusions.graphs import only_user, operands, step_of
from ..conversion.operations import argument, call_layer, name_of
from ..ops.fused.projections import FEED_FORWARD, PROJECT
from ..planner.views import TMA_ALIGNMENT_BYTES
from .dynamo_nodes import (
    Layer,
    describe,
    example,
    is_quiet,
    linear_parts,
    projection_parts,
    replace,
)
from .report import Outcome
from .settings import Settings


def fuse_projections(graph: Graph, settings: Settings, outcomes: list[Outcome]) -> None:
    if settings.allows("lora"):
        for node in graph.nodes:
            _take_adapter(node, settings, outcomes)
    if settings.allows("qkv"):
        for node in graph.nodes:
            _merge_readers(node, settings, outcomes)
    dropouts = (node for node in graph.nodes if name_of(node) == "dropout")
    if all(len(node.all_input_nodes) == 1 for node in dropouts):  # Each is on or off for good.
        _fuse_mlps(graph, settings, outcomes)
    for node in graph.nodes:
        if is_layer(node):
            replace(node, _call(node, PROJECT, node.args[1], node.args[:1]))
        elif step := step_of(node, LayersStep):
            replace(node, _feed_forward(node, step))


def _take_adapter(base: Node, settings: Settings, outcomes: list[Outcome]) -> None:
    """`(base(x) + b(a(dropout(x.to(a.dtype)))) * scale).to(base.dtype)` becomes one layer."""
    found, total = linear_parts(base, settings), only_user(base)
    term = next((other for own, other in operands(total, "add") if own is base), None)
    if found is None or not isinstance(term, Node):
        return
    (x, layer), members = found, [base, total]
    up, scale = next((x for x in operands(term, "mul") if type(x[1]) in (int, float)), (term, 1.0))
    second = linear_parts(up)
    first = second and linear_parts(second[0])
    if not (second and first) or first[1].bias or second[1].bias:
        return
    members += [term, up, second[0]]
    source, rate, a, b = first[0], 0.0, first[1].weight, second[1].weight
    if name_of(source) == "dropout" and len(source.all_input_nodes) == 1:
        rate = argument(source, 1, "p", 0.5) * argument(source, 2, "training", True)
        members.append(source)
        source = source.args[0]  # type: ignore[assignment]
    if source is not x and _is_cast(source, example(a).dtype):
        members.append(source)
        source = source.args[0]  # type: ignore[assignment]
    end = only_user(total) if _is_cast(only_user(total), example(base).dtype) else total
    is_alike = _have_one_form(example(end), example(base)) and _have_one_form(
        example(up), example(total), False
    )
    is_thin = statically_known_true(2 * example(a).shape[0] <= example(a).shape[1])
    nodes = [node for node in base.graph.nodes if node in members or node is end]
    is_private = all(set(nodes).issuperset(node.users) for node in nodes[:-1])
    if source is x and is_alike and is_thin and is_private and is_quiet(nodes[0], end):
        adapted = Layer(layer.weight, layer.bias, a, b, float(scale), float(rate))
        outcomes.append(
            Outcome("forward", describe(x, layer, example(base).dtype), None, ("lora",))
        )
        with base.graph.inserting_before(end):
            replace(end, base.graph.call_function(call_layer, (tuple(adapted), x)))
        for node in reversed(nodes[:-1]):
            base.graph.erase_node(node)


def _is_cast(node: Any, dtype: torch.dtype) -> bool:
    if name_of(node) not in ("to", "float") or example(node).dtype is not dtype:
        return False
    return bool(example(node).device == example(node.args[0]).device)


def _have_one_form(x: Tensor, y: Tensor, dtype_too: bool = True) -> bool:
    sizes = zip(x.shape, y.shape, strict=False)
    is_even = x.dim() == y.dim() and all(statically_known_true(i == j) for i, j in sizes)
    return is_even and (x.dtype is y.dtype or not dtype_too)


def _merge_readers(x: Node, settings: Settings, outcomes: list[Outcome]) -> None:
    """Only in training, where the input's three gradients become one."""
    if len(x.users) < 3:
        return
    found = {}
    for user in x.graph.nodes:
        if user in x.users and is_layer(user):
            found[user] = Layer(*user.args[0])
        elif user in x.users and (parts := linear_parts(user, settings) or projection_parts(user)):
            found |= {user: parts[1]} if parts[0] is x else {}
    precisions = {layer.precision for layer in found.values()}
    if len(found) != 3 or len(precisions) > 1 or not all(example(y).requires_grad for y in found):
        return
    first, *_, last = found
    widths = [example(layer.weight).shape[0] for layer in found.values()]
    tokens = example(x).numel() // example(x).shape[-1]
    is_worth_a_copy = settings.replace_all or not statically_known_true(2 * tokens < sum(widths))
    is_worth_a_copy |= any(precisions)  # FP8 weights are copied in any case.
    order = {node: index for index, node in enumerate(x.graph.nodes)}
    # Dynamo puts all parameters first, unless they are computed.
    is_ready = all(order[y] < order[first] for node in found for y in node.all_input_nodes)
    if not (
        is_worth_a_copy
        and is_ready
        and all(type(y) is int for y in widths)
        and is_quiet(first, last)
    ):
        return
    packed = _call(first, PROJECT, x, [*found.values()])
    with x.graph.inserting_before(first):
        pieces = x.graph.call_method("split", (packed, tuple(widths), -1))
        slices = [x.graph.call_method("__getitem__", (pieces, i)) for i in range(3)]
        # A slice that is saved would keep all three alive.
        copies = [
            x.graph.call_method("clone", (y,), {"memory_format": torch.contiguous_format})
            for y in slices
        ]
    for (node, layer), copy in zip(found.items(), copies, strict=True):
        outcomes.append(Outcome("forward", describe(x, layer, example(node).dtype), None, ("qkv",)))
        replace(node, copy)


def _fuse_mlps(graph: Graph, settings: Settings, outcomes: list[Outcome]) -> None:
    """Those that start with an adapter, or in training with a gate of one weight.

    `convert`'s patterns find them, so for that time every linear layer takes its form.
    """
    found = {node: parts for node in graph.nodes if (parts := linear_parts(node, settings))}
    firsts = [x for x in graph.nodes if is_layer(x) or (x in found and _trains_halves(x, settings))]
    if not firsts:
        return
    targets = {node: node.target for node in found}
    descriptions = {tuple(y): describe(x, y, example(node).dtype) for node, (x, y) in found.items()}
    for node, (x, layer) in found.items():
        node.target, node.args, node.kwargs = call_layer, (tuple(layer), x), {}
    for node in firsts:
        if not is_erased(node):
            fuse_after(node, Fusions(skip_fusions=settings.skip_fusions))
    for node in graph.nodes:
        if node in found:
            node.target, node.args = targets[node], (node.args[1], *node.args[0][:2])
        elif step := step_of(node, LayersStep):
            name = step.activation + " gate" * bool(step.has_up or step.halves)
            names = [name] * (1 + step.has_up) + [f"{name} gradient"] * step.has_down
            for layer, fused in zip(node.args[2], names, strict=True):
                if description := descriptions.get(tuple(layer)):
                    outcomes.append(Outcome("forward", description, None, (fused,)))


def _trains_halves(layer: Node, settings: Settings) -> bool:
    """Only the gradient of the whole can be written with no copy."""
    out, is_halved = example(layer), name_of(only_user(layer)) == "chunk"
    is_aligned = statically_known_true(
        out.shape[-1] * out.itemsize % (2 * TMA_ALIGNMENT_BYTES) == 0
    )
    return is_halved and is_aligned and out.requires_grad and settings.allows("gradient")


def _feed_forward(node: Any, step: LayersStep) -> Node:
    x, (first, *others) = node.args[1:3]
    layers = first, others[0] if step.has_up else None, others[-1] if step.has_down else None
    out = _call(node, FEED_FORWARD, x, layers, step.activation, step.halves)
    with node.graph.inserting_before(node):
        return node.graph.call_method("to", (out, example(node).dtype))  # type: ignore[no-any-return]


def _call(before: Node, op: Any, x: Any, layers: Any, *others: Any) -> Node:
    rows = [layer or (None, None, None, None, 0.0, 0.0, 0.0) for layer in layers]
    tensors, numbers = [y for row in rows for y in row[:4]], [y for row in rows for y in row[4:]]
    with before.graph.inserting_before(before):
        return before.graph.call_function(op, (x, tensors, numbers, None, *others))
