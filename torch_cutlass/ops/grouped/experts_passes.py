"""The two halves of `_experts`, forward and backward.

They are two nodes, so that the experts' outputs are freed before any weight's gradient is made.
"""

from typing import Any

import torch
from torch import Tensor

from ..dense.derivatives import form_of
from ..dispatch.autograd import Context, Gradients, single_level_apply
from ..dispatch.library import TensorOp
from ..dispatch.storage import check_storage
from .derivatives import product_in_form
from .grouped_gate_grad import GROUPED_GATE_GRAD
from .grouped_gemm import GROUPED_GATED_GEMM_SAVING, GROUPED_GEMM
from .rows import COMBINE_ROWS, COMBINE_ROWS_GRAD, TAKE_ROWS
from .sort_by_expert import Routing


def gated(
    op: TensorOp, tokens: Tensor, gate_up: Tensor, sources: Tensor, offs: Tensor, activation: str
) -> Any:
    """Calls a grouped op that gathers the tokens, and multiplies them by both halves."""
    width = gate_up.shape[1] // 2
    gate, up = gate_up.mT.split([width, width], 2)
    return op(tokens, gate, offs, None, sources, b_up=up, activation=activation)


class ExpertRows(torch.autograd.Function):
    """A row for each choice: its expert's output for its token."""

    @staticmethod
    def forward(
        ctx: Context,
        tokens: Tensor,
        gate_up: Tensor,
        down: Tensor,
        routing: Routing,
        activation: str,
    ) -> Tensor:
        needs_tokens, needs_gate_up, needs_down = ctx.needs_input_grad[:3]
        _, sources, positions, offs = routing
        operands = tokens, gate_up, sources, offs, activation
        if needs_tokens or needs_gate_up:
            hidden, gate, up = gated(GROUPED_GATED_GEMM_SAVING, *operands)
        else:
            hidden, gate, up = gated(GROUPED_GEMM, *operands), None, None
        ctx.activation = activation
        products = hidden if needs_down else None, gate, up
        ctx.save_for_backward(tokens, gate_up, down, *products, sources, positions, offs)
        return GROUPED_GEMM(hidden, down.mT, offs)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        """Ordered so that the least is alive beside the largest result, `gate_up`'s gradient."""
        tokens, gate_up, down, hidden, gate, up, sources, positions, offs = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, `del` now frees them.
        needs_tokens, needs_gate_up, needs_down = ctx.needs_input_grad[:3]
        grad_tokens = grad_gate_up = grad_down = None
        if torch.is_grad_enabled():  # A second derivative must see where the products came from.
            hidden, gate, up = gated(
                GROUPED_GATED_GEMM_SAVING, tokens, gate_up, sources, offs, ctx.activation
            )
        if needs_tokens or needs_gate_up:
            joined = GROUPED_GATE_GRAD(grad, down, offs, gate, up, activation=ctx.activation)
            del gate, up
            if needs_tokens:
                grad_tokens = COMBINE_ROWS(GROUPED_GEMM(joined, gate_up, offs), positions)
            if needs_gate_up:
                grad_gate_up = product_in_form(
                    joined.t(), TAKE_ROWS(tokens, sources), offs, form_of(gate_up)
                )
            del joined
        if needs_down:
            grad_down = product_in_form(grad.t(), hidden, offs, form_of(down))
        return grad_tokens, grad_gate_up, grad_down, None, None


class WeightedSum(torch.autograd.Function):
    """`_combine_rows` where no row is used twice, so that its gradient needs no sum."""

    @staticmethod
    def forward(ctx: Context, rows: Tensor, weights: Tensor, routing: Routing) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, *routing)
        return COMBINE_ROWS(rows, routing.positions, weights)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        rows, weights, choices, sources, positions, _ = ctx.saved_tensors
        check_storage("nn.Experts", weights=weights)
        row_weights = weights.flatten().index_select(0, choices)
        if rows is None:
            return TAKE_ROWS(grad, sources, row_weights), None, None
        grad_rows, dots = COMBINE_ROWS_GRAD(grad, rows, sources, row_weights)
        grad_weights = TAKE_ROWS(dots.unsqueeze(1), positions.flatten()).view(positions.shape)
        return grad_rows, grad_weights.to(weights.dtype), None


expert_rows = single_level_apply(ExpertRows)
weighted_sum = single_level_apply(WeightedSum)
