"""The ops behind `prepare_heads`. Each tensor of heads is (batch, heads, tokens, head_dim)."""

from typing import Any

import torch
from torch import Tensor

from ...catalog import abi
from ...planner.standalone import LauncherProblem
from ..dispatch.autograd import differentiate_as
from ..dispatch.checks import shape_of
from ..dispatch.describe import describe_by_sample
from ..dispatch.library import Result, declare, implement
from .checks import ABSENT, RowChecks, result_if, rounded_if
from .formulas import Norm, Rope

MAX_HEAD_DIM: int = abi.MAX_HEAD_DIM

# q or k has no norm if its eps is None.
_SHARED = (
    "Tensor? cos, Tensor? sin, float? q_eps, bool q_centers, float q_offset, "
    "float? k_eps, bool k_centers, float k_offset, bool interleaved, bool half_tables"
)
# rope(norm(q)), rope(norm(k)) and a copy of v
PREPARE_HEADS = declare(
    "_prepare_heads(Tensor q, Tensor? k, Tensor? v, Tensor? q_weight, Tensor? q_bias, "
    f"Tensor? k_weight, Tensor? k_bias, {_SHARED}, bool heads_first, "
    "ScalarType q_dtype, ScalarType? k_dtype, ScalarType? v_dtype) -> (Tensor, Tensor, Tensor)"
)
# The gradients of q, k and v side by side, as (batch, tokens, all heads * head_dim). Then those of
# the norms' weights and biases, each empty if its dtype is None. Only a norm reads q or k.
PREPARE_HEADS_GRAD = declare(
    "_prepare_heads_grad(Tensor grad_q, Tensor? grad_k, Tensor? grad_v, Tensor? q, Tensor? k, "
    f"Tensor? q_weight, Tensor? k_weight, {_SHARED}, ScalarType dtype, "
    "ScalarType? q_weight_dtype, ScalarType? q_bias_dtype, "
    "ScalarType? k_weight_dtype, ScalarType? k_bias_dtype) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_VECTORS = ("q_weight", "q_bias", "k_weight", "k_bias")


def _check_shared(checks: RowChecks, prefix: str, given: dict[str, Any]) -> list[int]:
    """Returns the batch, the tokens and the head_dim."""
    first = shape_of(given[f"{prefix}q"])
    if not (len(first) == 4 and 0 < first[3] <= MAX_HEAD_DIM):
        checks.fail(
            f"{prefix}q has shape {first}, but must be (batch, heads, tokens, head_dim) "
            f"with a head_dim of 1 to {MAX_HEAD_DIM}"
        )
    batch, _, tokens, width = first
    for name in (prefix + part for part in "qkv"):
        if (x := given[name]) is not None:
            wanted = (batch, x.shape[1] if x.dim() > 1 else 1, tokens, width)
            checks.shaped(wanted, f"the batch, tokens and head_dim of {prefix}q", **{name: x})
    vectors = {name: given.get(name) for name in _VECTORS}
    checks.shaped((width,), "an element for each column of a head", **vectors)
    checks.real(**{name: x for name, x in given.items() if name.endswith("dtype")})
    for name in _VECTORS:
        has_norm = given[prefix + name[0]] is not None and given[f"{name[0]}_eps"] is not None
        if not has_norm and (vectors[name] is not None or given.get(f"{name}_dtype")):
            checks.fail(f"{name} is given, but {name[0]} has no norm")
    check_tables(checks, given["cos"], given["sin"], given["half_tables"], first)
    return [batch, tokens, width]


def check_tables(
    checks: RowChecks, cos: Tensor | None, sin: Tensor | None, is_half: bool, heads: tuple[int, ...]
) -> None:
    if (cos is None) != (sin is None):
        checks.fail("only one of cos and sin is given")
    if cos is None:
        return
    checks.shaped(shape_of(cos), "the shape of cos", cos=cos, sin=sin)
    if not tables_fit(shape_of(cos), is_half, heads[0], heads[2], heads[3]):
        checks.fail(
            f"cos has shape {shape_of(cos)}, but must broadcast to ({heads[0]}, 1, {heads[2]}, "
            f"columns), and turn an even number of columns from 2 to {heads[3]}"
        )


def tables_fit(shape: tuple[int, ...], is_half: bool, batch: int, tokens: int, width: int) -> bool:
    if not 0 < len(shape) <= 4:
        return False
    own_batch, heads, own_tokens, columns = (1, 1, 1, *shape)[-4:]
    turned = 2 * columns if is_half else columns
    return bool(
        ((own_batch == 1) | (own_batch == batch))
        and ((own_tokens == 1) | (own_tokens == tokens))
        and heads == 1
        and 0 < turned <= width
        and turned % 2 == 0
    )


def check_heads(**given: Any) -> list[Result]:
    checks = RowChecks("_prepare_heads")
    _check_shared(checks, "", given)
    results = []
    for part in "qkv":
        x, dtype = given[part], given[f"{part}_dtype"]
        if x is None:
            results.append(ABSENT)
            continue
        if dtype is None:
            checks.fail(f"{part} is given, but {part}_dtype is None")
        results.append(Result(shape_of(x), dtype, heads_strides(shape_of(x), given["heads_first"])))
    return results


def heads_strides(shape: tuple[int, ...], heads_first: bool) -> tuple[int, ...] | None:
    _, heads, tokens, width = shape
    return None if heads_first else (tokens * heads * width, width, heads * width, 1)


def in_heads_order(x: Tensor, dtype: torch.dtype, heads_first: bool) -> Tensor:
    """A copy with those strides."""
    order = (0, 1, 2, 3) if heads_first else (0, 2, 1, 3)
    return x.to(dtype, copy=True).permute(order).contiguous().permute(order)


def _check_grad(**given: Any) -> list[Result]:
    checks = RowChecks("_prepare_heads_grad")
    batch, tokens, width = _check_shared(checks, "grad_", given)
    grads = {part: x for part in "qkv" if (x := given[f"grad_{part}"]) is not None}
    for part in (part for part in "qk" if part in grads and given[f"{part}_eps"] is not None):
        if given[part] is None:
            checks.fail(f"{part} is None, but its norm needs it")
        checks.shaped(shape_of(grads[part]), "its gradient's shape", **{part: given[part]})
    packed = Result(
        (batch, tokens, sum(x.shape[1] for x in grads.values()) * width), given["dtype"]
    )
    return [packed, *(result_if((width,), given[f"{name}_dtype"]) for name in _VECTORS)]


def _norm(part: str, given: dict[str, Any]) -> Norm | None:
    if given.get(f"{part}_eps") is None:
        return None
    fields: list[Any] = [given.get(f"{part}_{field}") for field in Norm._fields]
    return Norm(*fields)


def _rope(part: str, given: dict[str, Any]) -> Rope | None:
    return None if part == "v" or given["cos"] is None else Rope(*(given[x] for x in Rope._fields))


def composed_heads(**given: Any) -> tuple[Tensor, ...]:
    results = []
    for part in "qkv":
        if (x := given[part]) is None:
            results.append(rounded_if(given["q"], None))
            continue
        for step in (_norm(part, given), _rope(part, given)):
            x = step(x) if step else x
        results.append(in_heads_order(x, given[f"{part}_dtype"], given["heads_first"]))
    return tuple(results)


def _composed_grad(**given: Any) -> tuple[Tensor, ...]:
    pieces, sums = [], dict.fromkeys(_VECTORS, given["grad_q"])
    for part in "qkv":
        if (grad := given[f"grad_{part}"]) is None:
            continue
        if rope := _rope(part, given):
            grad = rope(grad, transposed=True)
        if norm := _norm(part, given):
            grad, sums[f"{part}_weight"], sums[f"{part}_bias"] = norm.gradients(grad, given[part])
        pieces.append(grad.to(given["dtype"]).transpose(1, 2))
    batch, tokens, heads, width = (packed := torch.cat(pieces, 2)).shape
    vectors = (rounded_if(x, given[f"{name}_dtype"]) for name, x in sums.items())
    return packed.reshape(batch, tokens, heads * width), *vectors


def _preparing(**arguments: Any) -> LauncherProblem:
    from ...planner.launcher.heads import Preparing

    return Preparing(arguments)


def _preparing_grad(**arguments: Any) -> LauncherProblem:
    from ...planner.launcher.heads import PreparingGrad

    return PreparingGrad(arguments)


implement(PREPARE_HEADS, check_heads, composed_heads, _preparing)
implement(PREPARE_HEADS_GRAD, _check_grad, _composed_grad, _preparing_grad)
differentiate_as(PREPARE_HEADS_GRAD, _composed_grad, _check_grad)
describe_by_sample(PREPARE_HEADS)
describe_by_sample(PREPARE_HEADS_GRAD)
