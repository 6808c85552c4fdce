"""What `save_pretrained` writes of a quantized model loads right without us, or not at all."""

import json
from copy import deepcopy

import pytest
import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoConfig, AutoModelForCausalLM

from tests.checkpoints.test_checkpoints import GPTQ, gptq_llama
from tests.support.hf_models import assert_near, build, logits_of, quantized
from torch_cutlass import convert, load_quantized, quantize

BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def assert_loads_with_its_weights(model, folder):
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    for key, value in loaded.named_parameters():
        owner, _, name = key.rpartition(".")
        assert torch.equal(value, getattr(model.get_submodule(owner), name)), key
    assert_near(logits_of(loaded), logits_of(model), 0.08)


def load_with_us(folder):
    config = AutoConfig.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(config).eval()
    return load_quantized(
        model, load_file(folder / "model.safetensors"), config.quantization_config
    )


@pytest.mark.parametrize(
    ("name", "precision"),
    [("llama", "fp8_inference"), ("llama", "int4"), ("gpt2", "fp8_block_inference")],
)
@pytest.mark.parametrize("passes_state", [False, True])
def test_it_saves_the_values_of_the_weights(name, precision, passes_state, tmp_path):
    model = quantized(build(name, 64, 1), precision)
    before = deepcopy(model.state_dict())
    model.save_pretrained(tmp_path, state_dict=model.state_dict() if passes_state else None)
    assert_loads_with_its_weights(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_state_dict_under_other_names_is_read_or_refused(tmp_path):
    model = convert(build("llama", 64, 1), "fp8_inference")
    block = model.model.layers[0]
    model.model.layers[0] = checkpoint_wrapper(block)
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    model.model.layers[0] = block
    assert_loads_with_its_weights(model, tmp_path)
    with pytest.raises(RuntimeError, match="quantized"):
        model.save_pretrained(tmp_path, state_dict=model.state_dict(prefix="module."))


def test_a_model_of_which_a_part_was_converted(tmp_path):
    model = build("llama", 64, 1)
    convert(model.model.layers[0].mlp, "fp8_inference")
    model.save_pretrained(tmp_path)
    assert_loads_with_its_weights(model, tmp_path)


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_loaded_checkpoint_drops_a_config_that_no_longer_fits(is_merged, tmp_path):
    model, state = gptq_llama()
    model.config.quantization_config = GPTQ
    load_quantized(model, state, GPTQ)
    for block in model.model.layers if is_merged else ():
        block.self_attn.k_proj.weight.data.mul_(2)
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert model.config.quantization_config == GPTQ
    assert_loads_with_its_weights(model, tmp_path)


def block_checkpoint():
    model = build("llama", 256, 1)
    state = model.state_dict()
    for key in [key for key in state if key.endswith("proj.weight")]:
        state[key], state[f"{key}_scale_inv"] = quantize(
            state[key], torch.float8_e4m3fn, (128, 128)
        )
    return load_quantized(model, state, BLOCKS)


def test_a_fine_grained_checkpoint_is_saved_as_it_came(tmp_path, monkeypatch):
    model = block_checkpoint()
    model.config.quantization_config = BLOCKS
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(load_with_us(tmp_path)), logits_of(model))
    dequantized = transformers.FineGrainedFP8Config(dequantize=True)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=dequantized)
    assert_near(logits_of(loaded), logits_of(model), 0.08)


@pytest.mark.parametrize(
    ("name", "precision", "exclude"),
    [
        ("llama", "fp8_inference", []),
        ("gpt2", "fp8_block_inference", []),
        ("llama", "fp8_block_inference", ["*.o_proj"]),
    ],
)
@pytest.mark.parametrize("config", [{"quant_method": "fp8"}, BLOCKS], ids=["plain", "blocks"])
def test_fp8_that_transformers_would_misread_is_refused_there(
    name, precision, exclude, config, tmp_path
):
    model = convert(build(name, 256, 1), precision, exclude=exclude)
    model.config.quantization_config = config
    model.save_pretrained(tmp_path)
    loaded = convert(load_with_us(tmp_path))
    assert torch.equal(logits_of(loaded), logits_of(model))
    loaded.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="load_quantized"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


class Published(torch.nn.Module, PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)


def test_the_hubs_mixin_saves_values_too(tmp_path):
    model = convert(Published(), "fp8_inference")
    model.save_pretrained(tmp_path)
    assert torch.equal(Published.from_pretrained(tmp_path).layer.weight, model.layer.weight)
