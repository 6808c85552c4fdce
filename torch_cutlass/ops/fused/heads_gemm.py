"""`_heads_gemm`: three projections of `x`, cut into heads, with their biases, RMSNorms and RoPE."""

from typing import Any

from torch import Tensor

from ...catalog.epilogues.definitions.heads import HEAD_DIMS
from ...planner.standalone import Standalone
from ...runtime.dtypes import REAL_DTYPES
from ..dense.extended_gemm import describe_inner
from ..dense.linear import linear
from ..dispatch.arithmetic import pre_activation
from ..dispatch.autograd import differentiate_as
from ..dispatch.checks import either, shape_of
from ..dispatch.library import Result, declare, implement
from ..rowwise.checks import ABSENT, RowChecks, rounded_if
from ..rowwise.formulas import Norm, Rope
from ..rowwise.heads_ops import check_tables, heads_strides, in_heads_order

# `q`, `k` and `v` are weights. The results are theirs, as from `_prepare_heads`, and then the
# norms' inputs, which are empty unless it `saves`. The tables have a column for each column of a
# head, or for each pair. q or k has no norm if its eps is None.
HEADS_GEMM = declare(
    "_heads_gemm(Tensor x, Tensor q, Tensor k, Tensor v, Tensor? q_bias, Tensor? k_bias, "
    "Tensor? v_bias, Tensor? q_weight, Tensor? k_weight, Tensor? cos, Tensor? sin, "
    "float? q_eps, float q_offset, float? k_eps, float k_offset, int head_dim, bool heads_first, "
    "bool saves) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def _check(x: Tensor, head_dim: int, **given: Any) -> list[Result]:
    checks = RowChecks("_heads_gemm")
    checks.operands(REAL_DTYPES, x=x, **{name: y for name, y in given.items() if hasattr(y, "dim")})
    if x.dim() != 3 or 0 in x.shape or head_dim not in HEAD_DIMS:
        checks.fail(
            f"x has shape {shape_of(x)} and head_dim is {head_dim}, but they must be "
            f"(batch, tokens, K) with no empty axis, and {either(HEAD_DIMS)}"
        )
    (batch, tokens, k), results = shape_of(x), []
    for name in "qkv":
        shape = shape_of(given[name])
        if len(shape) != 2 or shape[1] != k or not shape[0] or shape[0] % head_dim:
            checks.fail(f"{name} has shape {shape}, but must be (heads * {head_dim}, {k})")
        bias = f"{name}_bias"
        checks.shaped(shape[:1], f"an element for each row of {name}", **{bias: given[bias]})
        heads = (batch, shape[0] // head_dim, tokens, head_dim)
        results.append(Result(heads, x.dtype, heads_strides(heads, given["heads_first"])))
    for name, own in zip("qk", results[:2], strict=True):
        weight, has_norm = f"{name}_weight", given[f"{name}_eps"] is not None
        checks.shaped(
            (head_dim,), "an element for each column of a head", **{weight: given[weight]}
        )
        if given[weight] is not None and not has_norm:
            checks.fail(f"{weight} is given, but {name} has no norm")
        results.append(own if has_norm and given["saves"] else ABSENT)
    is_half = given["cos"] is not None and shape_of(given["cos"])[-1:] != (head_dim,)
    check_tables(checks, given["cos"], given["sin"], is_half, results[0].shape)
    if is_half and 2 * given["cos"].shape[-1] != head_dim:
        checks.fail(f"cos has shape {shape_of(given['cos'])}, but must turn all of a head")
    return results


def _from_products(products: list[Tensor], head_dim: int, given: dict[str, Any]) -> list[Tensor]:
    results, saved, cos = [], [], given["cos"]
    for name, product in zip("qkv", products, strict=True):
        y = source = product.unflatten(-1, (-1, head_dim)).transpose(1, 2)
        if (eps := given.get(f"{name}_eps")) is not None:
            y = Norm(given[f"{name}_weight"], None, eps, offset=given[f"{name}_offset"])(y)
        if cos is not None and name != "v":
            y = Rope(cos, given["sin"], False, cos.shape[-1] < head_dim)(y)
        results.append(y)
        saved.append(source if eps is not None and given["saves"] else rounded_if(y, None))
    return [*results, *saved[:2]]


def _reference(x: Tensor, head_dim: int, **given: Any) -> list[Tensor]:
    products = [pre_activation(x, given[y].mT, given[f"{y}_bias"], None) for y in "qkv"]
    return _from_products(products, head_dim, given)


def _composed(x: Tensor, head_dim: int, **given: Any) -> tuple[Tensor, ...]:
    products = [linear(x, given[y], given[f"{y}_bias"]) for y in "qkv"]
    return tuple(
        in_heads_order(y, x.dtype, given["heads_first"]) if y.dim() > 1 else y
        for y in _from_products(products, head_dim, given)
    )


def _problem(**arguments: Any) -> Standalone:
    from ...planner.heads_gemm import HeadsGemm

    return HeadsGemm(arguments)


def _products(arguments: Any) -> int:
    count: int = arguments["x"].numel() * sum(arguments[name].shape[0] for name in "qkv")
    return count


implement(HEADS_GEMM, _check, _reference, _problem)
differentiate_as(HEADS_GEMM, _composed, _check)
describe_inner(HEADS_GEMM, _products)
