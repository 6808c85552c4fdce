"""Cuts an epilogue into the three stages in which our kernels run it.

1. On the whole tile, in place: what needs only scalars and row vectors, such as a bias.
2. On each chunk, up to the `narrow` nodes: what needs matrices too, such as `c`.
3. The tail. It starts from 16-bit values, so a kernel can defer it into the next tile's main loop.

An epilogue in which a product reaches an output without a `narrow` is all tail, and runs in FP32.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from .evaluation import Factor, substituted
from .graph import MATRIX, ROW, SCALAR, Epilogue, Input
from .nodes import Node, ordered


class Stage(NamedTuple):
    starts: tuple[Node, ...]
    ends: tuple[Node, ...]
    inputs: tuple[Input, ...]

    @property
    def is_empty(self) -> bool:
        return self.starts == self.ends

    @property
    def may_be_skipped(self) -> bool:
        """Whether it changes nothing if its scalars are 1 and its other inputs absent."""
        if not all(port.is_optional or port.kind == SCALAR for port in self.inputs):
            return False
        absent = {port.node: Factor if port.kind == SCALAR else None for port in self.inputs}
        kept = {node: node for node in self.starts}
        return tuple(substituted(self.ends, {**absent, **kept})) == self.starts


class Stages(NamedTuple):
    """The first two have a start and an end for each product."""

    tile: Stage
    chunk: Stage
    tail: Stage
    can_defer: bool

    @property
    def takes_narrow_products(self) -> bool:
        """Whether the products may be rounded to 16 bits before anything else."""
        return self.can_defer and self.tile.is_empty and self.chunk.is_empty

    @property
    def only_adds_biases(self) -> bool:
        """Whether nothing but optional row vectors comes before that rounding."""
        return self.can_defer and self.tile.may_be_skipped and self.chunk.is_empty


@cache
def stages(epilogue: Epilogue) -> Stages:
    def stage(starts: Sequence[Node], ends: Sequence[Node]) -> Stage:
        nodes = ordered(ends, stop_at=starts)
        return Stage(
            tuple(starts), tuple(ends), tuple(x for x in epilogue.inputs if x.node in nodes)
        )

    products = [Node("product", (), index) for index in range(epilogue.products)]
    results = [output.node for output in epilogue.outputs]
    cuts = [node for product in products if (node := _first_narrow(epilogue, product))]
    if cuts and len(cuts) == len(products):
        values = [node.args[0] for node in cuts]
        middles = [_tile_end(epilogue, *pair) for pair in zip(products, values, strict=True)]
        chunk, tail = stage(middles, values), stage(cuts, results)
        # Matrices arrive in the order of the chunks, so only one stage can read any.
        readers = [any(x.kind == MATRIX for x in each.inputs) for each in (chunk, tail)]
        if not (all(readers) or set(products) & set(ordered(results, stop_at=cuts))):
            return Stages(stage(products, middles), chunk, tail, can_defer=True)
    empty = stage(products, products)
    return Stages(empty, empty, stage(products, results), can_defer=False)


def _products_in(node: Node, stop_at: Sequence[Node] = ()) -> set[Node]:
    return {x for x in ordered([node], stop_at) if x.op == "product" and x not in stop_at}


def _first_narrow(epilogue: Epilogue, product: Node) -> Node | None:
    narrows = (node for node in epilogue.nodes if node.op == "narrow")
    return next((node for node in narrows if _products_in(node) == {product}), None)


def _tile_end(epilogue: Epilogue, product: Node, value: Node) -> Node:
    """The last node on every way from `product` to `value` that the first stage can compute."""
    later = {port.node for port in epilogue.inputs if port.kind not in (SCALAR, ROW)}
    for node in reversed(ordered([value])):
        nodes = ordered([node])
        is_early = not any(x in later or x.op.startswith("activate") for x in nodes)
        if is_early and node.type == value.type and not _products_in(value, [node]):
            return node
    return product
