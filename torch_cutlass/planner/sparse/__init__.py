"""Plans `sparse_gemm`."""

from .problem import SparseProduct

__all__ = ["SparseProduct"]
