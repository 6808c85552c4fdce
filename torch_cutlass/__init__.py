"""Ahead-of-time CUTLASS and CuTe-DSL GEMM kernels as PyTorch ops."""

from . import nn
from .compiler import compile_report
from .nn import conversion_report, convert, load_quantized
from .ops.gated_gemm import gated_gemm
from .ops.gemm import gemm
from .ops.gemm_in_place import gemm_
from .ops.grouped_gemm import grouped_gemm
from .ops.linear import linear
from .ops.machinery import MATMUL_OPS
from .ops.mixed_gemm import mixed_gemm
from .ops.pack_weight import pack_weight, unpack_weight
from .ops.quantize import quantize
from .ops.scaled_gemm import scaled_gemm
from .runtime.explain import explain
from .runtime.notices import NeverRunWarning
from .runtime.options import options
from .runtime.packs import kernels, load_pack

__version__ = "0.1.0"

__all__ = [
    "MATMUL_OPS",
    "NeverRunWarning",
    "__version__",
    "compile_report",
    "conversion_report",
    "convert",
    "explain",
    "gated_gemm",
    "gemm",
    "gemm_",
    "grouped_gemm",
    "kernels",
    "linear",
    "load_pack",
    "load_quantized",
    "mixed_gemm",
    "nn",
    "options",
    "pack_weight",
    "quantize",
    "scaled_gemm",
    "unpack_weight",
]
