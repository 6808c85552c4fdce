"""Ahead-of-time CUTLASS and CuTe-DSL GEMM kernels as PyTorch ops."""

from importlib import import_module
from typing import TYPE_CHECKING

from .compiler import compile_report
from .migrations import alias_old_ops
from .ops.blas3 import symm, syr2k, syrk, trmm
from .ops.conv import conv2d, conv3d, conv_transpose2d, quantized_conv2d
from .ops.dense.gemm import gemm
from .ops.dense.gemm_in_place import gemm_
from .ops.dense.linear import linear
from .ops.dispatch.flops import MATMUL_OPS
from .ops.dispatch.imports import after_import
from .ops.float8.reuse import reuse_fp8_weights
from .ops.fused.gated_gemm import gated_gemm
from .ops.grouped.grouped_gemm import grouped_gemm
from .ops.loss.functions import linear_cross_entropy, linear_log_probs
from .ops.quantized.mixed_gemm import mixed_gemm
from .ops.quantized.pack_weight import pack_weight, unpack_weight
from .ops.quantized.quantize import quantize
from .ops.quantized.scaled_gemm import scaled_gemm
from .ops.sparse import compress_2to4, decompress_2to4, sparse_gemm
from .runtime.explain import explain
from .runtime.notices import NeverRunWarning
from .runtime.options import options
from .runtime.packs import kernels, load_pack

if TYPE_CHECKING:
    from . import nn
    from .conversion.convert import convert
    from .conversion.loading import load_quantized
    from .conversion.report import conversion_report
    from .frontend.fused import epilogue
else:
    # Each name that is imported when it is first used, and its module.
    _LATE = {
        "nn": ".nn",
        "convert": ".conversion.convert",
        "conversion_report": ".conversion.report",
        "epilogue": ".frontend.fused",
        "load_quantized": ".conversion.loading",
    }

    def __getattr__(name):
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(_LATE[name], __name__)
        return globals().setdefault(name, module if name == "nn" else getattr(module, name))

    def __dir__():
        return sorted({*globals(), *__all__})


alias_old_ops()
# Only a process that has our modules needs other libraries to know them.
after_import(f"{__name__}.nn", lambda: import_module(".integrations", __name__))

__version__ = "0.1.0"

__all__ = [
    "MATMUL_OPS",
    "NeverRunWarning",
    "__version__",
    "compile_report",
    "compress_2to4",
    "conv2d",
    "conv3d",
    "conv_transpose2d",
    "conversion_report",
    "convert",
    "decompress_2to4",
    "epilogue",
    "explain",
    "gated_gemm",
    "gemm",
    "gemm_",
    "grouped_gemm",
    "kernels",
    "linear",
    "linear_cross_entropy",
    "linear_log_probs",
    "load_pack",
    "load_quantized",
    "mixed_gemm",
    "nn",
    "options",
    "pack_weight",
    "quantize",
    "quantized_conv2d",
    "reuse_fp8_weights",
    "scaled_gemm",
    "sparse_gemm",
    "symm",
    "syr2k",
    "syrk",
    "trmm",
    "unpack_weight",
]
