"""Turns PyTorch's FP8 products into `scaled_gemm`."""

from typing import Any

from torch.fx import Node, map_arg
from torch.nn.functional import ScalingType

from ..compat import ATEN_SCALED_MM, ATEN_SCALED_MM_V2
from ..ops.dispatch.library import by_name
from ..ops.dispatch.microscaling import MICROSCALE_DTYPES
from ..ops.quantized.scaled_gemm import SCALED_GEMM, check_scaled_gemm
from ..runtime.policy import why_keep_pytorch_scaled
from .nodes import aten, erase_unused, insert, value
from .products import Product, as_vector
from .settings import Settings

SCALED_PRODUCTS = (ATEN_SCALED_MM, ATEN_SCALED_MM_V2)

_RECIPES = (
    (ScalingType.TensorWise, ScalingType.TensorWise),
    (ScalingType.RowWise, ScalingType.RowWise),
    (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128),
    (ScalingType.BlockWise1x128, ScalingType.BlockWise1x128),
)


def take_scaled(node: Node, settings: Settings) -> Product | str:
    """Makes the node a call of `scaled_gemm`, or returns why it is left."""
    is_v2 = node.target is SCALED_PRODUCTS[1]
    given = by_name(SCALED_PRODUCTS[is_v2], node.args, node.kwargs)
    if reason := _why_left(node, given, settings) or (is_v2 and _why_recipe_left(given)):
        return reason
    scales = _v2_scales(node, given) if is_v2 else (given["scale_a"], given["scale_b"])
    bias = given["bias"] and as_vector(given["bias"], node)
    args = (given["self"], given["mat2"], *scales, bias)
    try:
        fakes: Any = map_arg(args, value)
        check_scaled_gemm(*fakes)
    except RuntimeError as error:
        for view in filter(None, args):
            erase_unused(view)
        return str(error).removeprefix("cutlass.")
    node.target, node.args = SCALED_GEMM, args
    node.kwargs = {"out_dtype": value(node).dtype, "fast_accum": given["use_fast_accum"]}
    node.meta.pop("eager_input_vals", None)  # They are those of the old arguments.
    return Product(node, ["bias"] if bias else [])


def _why_left(node: Node, given: dict[str, Any], settings: Settings) -> str | None:
    a, b = value(given["self"]), value(given["mat2"])
    scales = given["scale_a"]
    if value(scales if isinstance(scales, Node) else scales[0]).dtype in MICROSCALE_DTYPES:
        return "our MX and NVFP4 kernels have never run on a GPU"
    if value(node).itemsize == 1:
        return f"our kernels have not been measured with a result in {value(node).dtype}"
    if given.get("scale_result") is not None:
        return "no kernel takes a scale_result"
    return why_keep_pytorch_scaled(a.dtype, b.dtype, a.device, replace_all=settings.replace_all)


def _recipes(given: dict[str, Any]) -> tuple[ScalingType, ...]:
    return tuple(map(ScalingType, (*given["recipe_a"], *given["recipe_b"])))


def _why_recipe_left(given: dict[str, Any]) -> str | None:
    if (recipes := _recipes(given)) not in _RECIPES:
        return f"no kernel takes the scales {', '.join(recipe.name for recipe in recipes)}"
    if any((*given["swizzle_a"], *given["swizzle_b"])):
        return "no kernel takes swizzled scales"
    if tuple(given["contraction_dim"]) not in ((), (1, 0)):
        return f"no kernel takes contraction_dim={given['contraction_dim']}"
    return None


def _v2_scales(place: Node, given: dict[str, Any]) -> tuple[Node, Node]:
    """Views in the shapes of `scaled_gemm`, which are those of the first `_scaled_mm`."""
    (scale_a,), (scale_b,), (_, recipe) = given["scale_a"], given["scale_b"], _recipes(given)
    if recipe == ScalingType.RowWise:
        scale_b = insert(place, aten.reshape.default, scale_b, [1, -1])
    elif recipe == ScalingType.BlockWise1x128:
        scale_b = insert(place, aten.permute.default, scale_b, [1, 0])
    elif recipe == ScalingType.BlockWise128x128:  # Its blocks of K are padded to a multiple of 4.
        blocks: int | Node = value(scale_a).shape[1]
        if not isinstance(blocks, int):
            blocks = insert(place, aten.sym_size.int, scale_a, 1)
        scale_b = insert(place, aten.slice.Tensor, scale_b, 0, 0, blocks)
    return scale_a, scale_b
