"""`convert`'s FP8 precisions: which layers take them, and how."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from torch import nn

from ..catalog.weight_formats import FP8_FORMATS, WeightFormat
from ..nn.converted.choice import is_dense
from ..nn.converted.classes import change_class
from ..nn.converted.layers import WHY_HIGH_PRECISION, reads_its_parameters
from ..nn.converted.wrappers import offloaded_modules, sharded_modules
from ..nn.experts import RECIPE, Experts
from ..nn.float8_inference import FLOAT8_FORMS, quantize_to_float8
from ..nn.float8_linear import Float8Conv1D, Float8Layer, Float8Linear
from ..nn.quantized_layer import install_weight, is_unquantized, weight_of
from ..ops.grouped.experts import why_no_float8
from ..runtime.policy import why_keep_pytorch_scaled
from ..weights.parts import FP8
from ..weights.quantized_weight import QuantizedWeight
from .declared_experts import why_gate_stays_wide
from .exclusion import EXCLUDED, keeps_precision
from .expert_gates import GateProof
from .sensitive import sensitive_layers

# FP8 rows of any other length are copied on each call, to align them.
_ALIGNMENT = 16
_MIN_FEATURES = 64
# The recipe of each, and whether it holds the weights in FP8.
PRECISIONS = {
    "fp8": ("row", False),
    "fp8_block": ("block", False),
    "fp8_inference": ("row", True),
    "fp8_block_inference": ("block", True),
}


def prepare_precision(
    model: nn.Module,
    layers: Iterable[nn.Module],
    proofs: Mapping[nn.Module, GateProof | str],
    precision: str,
    excluded: Collection[nn.Module],
    replace_all: bool,
) -> Callable[[], None]:
    """Does all that can fail, and changes nothing. Returns what then changes the model.

    `proofs` has Hugging Face's experts, each with its gate or why it cannot be converted.
    """
    recipe, is_inference = PRECISIONS[precision]
    stacked: list[nn.Module] = [x for x in model.modules() if isinstance(x, Experts)]
    stacked += proofs
    sensitive = sensitive_layers(model, stacked)
    owned = _owned_weights(model) if is_inference else {}
    unfit = {layer: _why_unfit(layer, replace_all) or owned.get(layer) for layer in layers}
    unfit |= {x: _why_experts_are_unfit(x, proofs.get(x), precision, replace_all) for x in stacked}
    reasons = {
        x: EXCLUDED if x in excluded or keeps_precision(x) else sensitive.get(x) or reason
        for x, reason in unfit.items()
    }
    kept = {x: reason for x, reason in reasons.items() if reason}
    changed = [x for x in reasons if x not in kept and x not in stacked]
    weights = _quantize_all(changed, FP8_FORMATS[recipe]) if is_inference else {}

    def apply() -> None:
        for experts in stacked:
            vars(experts).pop(RECIPE if experts in kept else WHY_HIGH_PRECISION, None)
            if experts not in kept:
                vars(experts)[RECIPE] = recipe
        for layer, reason in kept.items():
            vars(layer)[WHY_HIGH_PRECISION] = reason
        for layer in changed:
            vars(layer)["cutlass_replace_all"] = replace_all  # Used if it is dequantized.
            if is_inference:
                device = layer.get_parameter("weight").device
                install_weight(layer, weights.pop(layer).moved(device), FLOAT8_FORMS)
                continue
            if not isinstance(layer, Float8Layer):
                change_class(layer, Float8Linear if isinstance(layer, nn.Linear) else Float8Conv1D)
            vars(layer)["recipe"] = recipe
        disable_encoder_fast_path(model)

    return apply


def _quantize_all(
    layers: list[nn.Module], format: WeightFormat
) -> dict[nn.Module, QuantizedWeight]:
    """If the GPU cannot hold both forms of the weights, the quantized ones wait on the host."""
    for device in {layer.get_parameter("weight").device for layer in layers}:
        reason = why_keep_pytorch_scaled(FP8, FP8, device, replace_all=True)
        if reason and device.type != "meta":
            raise RuntimeError(f"convert: FP8 layers cannot run on {device}: {reason}")
    weights: dict[nn.Module, QuantizedWeight] = {}
    ran_out = False
    for layer in layers:
        original = weight_of("convert", layer)
        try:
            weights[layer] = quantize_to_float8(original, format)
        except torch.OutOfMemoryError:
            if not any(x.is_cuda for x in weights.values()):
                raise
            weights, ran_out = _on_host(weights), True
            weights[layer] = quantize_to_float8(original, format)
    # Once memory has run out, all wait on the host, so that the first has room to return.
    return _on_host(weights) if ran_out else weights


def _on_host(weights: dict[nn.Module, QuantizedWeight]) -> dict[nn.Module, QuantizedWeight]:
    return {layer: x if x.is_meta else x.moved("cpu") for layer, x in weights.items()}


def disable_encoder_fast_path(model: nn.Module) -> None:
    """Turns off PyTorch's encoder fast path, which multiplies by its layers' weights itself."""
    for block in model.modules():
        if isinstance(block, nn.TransformerEncoderLayer):
            block.activation_relu_or_gelu = 0
        elif isinstance(block, nn.TransformerEncoder):
            block.use_nested_tensor = False


def _why_unfit(layer: nn.Module, replace_all: bool) -> str | None:
    weight = layer._parameters["weight"] if reads_its_parameters(layer) else None
    if weight is None or weight.dim() != 2 or not is_dense(weight):
        return "its weight is not a plain dense parameter"
    if not is_unquantized(weight):
        return f"its weight is {weight.dtype}"
    if getattr(layer, "activation", None) is not None:
        return "it has a fused activation"
    if not replace_all and min(weight.shape) < _MIN_FEATURES:
        return f"it has fewer than {_MIN_FEATURES} input or output features"
    if not replace_all and any(size % _ALIGNMENT for size in weight.shape):
        return f"its sizes are not multiples of {_ALIGNMENT}"
    return None


def _why_experts_are_unfit(
    experts: nn.Module, proof: GateProof | str | None, precision: str, replace_all: bool
) -> str | None:
    """`proof` is None for `nn.Experts`."""
    recipe, is_inference = PRECISIONS[precision]
    if is_inference:
        return "stacked experts have no FP8 form for inference"
    if reason := proof if isinstance(proof, str) else proof and why_gate_stays_wide(proof):
        return reason
    _, *sizes = experts.down_proj.shape  # type: ignore[misc]
    hidden, intermediate = sizes[:: -1 if getattr(experts, "is_transposed", False) else 1]
    if not replace_all and min(sizes) < _MIN_FEATURES:
        return f"it has fewer than {_MIN_FEATURES} input or output features"
    return why_no_float8(hidden, intermediate, recipe, getattr(proof, "gate", None))


def _owned_weights(model: nn.Module) -> dict[nn.Module, str]:
    """The layers whose unquantized weight a library or another layer would go on using."""
    weights = {x: w for x in model.modules() if (w := x._parameters.get("weight")) is not None}
    uses = Counter(map(id, weights.values()))
    sharded = [*sharded_modules(model), *(x for x in weights if hasattr(weights[x], "placements"))]
    causes = {
        "is shared with another layer": [x for x in weights if uses[id(weights[x])] > 1],
        "is sharded; convert the model before sharding it": sharded,
        "is offloaded; convert the model before dispatching it": list(offloaded_modules(model)),
    }
    return {layer: f"its weight {cause}" for cause, layers in causes.items() for layer in layers}
