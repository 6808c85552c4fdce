"""Importing this package defines every op of `torch.ops.cutlass`."""

from . import (
    activation_grad,
    gate_grad,
    gated_gemm,
    gated_mlp,
    gemm,
    gemm_in_place,
    linear,
    mixed_gemm,
    mlp,
    pack_weight,
    quantize,
    realign,
    rows,
    scaled_gemm,
    summed_gemm,
)

__all__ = [
    "activation_grad",
    "gate_grad",
    "gated_gemm",
    "gated_mlp",
    "gemm",
    "gemm_in_place",
    "linear",
    "mixed_gemm",
    "mlp",
    "pack_weight",
    "quantize",
    "realign",
    "rows",
    "scaled_gemm",
    "summed_gemm",
]
