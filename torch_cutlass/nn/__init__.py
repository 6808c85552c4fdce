"""Modules that run on our kernels."""

from ..weights.quantized_weight import QuantizedWeight
from . import float8_sharding  # noqa: F401 - It hooks into FSDP2.
from .converted import newcomers  # noqa: F401 - An unpickled model needs its hook too.
from .experts import Experts
from .float8_inference import Float8InferenceLinear
from .float8_linear import Float8Linear
from .int4_linear import Int4Linear
from .linear import Linear
from .loss import LinearCrossEntropyLoss
from .mlp import MLP, GatedMLP

__all__ = [
    "MLP",
    "Experts",
    "Float8InferenceLinear",
    "Float8Linear",
    "GatedMLP",
    "Int4Linear",
    "Linear",
    "LinearCrossEntropyLoss",
    "QuantizedWeight",
]
