"""`_experts`: sends each token through the gated MLPs that were chosen for it, and sums them.

`_clamped_experts` is the same with biases and a `ClampedGate`, and each has a twin in FP8.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from ...catalog.abi import MAX_GROUPS
from ...catalog.quantized import SCALE_BLOCK
from ...compat import exclude_keys, is_transformed, unsafe_view
from ...planner.views import TMA_ALIGNMENT_BYTES
from ...runtime.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from ..dispatch.autocast import autocast_of, lowered
from ..dispatch.autograd import may_be_differentiated
from ..dispatch.checks import Checks, shape_of
from ..dispatch.library import TensorOp, common_device, declare, kernel
from ..dispatch.storage import check_storage
from . import float8_passes
from .clamped_gate import FORM, ClampedGate
from .experts_passes import Gate, Parameters, forward_pass, record_experts
from .float8_passes import Float8Gate, record_float8_experts
from .sort_by_expert import sort_by_expert

_TENSORS = "Tensor tokens, Tensor expert_ids, Tensor weights, Tensor gate_up_proj, Tensor down_proj"
EXPERTS: TensorOp = declare(f"_experts({_TENSORS}, *, str activation) -> Tensor")
_CLAMPED = f"{_TENSORS}, Tensor? gate_up_proj_bias, Tensor? down_proj_bias, *, {FORM}"
CLAMPED_EXPERTS: TensorOp = declare(f"_clamped_experts({_CLAMPED}) -> Tensor")
FLOAT8_CLAMPED_EXPERTS: TensorOp = declare(
    f"_float8_clamped_experts({_CLAMPED}, str recipe) -> Tensor"
)
FLOAT8_EXPERTS: TensorOp = declare(
    f"_float8_experts({_TENSORS}, *, str activation, str recipe) -> Tensor"
)
# For each recipe, what the intermediate size must be a multiple of.
FLOAT8_STEPS = {"row": TMA_ALIGNMENT_BYTES, "block": SCALE_BLOCK}
_PARAMETERS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")

_LOWERED = (torch.float32, torch.bfloat16, torch.float16)
_CHECKS = Checks("nn.Experts")


def check_expert_count(experts: int) -> None:
    if not 1 <= experts <= MAX_GROUPS:
        _CHECKS.fail(f"num_experts is {experts}, but must be from 1 to {MAX_GROUPS}")


def why_no_float8(
    hidden_size: int, intermediate_size: int, recipe: str, gate: object
) -> str | None:
    """FP8 rows must be aligned. A plain gate takes no block with both gate and up in it."""
    of_gate = TMA_ALIGNMENT_BYTES if isinstance(gate, ClampedGate) else FLOAT8_STEPS[recipe]
    for name, size, step in (
        ("hidden", hidden_size, TMA_ALIGNMENT_BYTES),
        ("intermediate", intermediate_size, of_gate),
    ):
        if size == 0 or size % step:
            return f"its {name} size, {size}, is no positive multiple of {step}"
    return None


def _check_float8(tokens: Tensor, down_proj: Tensor, gate: Gate, recipe: str) -> None:
    if recipe not in FLOAT8_STEPS:
        _CHECKS.fail(f"recipe is {recipe!r}, but must be 'row' or 'block'")
    _CHECKS.dtype("tokens", tokens.dtype, FLOAT_DTYPES)
    if reason := why_no_float8(down_proj.shape[1], down_proj.shape[2], recipe, gate):
        _CHECKS.fail(f"it cannot run in FP8 with {recipe} scales, as {reason}")
    if is_transformed():
        _CHECKS.fail(
            "in FP8 it takes no torch.func transform or forward mode; keep it in high precision"
        )


def _check(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    given: Parameters,
    autocast: torch.dtype | None,
) -> None:
    gate_up_proj, down_proj, *biases = given
    named = {name: x for name, x in zip(_PARAMETERS, given, strict=True) if x is not None}
    common_device(
        EXPERTS, {"tokens": tokens, **named, "expert_ids": expert_ids, "weights": weights}
    )
    if tokens.dtype == autocast:
        cast = {name: x for name, x in named.items() if x.dtype != autocast and x.dtype in _LOWERED}
        check_storage("nn.Experts", **cast)
        named = {name: x for name, x in named.items() if name not in cast}
    _CHECKS.operands(tokens=tokens, **named)
    if down_proj.dim() != 3:
        _CHECKS.fail(f"down_proj has shape {shape_of(down_proj)}, but must be (G, H, I)")
    experts, width, inner = down_proj.shape
    check_expert_count(experts)
    _CHECKS.exact_shape("gate_up_proj", gate_up_proj, (experts, 2 * inner, width), "(G, 2I, H)")
    for name, bias, size in zip(_PARAMETERS[2:], biases, (2 * inner, width), strict=True):
        if bias is not None:
            _CHECKS.exact_shape(name, bias, (experts, size), "a row for each expert")
    leading = tokens.shape[:-1]
    _CHECKS.exact_shape("tokens", tokens, (*leading, width), "hidden_size last")
    if expert_ids.dim() != tokens.dim() or expert_ids.shape[:-1] != leading:
        _CHECKS.fail(
            f"expert_ids has shape {shape_of(expert_ids)} and tokens has shape "
            f"{shape_of(tokens)}, but they must be (..., k) and (..., hidden_size)"
        )
    _CHECKS.exact_shape("weights", weights, expert_ids.shape, "that of expert_ids")
    _CHECKS.dtype("expert_ids", expert_ids.dtype, INDEX_DTYPES[::-1])
    if not weights.is_floating_point():
        _CHECKS.fail(f"weights is {weights.dtype}, but must have a floating-point dtype")


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _run(
    tokens: Tensor, expert_ids: Tensor, weights: Tensor, given: Parameters, gate: Gate | Float8Gate
) -> Tensor:
    """Autocast lowers all but `weights`. It is followed here, so that the node sees `given`."""
    if (autocast := autocast_of(tokens)) is None:
        return _checked(tokens, expert_ids, weights, given, gate, None)
    dtype, keyset = autocast
    # `torch.func` and forward mode take each op's own rules.
    is_recorded = may_be_differentiated(tokens, weights, *given) and not is_transformed()
    if not (is_recorded or isinstance(gate, Float8Gate)):
        given = Parameters._make(x if x is None else lowered(x, dtype) for x in given)
    tokens = lowered(tokens, dtype)
    with exclude_keys(keyset):
        return _checked(tokens, expert_ids, weights, given, gate, dtype)


def _checked(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    given: Parameters,
    gate: Gate | Float8Gate,
    autocast: torch.dtype | None,
) -> Tensor:
    _check(tokens, expert_ids, weights, given, autocast)
    if isinstance(gate, Float8Gate):
        _check_float8(tokens, given.down, *gate)
    if not (tokens.is_contiguous() and expert_ids.is_contiguous() and weights.is_contiguous()):
        check_storage("nn.Experts", tokens=tokens, expert_ids=expert_ids, weights=weights)
    if weights.dtype not in (tokens.dtype, torch.float32):
        check_storage("nn.Experts", weights=weights)
    x = _as_matrix(tokens)
    weights = _as_matrix(weights if weights.dtype == x.dtype else weights.float())
    routing = sort_by_expert(_as_matrix(expert_ids), given.down.shape[0])
    is_recorded = may_be_differentiated(x, weights, *given) and not is_transformed()
    out: Tensor
    if isinstance(gate, Float8Gate):
        out = (
            record_float8_experts(routing, gate, x, weights, *given)
            if is_recorded
            else float8_passes.forward_pass(routing, gate, x, weights, given)[0]
        )
    elif is_recorded:
        out = record_experts(routing, gate, x, weights, *given)
    else:
        out, _ = forward_pass(x, weights, given, routing, gate)
    if tokens.dim() == 2:
        return out
    # A view would lose its hooks in an in-place op.
    return unsafe_view(out, tokens.shape) if out.requires_grad else out.view(tokens.shape)


def _experts(
    tokens: Tensor, expert_ids: Tensor, weights: Tensor, *given: Tensor, activation: str
) -> Tensor:
    return _run(tokens, expert_ids, weights, Parameters(*given), activation)


def _clamped_experts(
    tokens: Tensor, expert_ids: Tensor, weights: Tensor, *given: Tensor, **form: Any
) -> Tensor:
    return _run(tokens, expert_ids, weights, Parameters(*given), ClampedGate(**form))


def _float8_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *given: Tensor,
    activation: str,
    recipe: str,
) -> Tensor:
    return _run(tokens, expert_ids, weights, Parameters(*given), Float8Gate(activation, recipe))


def _float8_clamped_experts(
    tokens: Tensor, expert_ids: Tensor, weights: Tensor, *given: Tensor, recipe: str, **form: Any
) -> Tensor:
    gate = Float8Gate(ClampedGate(**form), recipe)
    return _run(tokens, expert_ids, weights, Parameters(*given), gate)


for _key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
    kernel(EXPERTS, _key)(_experts)
    kernel(CLAMPED_EXPERTS, _key)(_clamped_experts)
    kernel(FLOAT8_EXPERTS, _key)(_float8_experts)
    kernel(FLOAT8_CLAMPED_EXPERTS, _key)(_float8_clamped_experts)
