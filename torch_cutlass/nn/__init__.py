"""Modules that run on our kernels."""

from .linear import Linear
from .mlp import MLP, GatedMLP

__all__ = ["MLP", "GatedMLP", "Linear"]
