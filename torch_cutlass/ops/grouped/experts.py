"""`_experts`: sends each token through the gated MLPs that were chosen for it, and sums them."""

from math import prod

import torch
from torch import Tensor

from ...catalog.abi import MAX_GROUPS
from ...compat import is_transformed, unsafe_view
from ...runtime.dtypes import INDEX_DTYPES
from ..dispatch.autograd import may_be_differentiated
from ..dispatch.checks import Checks, shape_of
from ..dispatch.describe import implement_composite
from ..dispatch.library import TensorOp, common_device, declare
from ..dispatch.storage import check_storage
from .experts_passes import expert_rows, gated, weighted_sum
from .grouped_gemm import GROUPED_GEMM
from .rows import COMBINE_ROWS
from .sort_by_expert import sort_by_expert

EXPERTS: TensorOp = declare(
    "_experts(Tensor tokens, Tensor expert_ids, Tensor weights, Tensor gate_up_proj, "
    "Tensor down_proj, *, str activation) -> Tensor"
)

_CHECKS = Checks("nn.Experts")


def check_expert_count(experts: int) -> None:
    if not 1 <= experts <= MAX_GROUPS:
        _CHECKS.fail(f"num_experts is {experts}, but must be from 1 to {MAX_GROUPS}")


def _check(
    tokens: Tensor, expert_ids: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor
) -> None:
    operands = {"tokens": tokens, "gate_up_proj": gate_up_proj, "down_proj": down_proj}
    common_device(EXPERTS, operands | {"expert_ids": expert_ids, "weights": weights})
    _CHECKS.operands(**operands)
    if down_proj.dim() != 3:
        _CHECKS.fail(f"down_proj has shape {shape_of(down_proj)}, but must be (G, H, I)")
    experts, width, inner = down_proj.shape
    check_expert_count(experts)
    _CHECKS.exact_shape("gate_up_proj", gate_up_proj, (experts, 2 * inner, width), "(G, 2I, H)")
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


def _experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str,
) -> Tensor:
    _check(tokens, expert_ids, weights, gate_up, down)
    if not (tokens.is_contiguous() and expert_ids.is_contiguous() and weights.is_contiguous()):
        check_storage("nn.Experts", tokens=tokens, expert_ids=expert_ids, weights=weights)
    if weights.dtype not in (tokens.dtype, torch.float32):
        check_storage("nn.Experts", weights=weights)
    x = _as_matrix(tokens)
    weights = _as_matrix(weights if weights.dtype == x.dtype else weights.float())
    routing = sort_by_expert(_as_matrix(expert_ids), down.shape[0])
    # `torch.func` and forward mode take each op's own rules.
    is_plain = not is_transformed()
    if is_plain and may_be_differentiated(x, gate_up, down):
        rows = expert_rows(x, gate_up, down, routing, activation)
    else:
        operands = x, gate_up, routing.sources, routing.offs, activation
        rows = GROUPED_GEMM(gated(GROUPED_GEMM, *operands), down.mT, routing.offs)
    if is_plain and may_be_differentiated(rows, weights):
        out: Tensor = weighted_sum(rows, weights, routing)
    else:
        out = COMBINE_ROWS(rows, routing.positions, weights)
    if tokens.dim() == 2:
        return out
    # A view would lose its hooks in an in-place op.
    return unsafe_view(out, tokens.shape) if out.requires_grad else out.view(tokens.shape)


implement_composite(EXPERTS, _experts, "weights")  # Autocast leaves these as wide as they are.
