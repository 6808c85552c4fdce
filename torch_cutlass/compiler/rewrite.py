"""The pass over each forward and backward graph.

It runs after the partitioner, so what is saved and what is recomputed stay Inductor's choice.
"""

from collections.abc import Container, Iterator, Mapping, Sequence

from torch.fx import Graph, Node

from ..ops.dense.gemm import GEMM
from .activations import fuse_activation, fuse_gate
from .addends import fuse_addends
from .alignment import align_operands
from .concatenation import store_parts_apart
from .derived import fuse_derived
from .elementwise import Subgraph
from .gradients import fuse_gradient
from .grouped import GROUPED_PRODUCTS, may_be_gated, take_grouped, why_grouped_left
from .nodes import dependents
from .products import Product, describe, has_epilogues, is_integer, pytorch_products, take, why_left
from .report import Outcome, record
from .scaled import SCALED_PRODUCTS, take_scaled
from .scaling import fuse_scaling
from .settings import Settings


def rewrite(graph: Graph, settings: Settings) -> None:
    tangents = [x for x in graph.find_nodes(op="placeholder") if x.name.startswith("tangents")]
    direction = "backward" if tangents else "forward"
    descriptions: dict[Product, str] = {}
    for node in list(pytorch_products(graph)):
        description = describe(node)
        if node.target in SCALED_PRODUCTS:
            taken = take_scaled(node, settings)
        elif node.target in GROUPED_PRODUCTS:
            taken = why_grouped_left(node, settings) or take_grouped(node)
        else:
            taken = why_left(node, settings) or take(node)
        if isinstance(taken, str):
            # A sum of integers is the same in any order.
            if settings.batch_invariant and not is_integer(node):
                raise RuntimeError(
                    f"cutlass backend: under batch_invariant the {direction} {description} "
                    f"cannot be left to PyTorch, but {taken}"
                )
            record(Outcome(direction, description, taken))
        else:
            descriptions[taken] = description

    products = list(descriptions)
    _fuse(products, dependents(tangents), settings)
    align_operands(products)
    if tangents:
        store_parts_apart(graph)
    for product, description in descriptions.items():
        record(Outcome(direction, description, None, tuple(product.fused), tuple(product.unfused)))


def _fuse(products: Sequence[Product], gradients: Container[Node], settings: Settings) -> None:
    for product in products:
        fuse_scaling(product, settings)
    every = {product.node: product for product in products}
    # Of the fusions below, `scaled_gemm` has only the activation, and `grouped_gemm` gates too.
    by_node = {node: product for node, product in every.items() if node.target is GEMM}
    gates = by_node | {node: product for node, product in every.items() if may_be_gated(node)}
    for product in by_node.values():
        fuse_addends(product, by_node, settings)

    def candidates(
        fusion: str, among: Mapping[Node, Product]
    ) -> Iterator[tuple[Product, Subgraph]]:
        for node, product in among.items():
            if product.node is node and settings.allows(fusion) and has_epilogues(node, settings):
                yield product, Subgraph(node)

    # Gradients go first: where a forward pass is recomputed, they share its intermediate values.
    for product, subgraph in candidates("gradient", gates):
        # In a gate's formulas, a recomputed product could pass for the gradient.
        if product.node in gradients:
            fuse_gradient(product, subgraph)
    for product, subgraph in candidates("gate", gates):
        fuse_gate(product, subgraph, gates)
    for product, subgraph in candidates("activation", every):
        _fuse_longest(product, subgraph)


def _fuse_longest(product: Product, subgraph: Subgraph) -> None:
    """A derived operation may start with an activation, so it goes first."""
    if not fuse_derived(product, subgraph):
        fuse_activation(product, subgraph)
