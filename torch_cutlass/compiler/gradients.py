"""Fuses the gradient of an activation or a gate into the product that it multiplies."""

from collections.abc import Sequence

from torch.fx import Node

from ..catalog.epilogues.definitions import mlp
from ..catalog.epilogues.graph import Epilogue
from ..ops.fused.mlp_gradients import ACTIVATION_BIAS_GRAD, ACTIVATION_GRAD, GATE_GRAD
from .elementwise import Match, Subgraph
from .nodes import (
    aten,
    dependents,
    equal,
    insert,
    is_contiguous,
    is_in_memory,
    must_be_stored,
    replace,
    reshapes,
    value,
)
from .products import Product


def fuse_gradient(product: Product, subgraph: Subgraph) -> None:
    if not product.is_bare:
        return
    if match := subgraph.match(mlp.GATE_GRAD):
        _fuse(product, subgraph, f"{match.activation} gate gradient", mlp.GATE_GRAD, match)
    elif match := subgraph.match(mlp.ACTIVATION_GRAD):
        _fuse(product, subgraph, f"{match.activation} gradient", mlp.ACTIVATION_GRAD, match)


def _fuse(
    product: Product, subgraph: Subgraph, name: str, epilogue: Epilogue, match: Match
) -> None:
    node, results = product.node, match.results
    saved = [subgraph.bound(match, port.node) for port in epilogue.inputs]
    if reason := _why_unfused(node, subgraph, results, saved):
        product.unfused.append(f"{name}: {reason}")
        return
    row_sum = _row_sum(results[0], node) if epilogue.reductions else None
    op = GATE_GRAD if len(results) == 2 else ACTIVATION_BIAS_GRAD if row_sum else ACTIVATION_GRAD
    inputs = map(product.shaped_like_result, saved)
    call = insert(node, op, *product.operands, *inputs, activation=match.activation)
    further = subgraph.substitute(match, call, [product], name)
    if row_sum:
        sizes = [*(value(row_sum).dim() - 1) * [1], -1]
        replace(row_sum, insert(row_sum, aten.reshape.default, further[0], sizes))
        product.fused.append("bias gradient")


def _why_unfused(
    product: Node, subgraph: Subgraph, results: Sequence[Node], saved: Sequence[Node]
) -> str | None:
    if subgraph.escaping(results, [product]) or dependents([product]).intersection(saved):
        return "the product is used elsewhere too"
    if not all(map(must_be_stored, results)):
        return "Inductor applies it in a later kernel, and never writes it out"
    for node in saved:
        tensor = value(node)
        if not (is_in_memory(node) and is_contiguous(tensor)):
            return "the activation's input would have to be written out first"
        if tensor.dtype != value(product).dtype:
            return "the activation's input has another dtype than the product"
    return None


def _row_sum(gradient: Node, product: Node) -> Node | None:
    """The bias gradient: the sum over all axes but the product's last."""
    for node in reshapes(gradient):
        tensor = value(node)
        leading = set(range(tensor.dim() - 1))
        for user in node.users:
            axes = user.args[1] if user.target is aten.sum.dim_IntList else None
            if (
                isinstance(axes, list)
                and leading
                and {axis % tensor.dim() for axis in axes} == leading
                and equal(tensor.shape[-1:], value(product).shape[-1:])
                and value(user).dtype == tensor.dtype
            ):
                return user
    return None
