"""Checkpoints from the real tools give their logits, and layers obey their configs' settings."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from torch_cutlass import load_quantized

FOLDER = Path(__file__).parent / "written"
FP8 = torch.float8_e4m3fn
# bf16 costs about 0.01, and FP8 activations about 0.05.
BOUNDS = {
    "ct_fp8_block_qwen3": 0.08,
    "gptqmodel_awq_llama": 0.02,
    "gptqmodel_fp8_llama": 0.02,
    "gptqmodel_int4_llama": 0.02,
    "hf_fbgemm_fp8_llama": 0.08,
    "hf_fp8_ue8m0_llama": 0.08,
}


def parts(name):
    config = transformers.AutoConfig.from_pretrained(FOLDER / name)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return model, load_file(FOLDER / name / "model.safetensors"), config.quantization_config


@pytest.mark.parametrize("name", BOUNDS)
def test_a_checkpoint_gives_its_logits(name, device):
    model = load_quantized(*parts(name)).to(device)
    expected = load_file(FOLDER / name / "expected.safetensors", device)
    logits = model(expected["input_ids"]).logits
    assert (logits - expected["logits"]).norm() < BOUNDS[name] * expected["logits"].norm()


def test_a_config_object_that_has_lost_the_scales_meaning_is_refused():
    model, state, config = parts("gptqmodel_fp8_llama")
    with pytest.raises(ValueError, match="weight_block_size"):
        load_quantized(model, state, transformers.FineGrainedFP8Config.from_dict(config))


def test_act_order_needs_its_order():
    model, state, config = parts("gptqmodel_int4_llama")
    state = {key: x for key, x in state.items() if not key.endswith("g_idx")}
    with pytest.raises(ValueError, match="g_idx"):
        load_quantized(model, state, config)


def identity(device, config, **scales):
    state = {"0.weight": torch.eye(128).to(FP8)} | {f"0.{key}": x for key, x in scales.items()}
    model = torch.nn.Sequential(torch.nn.Linear(128, 128, False, device, torch.bfloat16))
    return load_quantized(model, state, {"quant_method": "fp8"} | config)


def row(device, values):
    return values[None].to(device, torch.bfloat16)


@pytest.mark.parametrize(("method", "shape"), [("tensor", ()), ("row", (128,)), ("block", (1, 1))])
def test_gptqmodels_scales_divide_and_its_inputs_are_not_rounded(method, shape, device):
    config = {"weight_scale_semantics": "inverse", "weight_scale_method": method}
    layer = identity(device, config, weight_scale_inv=torch.full(shape, 4.0))
    x = row(device, torch.arange(128))
    assert torch.equal(layer(x), x / 4)


def test_inputs_saturate_at_the_bound_and_spare_their_row(device):
    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 448.0}
    layer = identity(device, config, weight_scale=torch.ones(128, 1))
    x = row(device, torch.tensor([1e8, -1e8, *[1] * 126]))
    assert torch.equal(layer(x), x.clamp(-448, 448))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu], ids=str)
def test_scales_that_are_powers_of_two_pass_small_integers(dtype, device):
    config = {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    layer = identity(device, config, weight_scale_inv=torch.full((1, 1), 2.0).to(dtype))
    x = row(device, torch.arange(128) % 16)
    assert torch.equal(layer(x), 2 * x)


@pytest.mark.parametrize(("scheme", "result"), [("static", 448), (None, 448), ("dynamic", 896)])
def test_an_input_scale_applies_unless_the_scheme_is_dynamic(scheme, result, device):
    scales = {"weight_scale": torch.ones(()), "input_scale": torch.ones(())}
    layer = identity(device, {"activation_scheme": scheme}, **scales)
    assert (layer(row(device, torch.full((128,), 896))) == result).all()


def test_a_static_scheme_needs_its_scales():
    with pytest.raises(ValueError, match="input_scale"):
        identity("cpu", {"activation_scheme": "static"}, weight_scale=torch.ones(()))
