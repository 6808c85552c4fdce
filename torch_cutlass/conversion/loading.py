"""`load_quantized`, which loads a whole GPTQ, AWQ or FP8 checkpoint into a model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ..checkpoints.configs import Scheme, read_config
from ..checkpoints.float8 import is_float8
from ..checkpoints.layers import WEIGHT_KEYS, read_weight
from ..nn.converted.invariance import set_guard
from ..nn.converted.layers import reads_its_parameters
from ..nn.converted.wrappers import offloaded_modules
from ..nn.float8_inference import FLOAT8_FORMS
from ..nn.int4_linear import INT4_FORMS
from ..nn.quantized_layer import QuantizedLayer, install_weight, weight_of
from ..weights.quantized_weight import QuantizedWeight
from .convert import Model, check_model, linear_layers
from .precisions import disable_encoder_fast_path

# The scales of an FP8 cache of keys and values, and what older models saved but newer ones compute.
_UNUSED = (".k_scale", ".v_scale", ".kv_scale", ".rotary_emb.inv_freq")


def load_quantized(
    model: Model, state_dict: Mapping[str, Tensor], quantization_config: Any
) -> Model:
    """Load a quantized checkpoint into `model`, whose layers then hold its quantized weights.

    Tensors go to the model's devices and dtypes. Parameters on the meta device take the
    checkpoint's device. If the checkpoint is refused, the model is unchanged.

    Args:
        model: as built from its config, in high precision. Its values are not read.
        quantization_config: the dict of that name in a Hugging Face `config.json`, or its object.
    """
    check_model("load_quantized", model)
    scheme = read_config(quantization_config)
    _check_fresh(model, state_dict)
    rest = dict(state_dict)
    layers: dict[nn.Module, QuantizedWeight] = {}
    for name, layer, reason in linear_layers(model, ours_too=True):
        if _holds_quantized(rest, name):
            try:
                layers[layer] = _take_weight(rest, name, layer, reason, scheme)
            except (ValueError, TypeError, RuntimeError) as error:
                raise ValueError(f"load_quantized: {name}: {error}") from error
    if not layers:
        raise ValueError(
            "load_quantized: state_dict has no quantized weight under the name of a linear layer "
            f"of this {type(model).__name__}; its keys start with {list(state_dict)[:3]}"
        )
    if scheme.method == "fp8" and not isinstance(quantization_config, Mapping):
        _check_scales_multiply(layers.values())
    loads = _match_the_rest(model, rest, layers)
    for layer, weight in layers.items():
        install_weight(layer, weight, FLOAT8_FORMS if scheme.method == "fp8" else INT4_FORMS)
        set_guard(layer, False)
    for load in loads:
        load()
    disable_encoder_fast_path(model)
    return model


def _holds_quantized(state_dict: Mapping[str, Tensor], layer: str) -> bool:
    weight = state_dict.get(f"{layer}.weight")
    return f"{layer}.qweight" in state_dict or (weight is not None and is_float8(weight))


def _check_fresh(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    if offloaded_modules(model):
        raise ValueError("load_quantized: the model is offloaded; dispatch it after loading")
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLayer) and _holds_quantized(state_dict, name):
            raise ValueError(
                f"load_quantized: {name} is quantized already; pass a model in high precision, "
                "or use load_state_dict for what a quantized model has saved"
            )


def _check_scales_multiply(weights: Iterable[QuantizedWeight]) -> None:
    """Catches inverse scales whose key a config object of transformers has dropped."""
    if all(not x.is_meta and x.parts.scales.min() > 1 for x in weights):
        raise ValueError(
            "load_quantized: every scale is above 1, as under weight_scale_semantics='inverse'; "
            "pass the quantization_config of config.json as a dict, which keeps that key"
        )


def _take_weight(
    rest: dict[str, Tensor], name: str, layer: nn.Module, obstacle: str | None, scheme: Scheme
) -> QuantizedWeight:
    if obstacle or not reads_its_parameters(layer):
        cause = obstacle or "its weight is not a plain parameter"
        raise ValueError(f"the layer cannot be quantized, as {cause}")
    keys = [key for key in WEIGHT_KEYS[scheme.method] if f"{name}.{key}" in rest]
    tensors = {key: rest.pop(f"{name}.{key}") for key in keys}
    bias = rest.get(f"{name}.bias")
    if layer._parameters["bias"] is None and bias is not None and not bias.any():
        del rest[f"{name}.bias"]  # AutoGPTQ saves one of zeros for a layer with none.
    return read_weight(scheme, tensors, weight_of("its place in the model", layer))


def _match_the_rest(
    model: nn.Module, rest: dict[str, Tensor], quantized: Collection[nn.Module]
) -> list[Callable[[], None]]:
    """Checks the tensors that are not quantized. Returns what loads each."""
    loads: list[Callable[[], None]] = []
    faults = []
    for tensor, uses in _places(model, quantized).items():
        # A checkpoint holds tied tensors under any of their names.
        found = [rest.pop(key) for key, _, _ in uses if key in rest]
        key, block, name = uses[0]
        if not found and name not in block._non_persistent_buffers_set:
            faults.append(f"{key} is missing")
        elif not found and tensor.is_meta:
            faults.append(f"{key} is on the meta device, and checkpoints do not hold it")
        elif found and is_float8(found[0]) and found[0].dtype != tensor.dtype:
            faults.append(f"{key} is FP8, but is not a linear layer's weight")
        elif found and found[0].shape != tensor.shape:
            faults.append(f"{key} has shape {tuple(found[0].shape)}, not {tuple(tensor.shape)}")
        elif found:
            loads.append(partial(_load, tensor, found[0], [use[1:] for use in uses]))
    faults += [f"{key} has no place in the model" for key in rest if not key.endswith(_UNUSED)]
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise ValueError(f"load_quantized: {'; '.join(faults[:5])}{more}")
    return loads


def _places(
    model: nn.Module, quantized: Collection[nn.Module]
) -> dict[Tensor, list[tuple[str, nn.Module, str]]]:
    """Each tensor that stays in the model, with the key, module and attribute of each use."""
    places: dict[Tensor, list[tuple[str, nn.Module, str]]] = defaultdict(list)
    for prefix, block in model.named_modules(remove_duplicate=False):
        for name, tensor in chain(block._parameters.items(), block._buffers.items()):
            if tensor is not None and not (block in quantized and name == "weight"):
                places[tensor].append((f"{prefix}.{name}".lstrip("."), block, name))
    return places


def _load(tensor: Tensor, value: Tensor, owners: list[tuple[nn.Module, str]]) -> None:
    if not tensor.is_meta:
        tensor.detach().copy_(value)
        return
    value = value.detach().to(tensor.dtype)
    if isinstance(tensor, nn.Parameter):
        value = nn.Parameter(value, tensor.requires_grad)
    for block, name in owners:
        setattr(block, name, value)
