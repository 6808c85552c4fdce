"""Importing this package defines every op of `torch.ops.cutlass`."""
# ruff: noqa: F401

from . import blas3, conv, sparse
from .dense import conjugates, extended_gemm, gemm, gemm_in_place, linear, realign, summed_gemm
from .dispatch.aot_inductor import pass_dtypes_by_name
from .float8 import operand_ops
from .fused import derived, gated_gemm, heads_gemm, mlp, mlp_gradients, projections
from .grouped import experts, grouped_gate_grad, grouped_gemm, rows, scaled_sums, sum_choices
from .loss import functions
from .quantized import mixed_gemm, pack_weight, quantize, scaled_gemm
from .rowwise import heads, norm

pass_dtypes_by_name()
