"""Modules that run on our kernels, and `convert`, which makes other modules do so."""

from ..conversion.convert import convert
from ..conversion.loading import load_quantized
from ..conversion.report import conversion_report
from ..integrations import peft as adapters  # noqa: F401 - It extends PEFT, once that is imported.
from ..weights.quantized_weight import QuantizedWeight
from .experts import Experts
from .float8_inference import Float8InferenceLinear
from .float8_linear import Float8Linear
from .int4_linear import Int4Linear
from .linear import Linear
from .mlp import MLP, GatedMLP

__all__ = [
    "MLP",
    "Experts",
    "Float8InferenceLinear",
    "Float8Linear",
    "GatedMLP",
    "Int4Linear",
    "Linear",
    "QuantizedWeight",
    "conversion_report",
    "convert",
    "load_quantized",
]
