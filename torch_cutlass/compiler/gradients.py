"""Fuses the gradient of an activation or a gate into the product that it multiplies."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from ..catalog.epilogues.definitions import mlp
from ..catalog.epilogues.graph import Epilogue
from ..ops.fused.mlp_gradients import ACTIVATION_BIAS_GRAD, ACTIVATION_GRAD, GATE_GRAD
from ..ops.grouped.grouped_gate_grad import GROUPED_GATE_GRAD
from ..ops.grouped.grouped_gemm import GROUPED_GEMM
from .elementwise import Match, Subgraph
from .nodes import (
    aten,
    dependents,
    equal,
    erase_unused,
    insert,
    is_contiguous,
    is_in_memory,
    must_be_stored,
    outputs,
    replace,
    reshapes,
    value,
)
from .products import Product


def fuse_gradient(product: Product, subgraph: Subgraph) -> None:
    if product.node.target is GROUPED_GEMM and (match := subgraph.match(mlp.GATE_GRAD)):
        _fuse_grouped(product, subgraph, match)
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
    if reason := _why_unfused(node, subgraph, results, saved, results):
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


def _fuse_grouped(product: Product, subgraph: Subgraph, match: Match) -> None:
    """The op writes both gradients side by side. Its routing weights are 1 here."""
    node, results, name = product.node, match.results, f"{match.activation} gate gradient"
    saved = [subgraph.bound(match, port.node) for port in mlp.GATE_GRAD.inputs]
    joined, *others = {user for result in results for user in result.users}
    is_joined = joined.target is aten.cat.default and joined.args in [
        ([*results], x) for x in (1, -1)
    ]
    is_matrix = value(node).dim() == 2 and equal(value(results[0]).shape, value(node).shape)
    if others or not (is_joined and is_matrix):
        reason: str | None = "in groups it needs one weight that holds the gate and then up"
    else:
        reason = _why_unfused(node, subgraph, results, saved, [joined])
    if reason:
        product.unfused.append(f"{name}: {reason}")
        return
    m, device = value(node).shape[0], value(node).device
    rows = m if isinstance(m, int) else insert(node, aten.sym_size.int, product.operands[0], 0)
    ones = insert(node, aten.full.default, [rows], 1, dtype=torch.float32, device=device)
    inputs = *map(product.shaped_like_result, saved), ones
    product.node = insert(node, GROUPED_GATE_GRAD, *node.args, *inputs, activation=match.activation)
    joined.replace_all_uses_with(outputs(node, product.node)[0])
    for unused in (joined, node):
        erase_unused(unused)
    product.fused.append(name)


def _why_unfused(
    product: Node,
    subgraph: Subgraph,
    results: Sequence[Node],
    saved: Sequence[Node],
    written: Sequence[Node],
) -> str | None:
    if subgraph.escaping(results, [product]) or dependents([product]).intersection(saved):
        return "the product is used elsewhere too"
    if not all(map(must_be_stored, written)):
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
