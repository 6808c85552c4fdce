"""Reads a Hugging Face `quantization_config`, for what a checkpoint's tensors do not tell."""

from collections.abc import Mapping
from math import inf
from typing import Any, NamedTuple

from ..catalog.quantized import SCALE_BLOCK
from ..weights.integer import BITS
from . import settings as known
from .gptq_awq import GPTQ_FORMATS
from .settings import Config, Table, check, mapping, plain, refuse

# What transformers takes where the key is missing.
_FBGEMM_BOUND = 1200.0
# Added to the config of an FP8 folder that only we can read. transformers and vLLM refuse a scheme
# that they do not know, and show it in their message.
MARK = {"activation_scheme": "for torch_cutlass.load_quantized"}


class Scheme(NamedTuple):
    # "gptq", "awq" or "fp8".
    method: str
    layout: str = ""
    # None leaves it to each layer's tensors.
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
    # Groups are not runs along K, so a layer cannot be read without its `g_idx`.
    needs_order: bool = False
    # `weight_scale_inv` has one value for each block of 128 x 128.
    block_scales: bool = False


def read_config(config: Any) -> Scheme:
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise TypeError(
            f"load_quantized: quantization_config is a {type(config).__name__}, but must be "
            "the dict of that name in the model's config.json"
        )
    if MARK.items() <= config.items():
        config = {key: value for key, value in config.items() if key not in MARK}
    _, method = _setting(config, "quant_method", "method")
    if not isinstance(method, str) or method not in _READERS:
        refuse(f"quant_method {method!r}", ", ".join(_READERS))
    return _READERS[method](config)


def _gptq(config: Config) -> Scheme:
    key, layout = _setting(config, "checkpoint_format", "format", "version", default="gptq")
    if config.get("is_marlin_format"):
        key, layout = "is_marlin_format", "marlin"
    if layout not in GPTQ_FORMATS:
        refuse(f"GPTQ in the {layout!r} format ({key})", " and ".join(GPTQ_FORMATS))
    _, bits = _setting(config, "bits", default=4)
    if bits not in BITS:
        refuse(f"{bits}-bit GPTQ (bits)", "4 and 8 bits")
    check(config, known.GPTQ)
    group_size = _group_size(config, known.GPTQ_OVERRIDE)
    reordered = bool(config.get("desc_act")) and not config.get("static_groups")
    return Scheme("gptq", layout, group_size, needs_order=reordered and group_size != -1)


def _awq(config: Config) -> Scheme:
    key, layout = _setting(config, "version", "checkpoint_format", "format", default="gemm")
    if plain(config.get("backend")) == "llm-awq":
        key, layout = "backend", "llm-awq"
    if layout != "gemm":
        refuse(f"AWQ's {layout!r} version ({key})", "gemm")
    key, bits = _setting(config, "bits", "w_bit", default=4)
    if bits != 4:
        refuse(f"{bits}-bit AWQ ({key})", "4 bits")
    check(config, known.AWQ)
    return Scheme("awq", layout, _group_size(config, known.AWQ_OVERRIDE))


def _group_size(config: Config, table: Table) -> int | None:
    size: int | None = _setting(config, "group_size", "q_group_size")[1]
    overrides = [x.get("group_size") for x in _overrides(config, table)]
    sizes = [x for x in (size, *overrides) if x is not None]
    for each in sizes:
        if not isinstance(each, int):
            refuse(f"group_size = {each!r}", "an integer")
    if all(x == size for x in sizes):
        return size
    # A layer's shapes tell one power of two from another, but not 64 from 96 with K = 128.
    if any(x.bit_count() != 1 for x in sizes):
        refuse(f"a group_size that dynamic varies over {sorted(set(sizes))}", "powers of two")
    return None


def _overrides(config: Config, table: Table) -> list[Config]:
    """GPTQModel's settings for the layers that match a pattern. "-:" leaves them unquantized."""
    found = []
    for pattern, override in mapping(config.get("dynamic"), "dynamic").items():
        if override and not pattern.startswith("-:"):
            check(override, table, f"dynamic.{pattern}")
            found.append(override)
    return found


def _fp8(config: Config) -> Scheme:
    if (block := plain(config.get("weight_block_size"))) not in (None, [SCALE_BLOCK] * 2):
        refuse(f"FP8 in blocks of {block} (weight_block_size)", str([SCALE_BLOCK] * 2))
    check(config, known.FP8)
    overrides = _overrides(config, known.FP8_OVERRIDE)
    # AutoRound lists the layers that differ from the rest.
    for name, layer in mapping(config.get("extra_config"), "extra_config").items():
        if mapping(layer, f"extra_config.{name}").get("bits") not in (16, 32):
            refuse(f"extra_config.{name} = {layer}", "layers that are left in 16 or 32 bits")
    activations = plain(config.get("activation_scheme"))
    # Only GPTQModel has these keys. Its scales always divide, and it multiplies in high precision.
    inverse = any(config.get(key) for key in ("weight_scale_semantics", "weight_scale_method"))
    if not inverse and any(x.get("weight_scale_semantics") for x in overrides):
        refuse("a weight_scale_semantics for some layers (dynamic)", "one for all")
    if inverse and activations is None:
        return Scheme("fp8", inverse_scales=True, static_inputs=False, weight_only=True)
    return Scheme(
        "fp8",
        inverse_scales=inverse,
        power_of_two_scales=plain(config.get("scale_fmt")) == "ue8m0",
        static_inputs=None if activations is None else activations == "static",
        block_scales=block is not None and not overrides,
    )


def _fbgemm(config: Config) -> Scheme:
    check(config, known.FBGEMM)
    bound = config.get("activation_scale_ub", _FBGEMM_BOUND)
    if bound in (None, inf):
        return Scheme("fp8", static_inputs=False)
    if not (isinstance(bound, int | float) and bound > 0):
        refuse(f"activation_scale_ub = {bound!r}", "a positive number")
    return Scheme("fp8", activation_bound=float(bound), static_inputs=False)


def _compressed_tensors(config: Config) -> Scheme:
    if (layout := plain(config.get("format"))) not in known.COMPRESSED_FORMATS:
        refuse(f"compressed-tensors in the {layout!r} format", "FP8 weights and activations")
    check(config, known.COMPRESSED)
    check(config.get("sparsity_config"), known.SPARSITY, "sparsity_config")
    groups = mapping(config.get("config_groups"), "config_groups")
    static = {_has_static_inputs(x, f"config_groups.{name}") for name, x in groups.items()}
    return Scheme("fp8", static_inputs=static.pop() if len(static) == 1 else None)


def _has_static_inputs(group: Any, path: str) -> bool | None:
    """Checks one of compressed-tensors' groups of layers."""
    check(group, known.CONFIG_GROUP, path)
    weights, inputs = (_float8_arguments(group, x, path) for x in ("weights", "input_activations"))
    check(weights, known.WEIGHTS, f"{path}.weights")
    table = known.BLOCK_INPUTS if weights.get("block_structure") else known.ROW_INPUTS
    check(inputs, table, f"{path}.input_activations")
    return None if inputs.get("dynamic") is None else not inputs["dynamic"]


def _float8_arguments(group: Any, role: str, path: str) -> Config:
    arguments = mapping(mapping(group, path).get(role), f"{path}.{role}")
    kind, bits = plain(arguments.get("type")), arguments.get("num_bits")
    if (kind, bits) != ("float", 8):
        found = f"{role} of type {kind} and num_bits {bits}" if arguments else f"unquantized {role}"
        refuse(f"compressed-tensors with {found} ({path})", "FP8")
    return arguments


_READERS = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "compressed-tensors": _compressed_tensors,
}


def _setting(config: Config, *keys: str, default: Any = None) -> tuple[str, Any]:
    """The key and value of a setting with several names. Readers differ on which name wins."""
    found = [(key, plain(config[key])) for key in keys if config.get(key) is not None]
    if any(value != found[0][1] for _, value in found):
        settings = " and ".join(f"{key} = {value!r}" for key, value in found)
        raise ValueError(
            f"load_quantized: quantization_config has {settings}, which name one setting; pass "
            "the config as a dict with only the one that is true of the checkpoint"
        )
    return found[0] if found else (keys[0], default)
