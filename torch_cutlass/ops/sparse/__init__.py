"""2:4 sparsity."""

from .compress import compress_2to4, decompress_2to4
from .product import sparse_gemm

__all__ = ["compress_2to4", "decompress_2to4", "sparse_gemm"]
