"""`_grouped_scaled_sums`: `a @ b.T` in FP8 for each group's part of K, as in a weight's gradient.

Both operands are contiguous along K, which the groups share out in whole blocks of 128. `offs`
counts those blocks. An operand's scales are (G, rows, 1), or (rows, blocks) for each block.
"""

import torch
from torch import Tensor

from ...catalog.dtypes import DTYPES, DType
from ...catalog.quantized import SCALE_BLOCK
from ...planner.problem import Groups, Problem, Scales
from ...planner.views import View
from ...runtime.dtypes import FLOAT_DTYPES
from ..dispatch.checks import shape_of
from ..dispatch.describe import describe_by_sample
from ..dispatch.library import Result, TensorOp, declare, implement
from .checks import GroupedChecks
from .reference import group_slices

GROUPED_SCALED_SUMS: TensorOp = declare(
    "_grouped_scaled_sums(Tensor a, Tensor b, Tensor offs, Tensor scale_a, Tensor scale_b, *, "
    "ScalarType? out_dtype=None) -> Tensor",
    copies_other_layouts=True,
)


def _check(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype | None,
) -> list[Result]:
    checks = GroupedChecks("_grouped_scaled_sums")
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[1] or a.shape[1] % SCALE_BLOCK:
        checks.fail(
            f"a has shape {shape_of(a)} and b has shape {shape_of(b)}, but they must be (M, K) "
            f"and (N, K), with K a multiple of {SCALE_BLOCK}"
        )
    groups, blocks = checks.ends(offs), a.shape[1] // SCALE_BLOCK
    for name, x, scale in (("a", a, scale_a), ("b", b, scale_b)):
        checks.dtype(name, x.dtype, (torch.float8_e4m3fn,))
        checks.dtype(f"scale_{name}", scale.dtype, (torch.float32,))
        shape = (groups, x.shape[0], 1) if scale.dim() == 3 else (x.shape[0], blocks)
        checks.exact_shape(f"scale_{name}", scale, shape, "(G, rows, 1) or (rows, blocks)")
    checks.dtype("out_dtype", dtype := out_dtype or torch.bfloat16, FLOAT_DTYPES)
    return [Result((groups, a.shape[0], b.shape[0]), dtype)]


def _scaled(x: Tensor, scale: Tensor, group: int, blocks: slice) -> Tensor:
    values = x[:, blocks.start * SCALE_BLOCK : blocks.stop * SCALE_BLOCK].double()
    factors = (
        scale[group] if scale.dim() == 3 else scale[:, blocks].repeat_interleave(SCALE_BLOCK, 1)
    )
    return values * factors


def summed_by_group(a: Tensor, b: Tensor, offs: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """In FP64, which holds each product of a value and its scale exactly."""
    total = a.new_zeros((len(offs), len(a), len(b)), dtype=torch.float64)
    for group, part in enumerate(group_slices(offs, a.shape[1] // SCALE_BLOCK)):
        total[group] = _scaled(a, scale_a, group, part) @ _scaled(b, scale_b, group, part).T
    return total


def _problem(
    a: View, b: View, offs: View, scale_a: View, scale_b: View, out_dtype: DType | None
) -> Problem:
    has_blocks = 2 in (len(scale_a.shape), len(scale_b.shape))
    scales = Scales(scale_a, scale_b.transposed(), block_k=SCALE_BLOCK if has_blocks else None)
    dtype, groups = out_dtype or DTYPES["bf16"], Groups("k", offs)
    return Problem("scaled_gemm", a, b.transposed(), dtype, scales=scales, groups=groups)


implement(GROUPED_SCALED_SUMS, _check, lambda out_dtype, **x: [summed_by_group(**x)], _problem)
torch.library.impl(GROUPED_SCALED_SUMS.name(), "Autograd", torch.library.fallthrough_kernel)
describe_by_sample(GROUPED_SCALED_SUMS, lambda x: x["a"].numel() * x["b"].shape[0])
