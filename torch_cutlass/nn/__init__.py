"""Modules that run on our kernels, and `convert`, which makes other modules do so."""

from .conversion import convert
from .linear import Linear
from .mlp import MLP, GatedMLP
from .report import conversion_report

__all__ = ["MLP", "GatedMLP", "Linear", "conversion_report", "convert"]
