"""What the grouped ops ask of the planner."""

from dataclasses import replace

from ...catalog.dtypes import DTYPES, DType
from ...planner.problem import Groups, Problem
from ...planner.views import View
from ..dispatch.arithmetic import default_result
from ..dispatch.checks import Checks
from ..quantized.scaled_gemm import scales_of, with_rank
from .checks import ragged_axis


def groups_of(a: View, b: View, offs: View | None, index: View | None = None) -> Groups | None:
    ragged = ragged_axis(a, b)
    if ragged is None or offs is None:
        return None
    if a.dtype.bits > 16:
        Checks("grouped_gemm").fail(
            f"a is torch.{a.dtype.torch_name}, but on a GPU ragged operands must be "
            "torch.bfloat16, torch.float16 or FP8; cast them, or use autocast"
        )
    return Groups(ragged, offs, index)


def problem(
    a: View,
    b: View,
    offs: View | None,
    bias: View | None,
    index: View | None,
    scale_a: View | None,
    scale_b: View | None,
    b_up: View | None,
    activation: str | None,
    out_dtype: DType | None,
) -> Problem:
    dtype = out_dtype or (default_result(a) if scale_a is None else DTYPES["bf16"])
    groups = groups_of(a, b, offs, index)
    product = Problem(
        "gemm", a, b, dtype, inputs={"bias": bias}, activation=activation, groups=groups
    )
    if scale_a is not None and scale_b is not None:
        scales = scales_of(with_rank(scale_a, 2), with_rank(scale_b, 3), b.shape[2])
        return replace(product, operation="scaled_gemm", scales=scales)
    if b_up is not None:
        return replace(product, operation="gated_gemm", b_up=b_up, activation=activation or "silu")
    if groups is None and bias is not None:  # Unlike a bias, `c` may differ from batch to batch.
        return replace(product, inputs={"c": with_rank(bias, 3)})
    return product
