"""Fuses an activation or a gate into the products before it."""

from collections.abc import Mapping, Sequence

from torch.fx import Node

from ..catalog.epilogues.definitions.linear import LINEAR
from ..catalog.epilogues.definitions.mlp import GATE
from ..catalog.epilogues.nodes import UP_PRODUCT
from ..compat import OpOverload
from ..ops.dense.gemm import GEMM, GEMM_SAVING
from ..ops.fused.gated_gemm import GATED_GEMM, GATED_GEMM_SAVING
from ..ops.grouped.grouped_gemm import GROUPED_GATED_GEMM_SAVING, GROUPED_GEMM, GROUPED_GEMM_SAVING
from .elementwise import Match, Subgraph
from .grouped import may_be_gated
from .nodes import CONVERT, RESHAPES, aten, dependents, equal, insert, must_be_stored, source, value
from .products import Product

# The op that also returns the activation's input. Products of 8-bit operands have none.
_SAVING: dict[OpOverload, OpOverload] = {GEMM: GEMM_SAVING, GROUPED_GEMM: GROUPED_GEMM_SAVING}


def fuse_activation(product: Product, subgraph: Subgraph) -> None:
    node = product.node
    if (match := _longest_activation(node, subgraph)) is None:
        return
    escaping = subgraph.escaping(match.results, [node])
    if reason := _why_unfused(subgraph, match, escaping):
        product.unfused.append(f"{match.activation}: {reason}")
        return
    if escaping and value(product.operands[0]).itemsize == 1:
        product.unfused.append(f"{match.activation}: its input is used elsewhere too")
        return
    assert isinstance(node.target, OpOverload)
    op = _SAVING[node.target] if escaping else node.target
    call = insert(node, op, *node.args, **node.kwargs, activation=match.activation)
    subgraph.substitute(match, call, [product], str(match.activation))


def _longest_activation(product: Node, subgraph: Subgraph) -> Match | None:
    """A squared ReLU starts with a ReLU, which is fused alone only if the whole cannot be."""
    matches = list(subgraph.matches(LINEAR))
    for match in matches:
        escaping = subgraph.escaping(match.results, [product])
        if match.activation == "relu2" and not _why_unfused(subgraph, match, escaping):
            return match
    return next(iter(matches), None)


def fuse_gate(gate: Product, subgraph: Subgraph, products: Mapping[Node, Product]) -> None:
    if (match := subgraph.match(GATE)) is None:
        return
    name, up = f"{match.activation} gate", products.get(subgraph.bound(match, UP_PRODUCT))
    if up is None or not _can_pair(gate, up):
        gate.unfused.append(f"{name}: it needs two like products of one input")
        return
    escaping = subgraph.escaping(match.results, [gate.node, up.node])
    if reason := _why_unfused(subgraph, match, escaping):
        gate.unfused.append(f"{name}: {reason}")
        return
    if may_be_gated(gate.node):
        op = GROUPED_GATED_GEMM_SAVING if escaping else GROUPED_GEMM
        arguments = (*gate.node.args, None, None, None, None, up.operands[1])
    else:
        op = GATED_GEMM_SAVING if escaping else GATED_GEMM
        arguments = (*gate.operands, up.operands[1], gate.node.args[2], up.node.args[2])
    call = insert(gate.node, op, *arguments, activation=match.activation)
    subgraph.substitute(match, call, [gate, up], name)


def _why_unfused(subgraph: Subgraph, match: Match, escaping: Sequence[Node]) -> str | None:
    if not all(map(subgraph.is_variable, escaping)):
        return "a value from the middle of it is used elsewhere"
    if escaping and not must_be_stored(*match.results):
        return "Inductor applies it in a later kernel, and never writes it out"
    return None


def _can_pair(gate: Product, up: Product) -> bool:
    are_grouped_alike = (
        gate.node.target is up.node.target is GROUPED_GEMM
        and gate.node.args[2:] == up.node.args[2:]
    )
    if not (are_grouped_alike or (gate.is_linear and up.is_linear)):
        return False
    (a, b_gate), (a_up, b_up) = gate.operands, up.operands
    return (
        _are_equal(a, a_up)
        and equal(value(b_gate).shape, value(b_up).shape)
        and equal(value(b_gate).stride(), value(b_up).stride())
        and up.node not in dependents([gate.node])
        and gate.node not in dependents([up.node])
    )


def _are_equal(left: Node, right: Node) -> bool:
    """Inference graphs repeat the reshapes and conversions of a shared input."""
    return left is right or (
        left.target == right.target
        and left.target in (*RESHAPES, CONVERT, aten.expand.default, aten.clone.default)
        and value(left).dtype == value(right).dtype
        and equal(value(left).shape, value(right).shape)
        and _are_equal(source(left), source(right))
    )
