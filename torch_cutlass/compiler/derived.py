"""Fuses the operations whose op is derived from their epilogue. None of them is named here."""

import torch
from torch.fx import Node

from ..catalog.epilogues.graph import ACCUMULATOR, COLUMN, MATRIX, OPERAND, RESULT, ROW, Input
from ..catalog.operations import OPERATIONS
from ..runtime.dtypes import torch_dtype
from .elementwise import Match, Subgraph
from .nodes import dependents, erase_unused, insert, is_in_memory, replace, value
from .products import Product, as_vector


def fuse_derived(product: Product, subgraph: Subgraph) -> bool:
    """Whether it fused one. It takes those with one product, and one result of its dtype."""
    for name, operation in OPERATIONS.items() if product.is_bare else ():
        epilogue, node = operation.epilogue, product.node
        if not operation.is_derived or operation.is_grouped or epilogue.products != 1:
            continue
        results = [(x.kind, x.dtype) for x in epilogue.outputs if not x.is_optional]
        match = results in ([(MATRIX, OPERAND)], [(MATRIX, RESULT)]) and subgraph.match(epilogue)
        if not match:
            continue
        ports = [port for port in epilogue.inputs if port.name in epilogue.ports]
        given = {x: subgraph.bound(match, x.node) for x in ports if x.node in match.variables}
        if reason := _why_unfused(node, subgraph, match, given):
            product.unfused.append(f"{name}: {reason}")
            continue
        inputs = [_shaped(product, x, given[x]) if x in given else None for x in ports]
        keywords = {"activation": match.activation} if match.activation else {}
        op = getattr(torch.ops.cutlass, name).default
        product.node = insert(node, op, *product.operands, *inputs, **keywords)
        replace(match.results[0], subgraph.shaped_like(match.results[0], product.node))
        erase_unused(node)
        product.fused.append(name)
        return True
    return False


def _why_unfused(
    product: Node, subgraph: Subgraph, match: Match, given: dict[Input, Node]
) -> str | None:
    if subgraph.escaping(match.results, [product]) or dependents([product]) & {*given.values()}:
        return "the product, or a value from the middle of it, is used elsewhere"
    own = value(product).dtype
    named = {OPERAND: own, RESULT: own, ACCUMULATOR: torch.float32}
    for port, node in given.items():
        if value(node).dtype != (dtype := named.get(port.dtype) or torch_dtype(port.dtype)):
            return f"its {port.name} is not {dtype}"
        if port.kind == MATRIX and not is_in_memory(node):
            return f"its {port.name} would have to be written out first"
    return None


def _shaped(product: Product, port: Input, node: Node) -> Node:
    if port.kind == ROW:
        return as_vector(node, product.node)
    return product.shaped_like_result(node, is_column=port.kind == COLUMN)
