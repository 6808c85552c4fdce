"""Plans syrk, syr2k, symm and trmm."""

from .problem import Blas3Problem

__all__ = ["Blas3Problem"]
