"""Turns PyTorch's grouped products into `grouped_gemm`."""

from typing import Any

from torch.fx import Node, map_arg

from ..compat import ATEN_GROUPED_MM, ATEN_SCALED_GROUPED_MM
from ..ops.dense.realign import REALIGN
from ..ops.dispatch.library import by_name
from ..ops.grouped.checks import check_grouped_gemm, ragged_axis
from ..ops.grouped.grouped_gemm import GROUPED_GEMM
from ..runtime.policy import why_keep_pytorch_grouped
from .nodes import insert, is_contiguous, is_elementwise, replace, value
from .products import Product
from .settings import Settings

GROUPED_PRODUCTS = (ATEN_GROUPED_MM, ATEN_SCALED_GROUPED_MM)


def why_grouped_left(node: Node, settings: Settings) -> str | None:
    fakes: Any = map_arg(_arguments(node), value)
    a = fakes[0]
    if reason := why_keep_pytorch_grouped(a.dtype, a.device, replace_all=settings.replace_all):
        return reason
    try:
        (result,) = check_grouped_gemm(*fakes)
    except RuntimeError as error:
        return str(error).removeprefix("cutlass.")
    return None if result.dtype == value(node).dtype else "the backend has no rule for an out_dtype"


def take_grouped(node: Node) -> Product:
    """Replaces the node. Its results past the last group were undefined, and become zero."""
    result = call = insert(node, GROUPED_GEMM, *_arguments(node))
    # PyTorch pads its result's rows to 16 bytes, and a reader may count on those strides.
    if not is_contiguous(value(node)) and not all(map(is_elementwise, node.users)):
        result = insert(node, REALIGN, call)
    replace(node, result)
    return Product(call)


def may_be_gated(node: Node) -> bool:
    """Whether it is a grouped product, PyTorch's or ours, that could take a `b_up`."""
    is_ours = node.target is GROUPED_GEMM and len(node.args) == 3
    if not (is_ours or node.target is ATEN_GROUPED_MM):
        return False
    fakes: Any = map_arg(node.args[:2], value)
    return ragged_axis(*fakes) in ("m", None)


def _arguments(node: Node) -> tuple[Node | None, ...]:
    """Those of `grouped_gemm`. Neither of PyTorch's ops accepts a bias or a `scale_result`."""
    is_scaled = node.target is GROUPED_PRODUCTS[1]
    given = by_name(GROUPED_PRODUCTS[is_scaled], node.args, node.kwargs)
    scales = (None, None, given["scale_a"], given["scale_b"]) if is_scaled else ()
    return given["self"], given["mat2"], given["offs"], *scales
