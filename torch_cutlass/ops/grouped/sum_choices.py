"""`_sum_choices`: each token's weighted sum of its choices' rows, for experts made of other ops."""

import torch
from torch import Tensor

from ...compat import is_transformed
from ..dispatch.autograd import Context, Gradients, may_be_differentiated, single_level_apply
from ..dispatch.describe import implement_composite
from ..dispatch.library import TensorOp, declare
from ..dispatch.storage import check_storage
from .rows import COMBINE_ROWS, COMBINE_ROWS_GRAD, TAKE_ROWS

# The last three are a Routing's.
SUM_CHOICES: TensorOp = declare(
    "_sum_choices(Tensor rows, Tensor weights, Tensor choices, Tensor sources, Tensor positions)"
    " -> Tensor"
)


class SumChoices(torch.autograd.Function):
    """`_combine_rows` where no row is used twice, so that its gradient needs no sum."""

    @staticmethod
    def forward(ctx: Context, rows: Tensor, weights: Tensor, *routing: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, *routing)
        return COMBINE_ROWS(rows, routing[-1], weights)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        rows, weights, choices, sources, positions = ctx.saved_tensors
        check_storage("_sum_choices", weights=weights)
        row_weights = weights.flatten().index_select(0, choices)
        if rows is None:
            return TAKE_ROWS(grad, sources, row_weights), None, None, None, None
        grad_rows, dots = COMBINE_ROWS_GRAD(grad, rows, sources, row_weights)
        grad_weights = TAKE_ROWS(dots.unsqueeze(1), positions.flatten()).view(positions.shape)
        return grad_rows, grad_weights.to(weights.dtype), None, None, None


_record = single_level_apply(SumChoices)


def _sum_choices(
    rows: Tensor, weights: Tensor, choices: Tensor, sources: Tensor, positions: Tensor
) -> Tensor:
    weights = weights if weights.dtype == rows.dtype else weights.float()
    # `torch.func` and forward mode take each op's own rules.
    if is_transformed() or not may_be_differentiated(rows, weights):
        return COMBINE_ROWS(rows, positions, weights)
    out: Tensor = _record(rows, weights, choices, sources, positions)
    return out


implement_composite(SUM_CHOICES, _sum_choices, "weights")
