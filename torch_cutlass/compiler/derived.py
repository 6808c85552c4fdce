"""Fuses the operations whose op is derived from their epilogue. None of them is named here."""

from torch.fx import Node

from ..catalog.epilogues.graph import COLUMN, MATRIX, ROW, Input
from ..catalog.operations import OPERATIONS
from ..ops.fused.derived import DERIVED
from ..ops.fused.epilogue_call import EpilogueCall, call_of
from .elementwise import Match, Subgraph
from .nodes import dependents, insert, is_in_memory, value
from .products import Product, as_vector


def fuse_derived(product: Product, subgraph: Subgraph) -> bool:
    """Whether it fused one. It takes those with one product, and one result of its dtype."""
    for name, op in DERIVED.items() if product.is_bare else ():
        epilogue, node = OPERATIONS[name].epilogue, product.node
        call, dtype = call_of(epilogue.text), value(node).dtype
        results = [(port.kind, call.dtype_of(port, dtype)) for port in call.outputs]
        match = epilogue.products == 1 and results == [(MATRIX, dtype)] and subgraph.match(epilogue)
        if not match or any(port.node not in match.variables for port in epilogue.inputs):
            continue
        given = {port: subgraph.bound(match, port.node) for port in epilogue.inputs}
        if reason := _why_unfused(call, node, subgraph, match, given):
            product.unfused.append(f"{name}: {reason}")
            continue
        inputs = [_shaped(product, *each) for each in given.items()]
        keywords = {"activation": match.activation} if match.activation else {}
        fused = insert(node, op, *product.operands, *inputs, **keywords)
        subgraph.substitute(match, fused, [product], name)
        return True
    return False


def _why_unfused(
    call: EpilogueCall, product: Node, subgraph: Subgraph, match: Match, given: dict[Input, Node]
) -> str | None:
    if subgraph.escaping(match.results, [product]) or dependents([product]) & {*given.values()}:
        return "the product, or a value from the middle of it, is used elsewhere"
    for port, node in given.items():
        if value(node).dtype != (dtype := call.dtype_of(port, value(product).dtype)):
            return f"its {port.name} is not {dtype}"
        if port.kind == MATRIX and not is_in_memory(node):
            return f"its {port.name} would have to be written out first"
    return None


def _shaped(product: Product, port: Input, node: Node) -> Node:
    if port.kind == ROW:
        return as_vector(node, product.node)
    return product.shaped_like_result(node, is_column=port.kind == COLUMN)
