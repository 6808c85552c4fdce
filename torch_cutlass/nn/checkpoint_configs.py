"""Reads a Hugging Face `quantization_config`, for what a checkpoint's tensors do not tell."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from ..catalog.narrow import SCALE_BLOCK
from .grouped_weights import BITS
from .int4_formats import GPTQ_FORMATS

Config = Mapping[str, Any]


class Scheme(NamedTuple):
    # "gptq", "awq" or "fp8".
    method: str
    layout: str = ""
    group_size: int | None = None
    # The weight is codes / scales.
    inverse_scales: bool = False
    # A row of activations has the scale min(amax, bound) / 448, and larger values saturate.
    activation_bound: float | None = None
    # Dynamic scales of activations are rounded up to powers of two.
    power_of_two_scales: bool = False
    # True: each layer has an input scale. False: none is used. None: it is used where there is one.
    static_inputs: bool | None = None
    # FP8 weights meet activations that are not quantized.
    weight_only: bool = False


def read_config(config: Any) -> Scheme:
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise TypeError(
            f"load_quantized: quantization_config is a {type(config).__name__}, but must be "
            "the dict of that name in the model's config.json"
        )
    method = _word(config, "quant_method", "method")
    if method not in _READERS:
        _refuse(f"quant_method {method!r}", ", ".join(_READERS))
    return _READERS[method](config)


def _gptq(config: Config) -> Scheme:
    layout = _word(config, "checkpoint_format", "format") or "gptq"
    layout = "marlin" if config.get("is_marlin_format") else layout
    if layout not in GPTQ_FORMATS:
        _refuse(f"GPTQ in the {layout!r} format", " and ".join(GPTQ_FORMATS))
    if (bits := config.get("bits", 4)) not in BITS:
        _refuse(f"{bits}-bit GPTQ", "4 and 8 bits")
    for feature in ("adapter", "rotation"):
        if config.get(feature):
            _refuse(f"GPTQ with {feature!r} set", "plain layers")
    return Scheme("gptq", layout, config.get("group_size"))


def _awq(config: Config) -> Scheme:
    layout = _word(config, "version", "checkpoint_format", "format") or "gemm"
    layout = "llm-awq" if _word(config, "backend") == "llm-awq" else layout
    if layout != "gemm":
        _refuse(f"AWQ's {layout!r} version", "gemm")
    if (bits := config.get("bits", config.get("w_bit", 4))) != 4:
        _refuse(f"{bits}-bit AWQ", "4 bits")
    return Scheme("awq", layout, config.get("group_size", config.get("q_group_size")))


def _fp8(config: Config) -> Scheme:
    _check_block(config.get("weight_block_size"))
    return Scheme("fp8")


def _compressed_tensors(config: Config) -> Scheme:
    if (layout := _word(config, "format")) not in ("float-quantized", "naive-quantized"):
        _refuse(f"compressed-tensors in the {layout!r} format", "FP8 weights and activations")
    if config.get("transform_config"):
        _refuse("compressed-tensors with a transform_config", "plain layers")
    for group in config.get("config_groups", {}).values():
        for role in ("weights", "input_activations"):
            values = group.get(role) or {"type": "unquantized"}
            if (values.get("type"), values.get("num_bits")) != ("float", 8):
                _refuse(f"compressed-tensors with {values.get('type')} {role}", "FP8")
        _check_block(group["weights"].get("block_structure"))
    return Scheme("fp8")


_READERS = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
}


def _check_block(block: Any) -> None:
    if block is not None and list(block) != [SCALE_BLOCK] * 2:
        _refuse(f"FP8 in blocks of {block}", str([SCALE_BLOCK] * 2))


def _word(config: Config, *keys: str) -> str | None:
    """The first of these settings that is there. Config objects hold enums, and files any case."""
    value = next((config[key] for key in keys if config.get(key)), None)
    return None if value is None else str(getattr(value, "value", value)).lower()


def _refuse(variant: str, supported: str) -> NoReturn:
    raise ValueError(f"load_quantized: {variant} is not supported, only {supported}")
