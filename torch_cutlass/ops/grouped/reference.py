"""The grouped ops on the CPU: a loop over the groups."""

from itertools import pairwise

import torch
from torch import Tensor

from ...catalog.epilogues.definitions.mlp import GATE
from ..dispatch.arithmetic import linear_epilogue, widened
from ..dispatch.epilogues import run_epilogue
from ..dispatch.row_by_row import matmul
from ..quantized.scaled_gemm import dequantized
from .checks import ragged_axis
from .rows import plain_take


def group_slices(offs: Tensor, extent: int) -> list[slice]:
    """Each group's end is clamped between the one before it and the extent."""
    ends = torch.cat([offs.new_zeros(1), offs]).cummax(0).values.clamp(max=extent)
    return [slice(start, end) for start, end in pairwise(ends.tolist())]


def grouped_product(a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    """Takes operands in the type that the sums should have."""
    form = ragged_axis(a, b)
    if offs is None:
        return matmul(a, b)
    if form == "n":
        return grouped_product(b.mT, a.mT, offs).mT
    if form == "k":
        total = a.new_zeros(len(offs), len(a), b.shape[1])
        for group, part in enumerate(group_slices(offs, len(b))):
            total[group] = a[:, part] @ b[part]
    else:
        total = a.new_zeros(len(a), b.shape[2])
        for group, part in enumerate(group_slices(offs, len(a))):
            total[part] = matmul(a[part], b[group])
    return total


def _bias_of_rows(bias: Tensor, offs: Tensor | None, product: Tensor) -> Tensor:
    """Each row has its group's bias, and one past the last group has none."""
    if offs is None or product.dim() == 3:
        return bias.unsqueeze(1)
    rows = bias.new_zeros(product.shape)
    for group, part in enumerate(group_slices(offs, len(rows))):
        rows[part] = bias[group]
    return rows


def reference(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    bias: Tensor | None,
    index: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    b_up: Tensor | None,
    activation: str | None,
    out_dtype: object,
) -> list[Tensor]:
    """Returns the result, and then the pre-activation or the two products."""
    if scale_a is not None and scale_b is not None:
        a = dequantized(a, scale_a.unsqueeze(1) if scale_a.dim() == 1 else scale_a)
        b = dequantized(b, scale_b[:, None] if scale_b.dim() == 2 else _with_three_axes(scale_b))
    a = widened(a) if index is None else plain_take(widened(a), index)
    pre = grouped_product(a, widened(b), offs)
    if b_up is None:
        rows = None if bias is None else _bias_of_rows(bias, offs, pre)
        return linear_epilogue(pre, rows, activation)
    up = grouped_product(a, widened(b_up), offs)
    return run_epilogue(GATE, [pre, up], {}, activation or "silu", wanted=GATE.ports)


def _with_three_axes(scale: Tensor) -> Tensor:
    return scale if scale.dim() == 3 else scale.reshape(-1, 1, 1)
