"""Products with a symmetric result, or with a symmetric or triangular factor."""

from .rank_updates import syr2k, syrk
from .square_factors import symm, trmm

__all__ = ["symm", "syr2k", "syrk", "trmm"]
