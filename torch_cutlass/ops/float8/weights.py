"""Where an FP8 product gets its quantized weights."""

from collections.abc import Sequence

from torch import Tensor

from .operands import Forms, of_weights
from .reuse import reused


def quantized_weights(weights: Sequence[Tensor], recipe: str, wanted: int) -> Forms:
    """Of (N, K) weights or views of them, one below another. Called below autograd."""
    return reused(of_weights, weights, recipe, wanted)
