"""Each setting of a `quantization_config` is obeyed, harmless, or refused by name."""

import json
import re
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers

from torch_cutlass.checkpoints.configs import Scheme, read_config

WRITTEN = json.loads((Path(__file__).parent / "written/configs.json").read_text())
WRITTEN = {name: entry["quantization_config"] for name, entry in WRITTEN.items()}

DYNAMIC = Scheme("fp8", static_inputs=False)
BLOCKED = DYNAMIC._replace(block_scales=True)
STATIC = Scheme("fp8", static_inputs=True)
INVERSE = DYNAMIC._replace(inverse_scales=True, weight_only=True)
BOUNDED = DYNAMIC._replace(activation_bound=1200.0)
INT4 = Scheme("gptq", "gptq", 128)
GEMM = Scheme("awq", "gemm", 128)
# The others are formats that we do not read.
SCHEMES = {
    **{name: DYNAMIC for name in WRITTEN if re.match("ct0?_fp8_(dyn|block)", name)},
    "gptqmodel_awq_llama": GEMM,
    "gptqmodel_fp8_llama": INVERSE,
    "gptqmodel_int4_llama": INT4._replace(needs_order=True),
    "gptqmodel_int4_qwen3_moe": INT4,
    "gptqmodel_int4_ragged_qwen2": INT4,
    "hf_fbgemm_fp8_llama": BOUNDED,
    "hf_fp8_qwen3": BLOCKED,
    "hf_fp8_qwen3_moe": BLOCKED,
    "hf_fp8_ue8m0_llama": BLOCKED._replace(power_of_two_scales=True),
}

GPTQ, AWQ = WRITTEN["gptqmodel_int4_qwen3_moe"], WRITTEN["gptqmodel_awq_llama"]
FP8, FBGEMM = WRITTEN["hf_fp8_qwen3"], WRITTEN["hf_fbgemm_fp8_llama"]
GPTQMODEL_FP8 = WRITTEN["gptqmodel_fp8_llama"]
ROWS, BLOCKS = WRITTEN["ct0_fp8_dynamic_gpt_neox"], WRITTEN["ct_fp8_block_qwen3"]
GROUP = "config_groups.group_0"
WEIGHTS, INPUTS = f"{GROUP}.weights", f"{GROUP}.input_activations"


def changed(config, path, value):
    config = inner = deepcopy(config)
    *parents, key = path.split(".")
    for parent in parents:
        inner = inner.setdefault(parent, {})
    inner[key] = value
    return config


def having(keys, **settings):
    """For keys whose values do not matter."""
    return dict.fromkeys(keys.split(), 1) | settings


@pytest.mark.parametrize("name", WRITTEN)
def test_what_the_tools_write_today(name):
    if name in SCHEMES:
        assert read_config(WRITTEN[name]) == SCHEMES[name]
    else:
        with pytest.raises(ValueError, match=r"(format|quant_method).* is not supported, only"):
            read_config(WRITTEN[name])


PLAIN_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
PLAIN_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
AUTO_ROUND = having(
    "amp autoround_version batch_size train_bs enable_minmax_tuning enable_norm_bias_tuning iters "
    "enable_quanted_input gradient_accumulate_steps low_gpu_mem_usage lr minmax_lr nsamples seqlen "
    "quant_block_list to_quant_block_names act_group_size act_sym act_dynamic act_data_type",
    data_type="int",
    scale_dtype="torch.float16",
    act_bits=16,
    super_bits=None,
)
STATIC_TENSORS = {
    "type": "float",
    "num_bits": 8,
    "strategy": "tensor",
    "dynamic": False,
    "symmetric": True,
    "observer": "minmax",
    "observer_kwargs": {},
    "group_size": None,
    "block_structure": None,
}
STATIC_GROUP = {"weights": STATIC_TENSORS, "input_activations": STATIC_TENSORS}
DEEPSEEK = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
DEEPSEEK |= {"weight_block_size": [128, 128]}
OTHER_WRITERS = {
    "AutoGPTQ": (
        PLAIN_GPTQ
        | having("damp_percent true_sequential model_name_or_path model_file_base_name")
        | {"static_groups": False, "is_marlin_format": False},
        INT4,
    ),
    "GPTQ in transformers 4": (
        PLAIN_GPTQ
        | having(
            "batch_size block_name_to_quantize cache_block_outputs dataset disable_exllama backend "
            "exllama_config max_input_length model_seqlen module_name_preceding_first_block "
            "modules_in_block_to_quantize pad_token_id tokenizer use_cuda_fp16 use_exllama"
        ),
        INT4,
    ),
    "AWQ in transformers 4": (
        PLAIN_AWQ
        | having("do_fuse exllama_config fuse_max_seq_len modules_to_fuse modules_to_not_convert")
        | {"backend": "autoawq", "version": "gemm"},
        GEMM,
    ),
    "AutoAWQ": ({"quant_method": "awq", "w_bit": 4, "q_group_size": 128, "version": "GEMM"}, GEMM),
    "AutoRound's GPTQ": (PLAIN_GPTQ | AUTO_ROUND | {"provider": "auto-round"}, INT4),
    "AutoRound's AWQ": (PLAIN_AWQ | AUTO_ROUND, GEMM),
    "AutoRound's FP8": (
        DEEPSEEK
        | {"bits": 8, "data_type": "fp", "group_size": (128, 128), "sym": True, "act_bits": 8}
        | {"act_data_type": "fp", "act_group_size": 128, "act_dynamic": True, "act_sym": True}
        | {"extra_config": {"lm_head": {"bits": 16, "data_type": "float"}}},
        BLOCKED,
    ),
    "AutoFP8": (
        having("ignored_layers kv_cache_scheme", quant_method="fp8", activation_scheme="static"),
        STATIC,
    ),
    "DeepSeek": (DEEPSEEK, BLOCKED),
    "Qwen": (DEEPSEEK | {"weight_per_tensor": False, "act_per_tensor": False}, BLOCKED),
    "Mistral": (FP8 | {"activation_scheme": "static", "weight_block_size": None}, STATIC),
    "compressed-tensors 0.4": (
        {"quant_method": "compressed-tensors", "format": "naive-quantized"}
        | {"quantization_status": "frozen", "global_compression_ratio": 1.2, "ignore": ["lm_head"]}
        | {"config_groups": {"group_0": STATIC_GROUP}, "kv_cache_scheme": STATIC_TENSORS},
        STATIC,
    ),
    "GPTQConfig": (transformers.GPTQConfig(4), INT4),
    "AwqConfig": (transformers.AwqConfig(), GEMM),
    "FineGrainedFP8Config": (transformers.FineGrainedFP8Config(), BLOCKED),
    "FbgemmFp8Config": (transformers.FbgemmFp8Config(), BOUNDED),
}


@pytest.mark.parametrize("writer", OTHER_WRITERS)
def test_what_other_tools_and_versions_write(writer):
    config, scheme = OTHER_WRITERS[writer]
    assert read_config(config) == scheme


@pytest.mark.parametrize(
    ("config", "path", "value", "scheme"),
    [
        (GPTQ, "meta.anything", "a note", INT4),
        (GPTQ, "a_feature_that_is_off", None, INT4),
        (GPTQ, "dynamic", {"-:.*gate": {}, "+:.*down": {"bits": 8, "group_size": 128}}, INT4),
        (GPTQ | {"static_groups": True}, "desc_act", True, INT4),
        (AWQ, "dynamic.+:down.group_size", 64, GEMM._replace(group_size=None)),
        (FP8, "activation_scheme", None, BLOCKED._replace(static_inputs=None)),
        (FP8, "activation_scheme", "STATIC", BLOCKED._replace(static_inputs=True)),
        (FP8, "weight_scale_semantics", "inverse", BLOCKED._replace(inverse_scales=True)),
        (GPTQMODEL_FP8, "weight_scale_semantics", None, INVERSE),
        (GPTQMODEL_FP8, "dynamic.+:down.weight_scale_method", "tensor", INVERSE),
        (FBGEMM, "activation_scale_ub", 30, BOUNDED._replace(activation_bound=30.0)),
        (FBGEMM, "activation_scale_ub", None, DYNAMIC),
        ({}, "quant_method", "fbgemm_fp8", BOUNDED),
        (ROWS, "config_groups.group_1", STATIC_GROUP, Scheme("fp8")),
        (ROWS, "sparsity_config", {"format": "dense", "sparsity_structure": "2:4"}, DYNAMIC),
        (ROWS, f"{WEIGHTS}.actorder", "static", DYNAMIC),
        (ROWS, f"{WEIGHTS}.scale_dtype", torch.bfloat16, DYNAMIC),
    ],
)
def test_a_setting_is_obeyed(config, path, value, scheme):
    assert read_config(changed(config, path, value)) == scheme


@pytest.mark.parametrize(
    ("config", "path", "value"),
    [
        (GPTQ, "activation", {"mode": "w4a_nvfp4"}),
        (GPTQ, "rotation", "hadamard"),
        (GPTQ, "adapter", {"rank": 8}),
        (GPTQ, "pack_dtype", "int16"),
        (GPTQ, "awq_gemm_checkpoint", True),
        (GPTQ, "act_bits", 8),
        (GPTQ, "data_type", "mx_fp"),
        (GPTQ, "group_size", "128"),
        (GPTQ, "dynamic", True),
        (GPTQ, "dynamic.+:down.bits", 3),
        (AWQ, "rotation", "random"),
        (AWQ, "dynamic.+:down.bits", 8),
        (FP8, "activation_scheme", "none"),
        (FP8, "scale_fmt", "e4m3"),
        (FP8, "fmt", "e5m2"),
        (FP8, "expert_dtype", "fp4"),
        (FP8, "weight_block_size", [64, 64]),
        (FP8, "extra_config.down", {"bits": 4}),
        (GPTQMODEL_FP8, "weight_scale_semantics", "log2"),
        (GPTQMODEL_FP8, "format", "float8_e4m3fnuz"),
        (GPTQMODEL_FP8, "dynamic.+:down.weight_block_size", [128, 256]),
        (FBGEMM, "activation_scale_ub", 0),
        (FBGEMM, "activation_scale_ub", float("nan")),
        (FBGEMM, "activation_scale_ub", "1200"),
        (ROWS, "transform_config", {"config_groups": {}}),
        (ROWS, "sparsity_config.format", "sparse-24-bitmask"),
        (ROWS, "moe_sparsity_config", {"method": "novice"}),
        (ROWS, GROUP, ["Linear"]),
        (ROWS, f"{GROUP}.output_activations", STATIC_TENSORS),
        (ROWS, f"{WEIGHTS}.symmetric", False),
        (ROWS, f"{WEIGHTS}.strategy", "group"),
        (ROWS, f"{WEIGHTS}.actorder", "group"),
        (ROWS, f"{WEIGHTS}.scale_dtype", "torch.uint8"),
        (ROWS, f"{INPUTS}.symmetric", False),
        (ROWS, f"{INPUTS}.strategy", "group"),
        (ROWS, f"{INPUTS}.dynamic", "local"),
        (BLOCKS, f"{WEIGHTS}.block_structure", [128, 64]),
        (BLOCKS, f"{INPUTS}.group_size", 32),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_value_is_refused_by_its_name(config, path, value):
    with pytest.raises(ValueError, match=f"{re.escape(path)}.* is not supported.* that wrote it"):
        read_config(changed(config, path, value))


@pytest.mark.parametrize(
    ("config", "parent"),
    [
        *((config, "") for config in (GPTQ, AWQ, FP8, FBGEMM, ROWS)),
        *((config, "dynamic.+:down.") for config in (GPTQ, AWQ, GPTQMODEL_FP8)),
        *((ROWS, f"{parent}.") for parent in ("sparsity_config", GROUP, WEIGHTS, INPUTS)),
    ],
)
def test_an_unknown_key_is_refused_at_any_depth(config, parent):
    path = f"{parent}weight_permutation"
    with pytest.raises(ValueError, match=f"unknown setting '{re.escape(path)}'.* without it"):
        read_config(changed(config, path, "interleaved"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GPTQ | {"format": "gptq_v2"}, "checkpoint_format = 'gptq' and format = 'gptq_v2'"),
        (AWQ | {"q_group_size": 64}, "group_size = 128 and q_group_size = 64"),
        (changed(AWQ, "dynamic.+:down.group_size", 96), r"group_size .* over \[96, 128\]"),
        (changed(FP8, "dynamic.+:down.weight_scale_semantics", "inverse"), "for some layers"),
    ],
)
def test_settings_that_disagree_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        read_config(config)
