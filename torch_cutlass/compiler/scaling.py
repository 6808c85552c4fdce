"""Fuses what follows an 8-bit product into `scaled_gemm`: scales, a bias and a conversion."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch.fx import Node

from ..ops.quantized.scaled_gemm import SCALED_GEMM
from ..runtime.dtypes import FLOAT_DTYPES
from ..runtime.policy import why_keep_pytorch_scaled
from . import nodes
from .nodes import CONVERT, RESHAPES, aten, equal, insert, is_contiguous, is_tensor, source, value
from .products import Product, as_vector, is_row_of
from .settings import Settings


@dataclass(frozen=True)
class _Tail:
    """`end` is the product times these scales plus `bias`, reshaped to `sizes` if it has any."""

    end: Node
    row_scales: tuple[Node, ...] = ()
    column_scales: tuple[Node, ...] = ()
    bias: Node | None = None
    sizes: object = None

    @property
    def is_scaled(self) -> bool:
        return bool(self.row_scales or self.column_scales)


def fuse_scaling(product: Product, settings: Settings) -> None:
    """Takes in scales only after `_int_mm`. Like Inductor, it skips the roundings on the way."""
    node = product.node
    is_integer = product.is_bare and value(node).dtype == torch.int32
    if not (settings.allows("scale") and (is_integer or node.target is SCALED_GEMM)):
        return
    takes_bias = settings.allows("bias") and (is_integer or node.args[4] is None)
    tail = _longest_tail(node, is_integer, takes_bias)
    if tail.end is node or (is_integer and not tail.is_scaled):
        return
    if is_integer:
        a, b = map(value, product.operands)
        replace_all = settings.replace_all
        if reason := why_keep_pytorch_scaled(a.dtype, b.dtype, a.device, replace_all=replace_all):
            product.unfused.append(f"scale: {reason}")
            return
    _substitute(product, tail)


def _longest_tail(product: Node, takes_scales: bool, takes_bias: bool) -> _Tail:
    # A 16-bit result is not widened, since that would undo a rounding of eager mode's.
    dtypes = FLOAT_DTYPES if value(product).itemsize == 4 else (value(product).dtype,)
    best = tail = _Tail(product)
    while len(tail.end.users) == 1:
        (user,) = tail.end.users
        if not (is_tensor(user) and is_contiguous(value(user))):
            break
        if user.target in RESHAPES and equal(value(user).shape[-1:], value(product).shape[-1:]):
            tail = replace(tail, end=user, sizes=user.args[1])
            continue
        longer = value(user).dtype in dtypes and _extended(tail, user, takes_scales, takes_bias)
        if not longer:
            break
        tail = longer
        # Inductor widens a result at no cost, in the kernel that reads it.
        if user.target is not CONVERT or value(user).itemsize < value(best.end).itemsize:
            best = tail
    return best


def _extended(tail: _Tail, user: Node, takes_scales: bool, takes_bias: bool) -> _Tail | None:
    if user.target is CONVERT:
        return replace(tail, end=user)
    others = [x for x in user.all_input_nodes if x is not tail.end]
    if (
        tail.bias
        or user.kwargs
        or not others
        or not equal(value(user).shape, value(tail.end).shape)
    ):
        return None
    if user.target is aten.add.Tensor and takes_bias and (tail.is_scaled or not takes_scales):
        bias = _unexpanded(others[0])
        fits = _is_float_beside(bias, user) and is_row_of(bias, user)
        return replace(tail, end=user, bias=bias) if fits else None
    if user.target is not aten.mul.Tensor or not takes_scales:
        return None
    for scale in _factors(others[0], user):
        if not _is_float_beside(scale, user):
            return None
        if _is_row_scale(scale, user):
            tail = replace(tail, row_scales=(*tail.row_scales, scale))
        elif is_row_of(scale, user):
            tail = replace(tail, column_scales=(*tail.column_scales, scale))
        else:
            return None
    return replace(tail, end=user)


def _unexpanded(node: Node) -> Node:
    return _unexpanded(source(node)) if node.target is aten.expand.default else node


def _factors(node: Node, result: Node) -> Iterator[Node]:
    """Takes `row_scale * column_scale` apart."""
    node = _unexpanded(node)
    is_product = node.target is aten.mul.Tensor and all(map(is_tensor, node.args))
    if is_product and not (_is_row_scale(node, result) or is_row_of(node, result)):
        for factor in node.args:
            assert isinstance(factor, Node)
            yield from _factors(factor, result)
    else:
        yield node


def _is_float_beside(node: Node, result: Node) -> bool:
    is_float = is_tensor(node) and value(node).dtype in FLOAT_DTYPES
    return is_float and value(node).device == value(result).device


def _is_row_scale(scale: Node, result: Node) -> bool:
    """Whether it holds one value, or one for each row of `result`."""
    shape, rows = value(scale).shape, value(result).shape[:-1]
    padded = (*(len(rows) + 1 - len(shape)) * [1], *shape)
    return equal(shape, len(shape) * [1]) or equal(padded, (*rows, 1))


def _combined(place: Node, scales: tuple[Node, ...], sizes: list[int]) -> Node:
    """The product of the scales, as an FP32 matrix."""
    if not scales:
        device = value(place).device
        return insert(place, aten.full.default, [1, 1], 1.0, dtype=torch.float32, device=device)
    matrices = (insert(place, aten.reshape.default, scale, sizes) for scale in scales)
    wide = (
        x if value(x).dtype == torch.float32 else insert(place, CONVERT, x, torch.float32)
        for x in matrices
    )
    return reduce(lambda left, right: insert(place, aten.mul.Tensor, left, right), wide)


def _substitute(product: Product, tail: _Tail) -> None:
    node, end = product.node, tail.end
    scale_a, scale_b, bias = node.args[2:5] if node.target is SCALED_GEMM else (None, None, None)
    if tail.is_scaled:
        scale_a = _combined(end, tail.row_scales, [-1, 1])
        scale_b = _combined(end, tail.column_scales, [1, -1])
        product.fused.append("scale")
    if tail.bias:
        bias = as_vector(tail.bias, end)
        product.fused.append("bias")
    keywords = {**node.kwargs, "out_dtype": value(end).dtype}
    call = insert(end, SCALED_GEMM, *product.operands, scale_a, scale_b, bias, **keywords)
    result = call if tail.sizes is None else insert(end, aten.reshape.default, call, tail.sizes)
    nodes.replace(end, result)
    nodes.erase_unused(node)
    product.node = call
