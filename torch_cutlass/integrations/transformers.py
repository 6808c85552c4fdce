"""Makes Hugging Face's `save_pretrained` write what its `from_pretrained` reads right, or refuses.

Those loaders take any tensor of the right shape, so they would take FP8 codes for values. A layer
cannot tell who asks for its `state_dict`, nor know its parents. So the libraries' own methods are
wrapped, and do as before for a model that has none of our quantized layers.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any

from torch import nn

from ..catalog.quantized import SCALE_BLOCK
from ..checkpoints.configs import MARK, read_config
from ..nn.converted.layers import WHY_HIGH_PRECISION
from ..nn.float8_inference import Float8InferenceLayer
from ..nn.float8_linear import Float8Layer
from ..nn.quantized_layer import UNQUANTIZED, QuantizedLayer, is_unquantized

# What PyTorch's wrappers add to the names of modules, and may take out of a state_dict's keys.
_WRAPPERS = re.compile(r"\b(_checkpoint_wrapped_module|_orig_mod|_fsdp_wrapped_module)\.")


def _dequantize_entries(layer: QuantizedLayer, state_dict: Any, prefix: str, *_: object) -> None:
    """On the host, since the unquantized model may not fit where the quantized one is."""
    if f"{prefix}weight" in state_dict and not is_unquantized(state_dict[f"{prefix}weight"]):
        weight = layer.take_weight(state_dict, prefix).dequantize()
        weight = weight if isinstance(layer, nn.Linear) else weight.T.contiguous()
        state_dict[f"{prefix}weight"] = weight.cpu()


def _dequantized(given: Mapping[str, Any], layers: Mapping[str, QuantizedLayer]) -> dict[str, Any]:
    state_dict = dict(given)
    for name, layer in layers.items():
        for prefix in {f"{name}.", _WRAPPERS.sub("", f"{name}.")}:
            _dequantize_entries(layer, state_dict, prefix)
    parts = {f".{key}" for layer in layers.values() for key in layer.stored()} - {".weight"}
    if left := [key for key in state_dict if key.endswith(tuple(parts - {".scales", ".zeros"}))]:
        raise RuntimeError(
            f"save_pretrained: state_dict has the quantized {left[0]} under a name that no layer "
            "has; pass it under the model's own names, or pass none"
        )
    return state_dict


@contextmanager
def _dequantizing(layers: Mapping[str, QuantizedLayer]) -> Iterator[None]:
    with ExitStack() as hooks:
        for layer in set(layers.values()):
            if hasattr(layer.parts.codes, "placements"):
                raise RuntimeError("save_pretrained: a quantized weight is distributed")
            hooks.enter_context(layer.register_state_dict_post_hook(_dequantize_entries))  # type: ignore[no-untyped-call]
        yield


@contextmanager
def _quantization_config(config: Any, value: object) -> Iterator[None]:
    """transformers also looks for one in the text model's config."""
    owners = config, config.get_text_config(decoder=True)
    before = [vars(owner).pop("quantization_config", None) for owner in owners]
    if value is not None:
        config.quantization_config = value
    try:
        yield
    finally:
        vars(config).pop("quantization_config", None)
        for owner, old in zip(owners, before, strict=True):
            if old is not None:
                owner.quantization_config = old


def _fp8_config(model: Any, layers: Mapping[str, QuantizedLayer]) -> Any:
    """The config to save FP8 tensors under, if the model's own asks for them. Otherwise None."""
    given: Any = getattr(model.config, "quantization_config", None)
    config = given.to_dict() if hasattr(given, "to_dict") else given
    if not layers or not isinstance(config, Mapping) or config.get("quant_method") != "fp8":
        return None
    if not all(isinstance(layer, Float8InferenceLayer) for layer in layers.values()):
        return None
    activations = (layer.format.activations for layer in layers.values())
    rules = {x and (x.bound, x.power_of_two) for x in activations}
    power_of_two = rules == {(None, True)}
    if rules != {(None, power_of_two)}:  # One config must describe all, and it has no bound.
        return None
    if _transformers_reads(model, config, layers, power_of_two):
        return given
    return {"quant_method": "fp8", "scale_fmt": "ue8m0" if power_of_two else "float"} | MARK


def _transformers_reads(
    model: Any, config: Mapping[str, Any], layers: Mapping[str, QuantizedLayer], power_of_two: bool
) -> bool:
    """Whether its fine-grained FP8, under this config, expects just these layers, as they are."""
    scheme = read_config(config)
    is_plain = not (scheme.static_inputs or scheme.inverse_scales or scheme.weight_only)
    if MARK.items() <= config.items() or not (scheme.block_scales and is_plain):
        return False
    for layer in layers.values():
        is_ragged = layer.in_features % SCALE_BLOCK or layer.out_features % SCALE_BLOCK
        if is_ragged or layer.format.recipe != "block" or layer.parts.input_scale is not None:
            return False
    should_convert = resolve_name("transformers.quantizers.quantizers_utils:should_convert_module")
    skipped = config.get("modules_to_not_convert", config.get("ignored_layers"))
    head = model.get_output_embeddings()
    if skipped is None:
        skipped = [name for name, module in model.named_modules() if module is head]
    # It differs between releases whether these are quantized.
    unsure = list(getattr(model, "_keep_in_fp32_modules", None) or ())
    expected = {
        name
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or name.endswith(".experts"))
        and should_convert(name, skipped)
    }
    has_head = head is not None or "modules_to_not_convert" in config
    is_sure = has_head and all(should_convert(name, unsure) for name in layers)
    return is_sure and scheme.power_of_two_scales == power_of_two and expected == layers.keys()


def _quantized_layers(model: nn.Module) -> dict[str, QuantizedLayer]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: x for name, x in modules if isinstance(x, QuantizedLayer)}


def _was_ours(module: nn.Module) -> bool:
    """Whether its weight may have been quantized when the model's config was written."""
    return isinstance(module, Float8Layer) or vars(module).get(WHY_HIGH_PRECISION) == UNQUANTIZED


def save_transformer(save: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    layers = _quantized_layers(model)
    saves_adapters = getattr(model, "_hf_peft_config_loaded", False)
    if saves_adapters or not (layers or any(map(_was_ours, model.modules()))):
        return save(model, *args, **kwargs)
    call = inspect.signature(save).bind(model, *args, **kwargs)
    with ExitStack() as changes:
        config = None
        if getattr(model, "hf_quantizer", None) is None:  # Or the config describes its layers.
            config = _fp8_config(model, layers)
            changes.enter_context(_quantization_config(model.config, config))
        if config is not None:
            # Splitting or merging weights into the original checkpoint's would leave their scales.
            call.arguments["save_original_format"] = False
        elif (given := call.arguments.get("state_dict")) is None:
            changes.enter_context(_dequantizing(layers))
        else:
            call.arguments["state_dict"] = _dequantized(given, layers)
        return save(*call.args, **call.kwargs)


def save_converted(save: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """A class may build `Int4Linear`s itself, and they load only what they store."""
    layers = _quantized_layers(model).items() if isinstance(model, nn.Module) else ()
    with _dequantizing(
        {k: x for k, x in layers if x.cutlass_replaces or isinstance(x, Float8InferenceLayer)}
    ):
        return save(model, *args, **kwargs)
