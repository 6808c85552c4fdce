"""Fuses what is added to a product: a bias, a residual, or another product."""

from collections.abc import Container
from typing import NamedTuple

from torch.fx import Node

from .nodes import (
    CONVERT,
    RESHAPES,
    aten,
    equal,
    is_contiguous,
    is_in_memory,
    is_opaque,
    is_tensor,
    readers,
    replace,
    source,
    value,
)
from .products import Product, as_vector, is_row_of
from .settings import Settings


class Addition(NamedTuple):
    """`node` adds `addend` to `result`, which is a product in any shape or dtype."""

    node: Node
    result: Node
    addend: Node

    def is_exact(self, product: Node) -> bool:
        """Whether the sum has the dtype and the layout that the product would give it."""
        total, dtype = value(self.node), value(product).dtype
        steps = [self.node, self.addend, self.result]
        while steps[-1] is not product:
            steps.append(source(steps[-1]))
        return (
            all(value(x).dtype == dtype and value(x).device == total.device for x in steps)
            and equal(total.shape, value(self.result).shape)
            and is_contiguous(total)
        )

    def is_bias(self, product: Node) -> bool:
        return is_row_of(self.addend, product) and is_row_of(self.addend, self.result)


def addition_to(product: Node) -> Addition | None:
    """The addition that is the product's only use, if there is one."""
    result = product
    while len(result.users) == 1:
        (user,) = result.users
        if user.target is aten.add.Tensor and not user.kwargs:
            others = [x for x in user.all_input_nodes if x is not result and is_tensor(x)]
            return Addition(user, result, others[0]) if others else None
        if user.target not in (*RESHAPES, CONVERT):
            break
        result = user
    return None


def fuse_addends(product: Product, products: Container[Node], settings: Settings) -> None:
    node = product.node
    while addition := addition_to(node):
        _, _, bias, c = node.args
        if bias is None and addition.is_bias(node):
            kind = "bias"
        elif c is None and equal(value(addition.addend).shape, value(addition.result).shape):
            origin = _sole_origin(addition.addend)
            if origin and origin in products and origin > node:
                return  # The later product of a sum takes in the earlier.
            kind = "sum" if origin in products else "residual"
        else:
            return
        if not settings.allows(kind):
            return
        if reason := _why_unfused(kind, addition, node):
            product.unfused.append(f"{kind}: {reason}")
            return
        if kind == "bias":
            node.update_arg(2, as_vector(addition.addend, node))
        else:
            node.update_arg(3, product.shaped_like_result(addition.addend))
        product.fused.append(kind)
        replace(addition.node, addition.result)


def _sole_origin(addend: Node) -> Node | None:
    """What the addend is a reshape or conversion of, unless that has other uses."""
    while len(addend.users) == 1 and addend.target in (*RESHAPES, CONVERT):
        addend = source(addend)
    return addend if len(addend.users) == 1 else None


def _why_unfused(kind: str, addition: Addition, product: Node) -> str | None:
    """Reading `c` slows a GEMM, so a residual pays only where it saves a whole kernel."""
    if not addition.is_exact(product):
        return "the addition has another dtype or layout than the product"
    if kind != "residual":
        return None
    addend = addition.addend
    if not all(map(is_opaque, readers(addition.node))):
        return "Inductor adds it in a later kernel, which reads the product anyway"
    if not (is_in_memory(addend) or len(addend.users) > 1) or not is_contiguous(value(addend)):
        return "the addend would have to be written out first"
    return None
