"""The keys that each writer puts in a `quantization_config`, and the values that we can load.

A table maps a key to `ANY`, or to its allowed values. Words are in lower case, and null is always
allowed, since writers save it for a feature that is off.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from ..catalog.quantized import SCALE_BLOCK
from ..weights.integer import BITS

Config = Mapping[str, Any]
Table = dict[str, tuple[Any, ...] | None]

# The key changes nothing at inference, or its reader checks it.
ANY = None
_OFF: tuple[object, ...] = (False, {}, [])
_BLOCK = [SCALE_BLOCK] * 2
_E4M3 = ("e4m3", "float8_e4m3", "float8_e4m3fn", "fp8")
_FLOATS = tuple(f"{x}{y}" for x in ("", "torch.") for y in ("float32", "float16", "bfloat16"))


def _any(names: str) -> Table:
    return dict.fromkeys(names.split(), ANY)


# The tensors themselves tell which layers are quantized.
_LAYER_LISTS = _any("""
    modules_to_not_convert modules_to_convert ignored_layers ignore lm_head quant_block_list
    modules_in_block_to_quantize block_name_to_quantize to_quant_block_names
""")
# How the values were found. GPTQModel keeps `meta` for what has no bearing on inference.
_CALIBRATION = _any("""
    meta dataset tokenizer batch_size pad_token_id model_seqlen damp_percent damp_auto_increment
    true_sequential static_groups act_group_aware mse cache_block_outputs
    module_name_preceding_first_block model_name_or_path model_file_base_name
    provider autoround_version amp iters lr minmax_lr nsamples seqlen train_bs scale_dtype
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps
    low_gpu_mem_usage model_free
""")
# How another library is to run the same tensors.
_RUNTIME = _any("""
    backend use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length
    do_fuse fuse_max_seq_len modules_to_fuse dequantize run_compressed use_optimized_inference
""")
# Our cache is not quantized, so it has no use for these.
_KV_CACHE = _any("kv_cache_scheme kv_cache_quant_algo static_kv_dtype static_kv_granularity")
_SHARED = _any("quant_method method") | _LAYER_LISTS | _CALIBRATION | _RUNTIME | _KV_CACHE
_SHARED |= {"adapter": _OFF, "rotation": _OFF, "activation": _OFF}

# Zero points and the order along K come from the tensors. AutoRound's `act_` keys apply only
# below 16 bits.
_INT_LAYER = _any("""
    group_size sym zero_point desc_act act_group_size act_sym act_dynamic act_data_type
""") | {"pack_dtype": ("int32", "torch.int32"), "data_type": ("int",), "act_bits": (16, 32)}
_INT = _SHARED | _INT_LAYER | _any("bits dynamic checkpoint_format format version")
GPTQ = _INT | {"is_marlin_format": ANY, "awq_gemm_checkpoint": _OFF}
AWQ = _INT | _any("w_bit q_group_size")

# What GPTQModel's `dynamic` may set for some layers.
_OVERRIDE = _CALIBRATION | _any("gptaq foem hessian fallback smooth smoother") | {"adapter": _OFF}
GPTQ_OVERRIDE = _OVERRIDE | _INT_LAYER | {"bits": BITS}
AWQ_OVERRIDE = _OVERRIDE | _INT_LAYER | {"bits": (4,)}

# The scales' shapes tell whether they are for a tensor, a row or a block.
_FP8_LAYER: Table = {
    **dict.fromkeys(("fmt", "format", "checkpoint_format"), _E4M3),
    **_any("desc_act pack_dtype"),
    "bits": (8,),
    "sym": (True,),
    "group_size": (-1, 0, _BLOCK),
    "weight_block_size": (_BLOCK,),
    "weight_scale_method": ("tensor", "row", "block"),
    "weight_scale_semantics": ("inverse",),
}
FP8_OVERRIDE = _OVERRIDE | _FP8_LAYER
FP8: Table = {
    **_SHARED,
    **_FP8_LAYER,
    **_any("dynamic extra_config weight_per_tensor act_per_tensor act_dynamic"),
    "weight_block_size": ANY,
    "activation_scheme": ("dynamic", "static"),
    "scale_fmt": ("float", "float32", "ue8m0"),
    "expert_dtype": ("fp8",),
    "data_type": ("fp", "fp8"),
    "act_data_type": ("fp", "fp8"),
    "act_bits": (8,),
    "act_sym": (True,),
    "act_group_size": (-1, 0, SCALE_BLOCK),
}
FBGEMM = _SHARED | _any("activation_scale_ub")

COMPRESSED_FORMATS = ("float-quantized", "naive-quantized")
COMPRESSED: Table = {
    **_SHARED,
    **_any("format config_groups sparsity_config"),
    **_any("version quantization_status global_compression_ratio"),
    "transform_config": _OFF,
    "moe_sparsity_config": _OFF,
}
# Pruned weights that are stored with their zeros.
SPARSITY = _any("targets ignore global_sparsity sparsity_structure registry_requires_subclass")
SPARSITY |= {"format": ("dense",)}
CONFIG_GROUP: Table = {
    **_any("targets weights input_activations"),
    "format": COMPRESSED_FORMATS,
    "output_activations": _OFF,
}
_ARGUMENTS: Table = {
    **_any("type num_bits observer observer_kwargs zp_dtype"),
    "symmetric": (True,),
    "scale_dtype": _FLOATS,
    "sub_block_structure": _OFF,
    # These two leave the columns in their order.
    "actorder": (False, "weight", "static"),
}
WEIGHTS: Table = {
    **_ARGUMENTS,
    "strategy": ("tensor", "channel", "block"),
    "block_structure": (_BLOCK,),
    "group_size": (-1,),
    "dynamic": (False,),
}
# Dynamic scales are found for each token, which is finer than one for the tensor.
ROW_INPUTS: Table = {
    **_ARGUMENTS,
    "strategy": ("tensor", "token"),
    "block_structure": _OFF,
    "group_size": (-1,),
    "dynamic": (False, True),
}
BLOCK_INPUTS: Table = {
    **ROW_INPUTS,
    "strategy": ("tensor", "token", "group"),
    "group_size": (-1, SCALE_BLOCK),
}


def check(config: Any, table: Table, path: str = "") -> None:
    """Refuses what `table` does not allow. `path` leads to `config` in the whole."""
    for key, value in mapping(config, path).items():
        name = f"{path}.{key}" if path else key
        if value is None:
            continue
        if key not in table:
            raise ValueError(
                f"load_quantized: quantization_config has the unknown setting {name!r}, which may "
                "change what the tensors mean. If you know that it does not, pass the config as a "
                "dict without it; otherwise load the checkpoint with the library that wrote it"
            )
        if (allowed := table[key]) is not None and plain(value) not in allowed:
            supported = "null" if allowed is _OFF else " or ".join(map(repr, allowed))
            refuse(f"{name} = {plain(value)!r:.80}", supported)


def mapping(value: Any, path: str) -> Config:
    if value is not None and not isinstance(value, Mapping):
        refuse(f"{path} = {value!r:.80}", "a dict of settings")
    return value or {}


def plain(value: Any) -> Any:
    """Config objects hold enums, dtypes and tuples, and files hold words in any case."""
    value = getattr(value, "value", value)
    if isinstance(value, tuple):
        return list(value)
    is_word = not (value is None or isinstance(value, int | float | list | Mapping))
    return str(value).lower() if is_word else value


def refuse(variant: str, supported: str) -> NoReturn:
    raise ValueError(
        f"load_quantized: {variant} is not supported, only {supported}. Load this checkpoint with "
        "the library that wrote it, or quantize the original model with torch_cutlass.convert"
    )
