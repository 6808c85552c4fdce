"""Importing this package defines every op of `torch.ops.cutlass`."""

from . import (
    activation_grad,
    blas3,
    conjugates,
    conv,
    experts,
    gate_grad,
    gated_gemm,
    gated_mlp,
    gemm,
    gemm_in_place,
    grouped_gate_grad,
    grouped_gemm,
    linear,
    mixed_gemm,
    mlp,
    pack_weight,
    quantize,
    realign,
    rows,
    scaled_gemm,
    sparse,
    summed_gemm,
)
from .machinery.aot_inductor import pass_dtypes_by_name

pass_dtypes_by_name()

__all__ = [
    "activation_grad",
    "blas3",
    "conjugates",
    "conv",
    "experts",
    "gate_grad",
    "gated_gemm",
    "gated_mlp",
    "gemm",
    "gemm_in_place",
    "grouped_gate_grad",
    "grouped_gemm",
    "linear",
    "mixed_gemm",
    "mlp",
    "pack_weight",
    "quantize",
    "realign",
    "rows",
    "scaled_gemm",
    "sparse",
    "summed_gemm",
]
