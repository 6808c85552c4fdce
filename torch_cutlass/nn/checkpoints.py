"""`load_quantized`, which loads a whole GPTQ, AWQ or FP8 checkpoint into a model."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .checkpoint_configs import Scheme, read_config
from .conversion import Model, check_model, linear_layers
from .float8_formats import INPUT_SCALE_NAMES, SCALE_NAMES, is_float8
from .float8_inference import Float8InferenceLinear
from .frozen import FrozenLinear, weight_of
from .int4_linear import Int4Linear
from .precisions import call_narrow_layers

_INT4_KEYS = ("qweight", "qzeros", "scales")
_LAYER_KEYS = {
    "gptq": (*_INT4_KEYS, "g_idx", "bias"),
    "awq": (*_INT4_KEYS, "bias"),
    "fp8": ("weight", "bias", *SCALE_NAMES.values(), *INPUT_SCALE_NAMES),
}
# The scales of an FP8 cache of keys and values, and what older models saved but newer ones compute.
_UNUSED = (".k_scale", ".v_scale", ".kv_scale", ".rotary_emb.inv_freq")


def load_quantized(
    model: Model, state_dict: Mapping[str, Tensor], quantization_config: Any
) -> Model:
    """Load a quantized checkpoint into `model`, replacing the layers that it has quantized.

    Tensors go to the model's devices and dtypes. Parameters on the meta device take the
    checkpoint's device. If the checkpoint is refused, the model is unchanged.

    Args:
        model: as built from its config, in high precision. Its values are not read.
        quantization_config: the dict of that name in a Hugging Face `config.json`, or its object.
    """
    check_model("load_quantized", model)
    scheme = read_config(quantization_config)
    for name, module in model.named_modules():
        if isinstance(module, FrozenLinear) and _holds_quantized(state_dict, name):
            raise ValueError(
                f"load_quantized: {name} is quantized already; pass a model in high precision, "
                "or use load_state_dict for what a quantized model has saved"
            )
    rest = {key: x for key, x in state_dict.items() if not key.endswith(_UNUSED)}
    layers: dict[nn.Module, nn.Module] = {}
    for name, layer, reason in linear_layers(model, ours_too=True):
        if _holds_quantized(rest, name):
            keys = [key for key in _LAYER_KEYS[scheme.method] if f"{name}.{key}" in rest]
            tensors = {key: rest.pop(f"{name}.{key}") for key in keys}
            try:
                layers[layer] = _quantized_layer(layer, reason, scheme, tensors)
            except (ValueError, TypeError, RuntimeError) as error:
                raise ValueError(f"load_quantized: {name}: {error}") from error
    if not layers:
        raise ValueError(
            "load_quantized: state_dict has no quantized weight under the name of a linear layer "
            f"of this {type(model).__name__}; its keys start with {list(state_dict)[:3]}"
        )
    loads = _match_the_rest(model, rest, layers)
    for block in list(model.modules()):
        block._modules.update({k: layers[x] for k, x in block._modules.items() if x in layers})
    for load in loads:
        load()
    call_narrow_layers(model)
    return model


def _holds_quantized(state_dict: Mapping[str, Tensor], layer: str) -> bool:
    weight = state_dict.get(f"{layer}.weight")
    return f"{layer}.qweight" in state_dict or (weight is not None and is_float8(weight))


def _quantized_layer(
    old: nn.Module, obstacle: str | None, scheme: Scheme, tensors: dict[str, Tensor]
) -> FrozenLinear:
    if obstacle:
        raise ValueError(f"the layer cannot be replaced, as {obstacle}")
    needed = ("weight",) if scheme.method == "fp8" else _INT4_KEYS
    if missing := [key for key in needed if key not in tensors]:
        raise ValueError(f"{scheme.method} layers have {missing}, but state_dict does not")
    weight = weight_of("its place in the model", old)
    device = tensors[needed[0]].device if weight.is_meta else weight.device
    if getattr(old, "bias", None) is None:
        if "bias" in tensors and not tensors["bias"].any():
            del tensors["bias"]  # AutoGPTQ saves one of zeros for a layer with none.
    elif "bias" not in tensors:
        raise ValueError("the layer has a bias, but state_dict does not")
    (n, k), dtype = weight.shape, weight.dtype
    layer: FrozenLinear
    if scheme.method == "fp8":
        layer = Float8InferenceLinear(k, n, "bias" in tensors, device, dtype)
        layer.load_state_dict(tensors)
    else:
        arguments: dict[str, Any] = {key: x.to(device) for key, x in tensors.items()}
        arguments |= {"group_size": scheme.group_size, "dtype": dtype}
        if scheme.method == "awq":
            layer = Int4Linear.from_awq(**arguments)
        else:
            layer = Int4Linear.from_gptq(**arguments, checkpoint_format=scheme.layout)
    if (shape := (layer.out_features, layer.in_features)) != (n, k):
        raise ValueError(f"the weight is {shape} in state_dict, but {(n, k)} in the model")
    return layer.train(old.training)


def _match_the_rest(
    model: nn.Module, rest: dict[str, Tensor], replaced: Mapping[nn.Module, nn.Module]
) -> list[Callable[[], None]]:
    """Checks the tensors that are not quantized. Returns what loads each."""
    loads: list[Callable[[], None]] = []
    faults = []
    for tensor, uses in _places(model, replaced).items():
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
    if faults := faults + [f"{key} has no place in the model" for key in rest]:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise ValueError(f"load_quantized: {'; '.join(faults[:5])}{more}")
    return loads


def _places(
    model: nn.Module, replaced: Mapping[nn.Module, nn.Module]
) -> dict[Tensor, list[tuple[str, nn.Module, str]]]:
    """Each tensor that stays in the model, with the key, module and attribute of each use."""
    places: dict[Tensor, list[tuple[str, nn.Module, str]]] = defaultdict(list)
    for prefix, block in model.named_modules(remove_duplicate=False):
        for name, tensor in chain(block._parameters.items(), block._buffers.items()):
            if tensor is not None and block not in replaced:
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
