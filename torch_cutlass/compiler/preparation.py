"""The pass over the joint graph. It steers the partitioner to save what our ops write and read.

It adds only PyTorch's ops, which the partitioner and the later passes understand.
"""

import operator
from collections.abc import Sequence
from itertools import permutations

from torch.fx import Graph, Node

from ..catalog.epilogues.definitions.mlp import GATE
from ..catalog.epilogues.nodes import UP_PRODUCT
from ..compat import inductor
from ..ops.dense.gemm import GEMM
from ..planner.views import TMA_ALIGNMENT_BYTES
from .addends import addition_to
from .elementwise import Subgraph
from .grouped import may_be_gated, why_grouped_left
from .nodes import (
    RESHAPES,
    aten,
    equal,
    erase_unused,
    insert,
    is_elementwise,
    must_be_stored,
    replace,
    source,
    value,
)
from .products import has_epilogues, is_row_of, pytorch_products, why_left
from .settings import Settings


def prepare(graph: Graph, settings: Settings, pads: bool) -> None:
    products = list(pytorch_products(graph))
    for node in products:
        _drop_unread_addend(node)
    ours = [node for node in products if not why_left(node, settings)]
    if pads and len(ours) < len(products):
        _pad_all_but(ours, graph)
    for node in ours:
        if node.target is aten.mm.default and settings.allows("bias"):
            _fold_bias(node)
        if not has_epilogues(node, settings):
            continue
        if settings.allows("gradient"):
            _mask_from_operand(node)
        if _is_linear(node) and settings.allows("gate"):
            _split_gate(node)
    for node in filter(may_be_gated, products):
        if settings.allows("gate") and not why_grouped_left(node, settings):
            _split_gate(node)


def _drop_unread_addend(product: Node) -> None:
    """On a GPU Inductor may take the addend out, and multiply it by a `beta` of 0 even if NaN."""
    is_adding = product.target in (aten.addmm.default, aten.baddbmm.default)
    if is_adding and product.kwargs.get("beta") == 0:
        like = {"dtype": value(product).dtype, "device": value(product).device}
        product.update_arg(0, insert(product, aten.full.default, [1], 0, **like))


def _pad_all_but(ours: Sequence[Node], graph: Graph) -> None:
    """Inductor's padding of misaligned products is all or nothing, so ours hide from it."""
    targets = {node: node.target for node in ours}
    for node in ours:
        node.target = GEMM
    with inductor.config.patch(shape_padding=True):
        if inductor.config.pattern_matcher:
            inductor.joint_patterns.apply(graph)
    for node, target in targets.items():
        node.target = target


def _fold_bias(product: Node) -> None:
    """Else the partitioner saves `a @ b` without the bias, which no fused op writes."""
    addition = addition_to(product)
    if addition is None or value(addition.addend).dim() > 2:
        return
    if addition.is_bias(product) and addition.is_exact(product):
        product.target, product.args = aten.addmm.default, (addition.addend, *product.args)
        replace(addition.node, addition.result)


def _mask_from_operand(product: Node) -> None:
    """Has ReLU's gradient read the next product's saved operand, and not a mask of its own."""
    operand = product.args[-2]
    if not (isinstance(operand, Node) and operand.target in RESHAPES):
        return
    relu = source(operand)
    if relu.target is aten.relu.default and source(relu).target in RESHAPES:
        for user in list(relu.users):
            if user.target is aten.le.Scalar:
                user.update_arg(0, insert(user, aten.view.default, operand, source(relu).args[1]))


def _is_linear(product: Node) -> bool:
    if product.target is aten.addmm.default:
        return not product.kwargs and is_row_of(product.args[0], product)
    return product.target is aten.mm.default


def _split_gate(product: Node) -> None:
    """Makes two products of one whose halves gate each other."""
    whole = product
    if len(product.users) == 1 and next(iter(product.users)).target in RESHAPES:
        (whole,) = product.users
    columns = value(product).shape[-1]
    if not (isinstance(columns, int) and equal(value(whole).shape[-1:], [columns])):
        return
    width = columns // 2
    halves = _halves(whole, width)
    if columns * value(product).itemsize % (2 * TMA_ALIGNMENT_BYTES) or not _is_gate(halves):
        return
    # The arguments that have the product's columns: the weight, and any bias.
    places = (0, 2) if product.target is aten.addmm.default else (1,)
    assert callable(product.target)
    for half, start in halves.items():
        arguments = [
            insert(product, aten.slice.Tensor, x, -1, start, start + width) if i in places else x
            for i, x in enumerate(product.args)
        ]
        part = insert(product, product.target, *arguments, **product.kwargs)
        if whole is not product:
            sizes = whole.args[1]
            assert isinstance(sizes, list)
            part = insert(half, aten.view.default, part, [*sizes[:-1], width])
        replace(half, part)
    erase_unused(product)


def _halves(whole: Node, width: int) -> dict[Node, int]:
    """Each half of the last axis with its first column, if nothing else of `whole` is used."""
    shape = value(whole).shape
    parts = list(whole.users)
    if len(parts) == 1 and parts[0].target in (aten.split.Tensor, aten.split_with_sizes.default):
        parts = list(parts[0].users)
    for part in parts:
        is_window = part.target in (operator.getitem, aten.slice.Tensor)
        if not is_window or not all(map(is_elementwise, part.users)):
            return {}
        tensor = value(part)
        if not (equal(tensor.shape, (*shape[:-1], width)) and equal(tensor.stride()[-1:], [1])):
            return {}
    starts = {part: int(value(part).storage_offset()) for part in parts}
    return starts if sorted(starts.values()) == [0, width] else {}


def _is_gate(halves: dict[Node, int]) -> bool:
    for gate, up in permutations(halves, 2):
        subgraph = Subgraph(gate)
        for match in subgraph.matches(GATE):
            if subgraph.bound(match, UP_PRODUCT) is up and must_be_stored(*match.results):
                return True
    return False
