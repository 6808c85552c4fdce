"""GPTQ, AWQ and FP8 checkpoints: one layer's tensors, and whole models."""

from copy import deepcopy
from importlib.util import find_spec

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support import upstream_packers
from tests.support.cases import assert_exact, run_python, wide
from tests.support.hf_models import VOCABULARY, build
from tests.support.upstream_packers import SUPPORTED, saved
from torch_cutlass import convert, load_quantized, nn

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
FLOAT8 = {"type": "float", "num_bits": 8}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
TOKENS = torch.arange(12).view(2, 6) * 17 % VOCABULARY


def config_of(sample):
    if sample.packer.startswith("awq"):
        return AWQ | {"group_size": sample.group_size}
    layout = "gptq_v2" if sample.packer.endswith("v2") else "gptq"
    return GPTQ | {"bits": sample.bits, "group_size": sample.group_size, "format": layout}


def under(prefix, tensors):
    return {f"{prefix}.{key}": x for key, x in tensors.items()}


def assert_holds(layer, linear, dtype=torch.float16):
    """The rows of an identity matrix pick out every weight, exactly."""
    x = torch.eye(linear.in_features, dtype=dtype, device=layer.weight.device)
    assert_exact(layer(x).detach(), wide(linear.weight).T + wide(linear.bias))


@pytest.mark.skipif(
    not all(map(find_spec, upstream_packers.PROJECTS)),
    reason="see tests/support/upstream_packers.py",
)
def test_the_saved_samples_are_what_the_projects_pack(tmp_path):
    run_python("-m", "tests.support.upstream_packers", tmp_path / "fresh")
    fresh, kept = load_file(tmp_path / "fresh"), load_file(upstream_packers.SAVED)
    torch.testing.assert_close(fresh, kept, rtol=0, atol=0)


@pytest.mark.parametrize("name", SUPPORTED)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_layer_gets_the_weights_that_were_packed(name, dtype, device):
    sample = SUPPORTED[name]
    model = torch.nn.Sequential(torch.nn.Linear(sample.k, sample.n, device=device, dtype=dtype))
    (layer,) = load_quantized(model, under("0", saved(name)), config_of(sample))
    assert_holds(layer, sample.linear(), dtype)
    assert (layer.bits, layer.scales.dtype) == (sample.bits, dtype)
    assert (layer.zeros is None, layer.input_order is None) == (
        sample.symmetric,
        not sample.act_order,
    )


def test_one_layer_needs_only_its_tensors():
    assert_holds(nn.Int4Linear.from_awq(**saved("awq")), SUPPORTED["awq"].linear())
    name = "autogptq_short_last_group"
    assert_holds(nn.Int4Linear.from_gptq(**saved(name)), SUPPORTED[name].linear())
    tensors = saved("gptqmodel_v2") | {"g_idx": None}
    layer = nn.Int4Linear.from_gptq(**tensors, checkpoint_format="gptq_v2")
    assert_holds(layer, SUPPORTED["gptqmodel_v2"].linear())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("2_bits", {}, "2-bit weights are not supported"),
        ("3_bits", {}, "3-bit weights are not supported"),
        ("groups_of_16", {}, "group size 16 with 64 input features is not supported"),
        ("awq_gemv", {}, "GEMV and Marlin are not supported"),
        ("awq_groups_of_96", {}, "group_size is None, but must be the size that gives 2 groups"),
        ("awq", {"group_size": 64}, "group_size is 64, but must be the size that gives 4"),
        ("awq", {"bias": torch.zeros(3)}, r"bias has shape \(3,\)"),
        ("gptqmodel_v1", {"checkpoint_format": "marlin"}, "'marlin' format is not supported"),
        ("gptqmodel_v1", {"qweight": torch.zeros(8, 64).int()}, "Marlin and BitBLAS are not"),
        ("gptqmodel_v1", {"qweight": torch.zeros(32, 32).short()}, "qweight is torch.int16"),
        ("gptqmodel_v1", {"g_idx": torch.zeros(128).int()}, "uneven g_idx"),
        ("gptqmodel_v1", {"g_idx": (torch.arange(128) // 31).clamp(max=3)}, "uneven g_idx"),
        ("gptqmodel_v1", {"g_idx": torch.arange(384) % 4}, r"g_idx has shape \(384,\)"),
    ],
)
def test_other_tensors_are_refused_by_name(name, changes, message):
    read = nn.Int4Linear.from_awq if name.startswith("awq") else nn.Int4Linear.from_gptq
    with pytest.raises(ValueError, match=message):
        read(**saved(name) | changes)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"is_marlin_format": True}, "GPTQ in the 'marlin' format"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "GPTQ in the 'bitblas' format"),
        (AWQ | {"version": "gemv_fast"}, "AWQ's 'gemv_fast' version"),
        (AWQ | {"backend": "llm-awq"}, "AWQ's 'llm-awq' version"),
        (transformers.AwqConfig(version="gemv"), "AWQ's 'gemv' version"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"FP8 in blocks of \[1, 32\]"),
        (COMPRESSED | {"format": "pack-quantized"}, "the 'pack-quantized' format"),
        (COMPRESSED | {"config_groups": {"g": {"weights": FLOAT8}}}, "unquantized input_act"),
    ],
)
def test_other_configs_are_refused_by_name(config, message):
    with pytest.raises(ValueError, match=f"{message}.* is not supported, only"):
        load_quantized(torch.nn.Linear(1, 1), {}, config)


def gptq_llama():
    """A tied Llama whose `k_proj`s are quantized, and its checkpoint as AutoGPTQ writes it."""
    name = "autogptq_act_order"
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        **sizes, **heads, vocab_size=VOCABULARY, tie_word_embeddings=True
    )
    model = transformers.LlamaForCausalLM(config).half().eval()
    state = {key: x for key, x in model.state_dict().items() if key != "lm_head.weight"}
    for index, block in enumerate(model.model.layers):
        prefix = f"model.layers.{index}.self_attn"
        state.pop(f"{prefix}.k_proj.weight").copy_(SUPPORTED[name].linear().weight)
        state |= under(f"{prefix}.k_proj", saved(name) | {"bias": torch.zeros(32).half()})
        state[f"{prefix}.rotary_emb.inv_freq"] = torch.ones(16)
        assert block.self_attn.k_proj.bias is None
    return model, state


@pytest.mark.parametrize("on_meta", [False, True])
def test_a_whole_model_loads_with_its_ties(on_meta):
    reference, state = gptq_llama()
    model = type(reference)(reference.config).half().eval()
    if on_meta:
        model.to("meta").tie_weights()
        with pytest.raises(ValueError, match=r"rotary_emb\.inv_freq is on the meta device"):
            load_quantized(model, state, GPTQ)
        model.model.rotary_emb = reference.model.rotary_emb
    assert load_quantized(model, state, transformers.GPTQConfig(4, group_size=64)) is model
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.layers[1].self_attn.k_proj.bias is None
    torch.testing.assert_close(model(TOKENS).logits, reference(TOKENS).logits, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.norm.weight", None, "model.norm.weight is missing"),
        ("model.norm.weight", torch.ones(3), r"norm.weight has shape \(3,\), not \(128,\)"),
        ("model.norm.weight", torch.ones(128).to(torch.float8_e4m3fn), "norm.weight is FP8"),
        ("model.layers.0.mlp.act.scales", torch.ones(3), "act.scales has no place in the model"),
        ("model.layers.1.self_attn.k_proj.qzeros", None, r"1.self_attn.k_proj: gptq .*'qzeros'"),
    ],
)
def test_a_refused_checkpoint_leaves_the_model_as_it_was(key, value, message):
    model, state = gptq_llama()
    state = {name: torch.zeros_like(x) if "embed" in name else x for name, x in state.items()}
    state = {name: x for name, x in (state | {key: value}).items() if x is not None}
    before = deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        load_quantized(model, state, GPTQ)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_checkpoint_of_another_model_is_refused():
    model = torch.nn.Sequential(torch.nn.Linear(64, 32))
    with pytest.raises(ValueError, match=r"0: the weight is \(32, 128\) in state_dict"):
        load_quantized(model, under("0", saved("awq")), AWQ)
    with pytest.raises(ValueError, match="no quantized weight under the name of a linear layer"):
        load_quantized(model, under("model.0", saved("awq")), AWQ)


@pytest.mark.parametrize(
    ("name", "precision", "config"),
    [
        ("llama", "fp8_block_inference", transformers.FineGrainedFP8Config()),
        ("gpt2", "fp8_inference", {"quant_method": "fbgemm_fp8"}),
        (
            "llama",
            "fp8_inference",
            COMPRESSED | {"config_groups": {"g": {"weights": FLOAT8, "input_activations": FLOAT8}}},
        ),
    ],
)
def test_an_fp8_model_loads_even_into_fused_blocks(name, precision, config):
    source = convert(build(name, width=160, layers=1), precision)
    model = convert(build(name, width=160, layers=1), replace_all=True)
    load_quantized(model, source.state_dict(), config)
    expected = convert(source, replace_all=True)(TOKENS).logits
    assert torch.equal(model(TOKENS).logits, expected)


def test_a_model_that_is_quantized_already_is_refused():
    model, state = torch.nn.Sequential(torch.nn.Linear(128, 32)), under("0", saved("awq"))
    load_quantized(model, state, AWQ)
    with pytest.raises(ValueError, match="0 is quantized already; pass a model in high precision"):
        load_quantized(model, state, AWQ)


FP8 = torch.float8_e4m3fn


def loaded_layer(config, device="cpu", **tensors):
    n, k = tensors["weight"].shape
    model = torch.nn.Sequential(torch.nn.Linear(k, n, bias=False, device=device))
    return load_quantized(model, under("0", tensors), config)


def test_inverse_scales_divide_and_the_input_stays_wide(device):
    weight, x = 0.02 * torch.randn(64, 128), torch.randn(4, 128)
    scale = 448 / weight.abs().amax(1, keepdim=True)
    codes, config = (weight * scale).to(FP8), {"weight_scale_semantics": "inverse"}
    layer = loaded_layer(
        config | {"quant_method": "fp8"}, device, weight=codes, weight_scale_inv=scale
    )
    expected = wide(x) @ (wide(codes) / wide(scale)).T
    torch.testing.assert_close(layer(x.to(device)).cpu(), expected.float())


@pytest.mark.parametrize(
    "settings", [{"activation_scale_ub": 1200.0}, {}], ids=["given", "default"]
)
def test_inputs_saturate_at_their_bound(settings, device):
    x = torch.ones(2, 128, device=device)
    x[0, 0], x[1, 0] = 1e6, -1e6
    tensors = {"weight": torch.eye(128).to(FP8), "weight_scale": torch.ones(128, 1)}
    layer = loaded_layer({"quant_method": "fbgemm_fp8"} | settings, device, **tensors)
    layer.load_state_dict(layer.state_dict())
    torch.testing.assert_close(deepcopy(layer)(x), x.clamp(-1200, 1200), rtol=0.07, atol=0)


@pytest.mark.parametrize("one", [torch.ones(1, 2), torch.full((1, 2), 127, dtype=torch.uint8)])
def test_power_of_two_scales_pass_small_integers_exactly(one, device):
    x = (torch.arange(200.0, device=device) % 16) * torch.tensor(
        [[1], [2**-20], [0]], device=device
    )
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    layer = loaded_layer(config, device, weight=torch.eye(128, 200).to(FP8), weight_scale_inv=one)
    assert torch.equal(layer(x), x[:, :128])
    x[0, 199] = torch.inf
    assert layer(x)[0].isnan().all()


def test_the_activation_scheme_says_whether_an_input_scale_counts():
    tensors = {"weight": torch.eye(128).to(FP8), "weight_scale": torch.ones(())}
    dynamic, static = (
        {"quant_method": "fp8", "activation_scheme": x} for x in ("dynamic", "static")
    )
    assert loaded_layer(dynamic, **tensors, input_scale=torch.ones(()))[0].input_scale is None
    with pytest.raises(ValueError, match="static activations, but state_dict has no input_scale"):
        loaded_layer(static, **tensors)


def test_tensors_that_belie_the_config_are_refused():
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    with pytest.raises(ValueError, match="weight_block_size"):
        loaded_layer(config, weight=torch.eye(128).to(FP8), weight_scale_inv=torch.ones(128))
    config, inverse = transformers.FineGrainedFP8Config(), torch.full((1, 1), 448.0)
    with pytest.raises(ValueError, match="weight_scale_semantics"):
        loaded_layer(config, weight=(448 * torch.eye(128)).to(FP8), weight_scale_inv=inverse)
    tensors = under("0", {k: x for k, x in saved("autogptq_act_order").items() if k != "g_idx"})
    with pytest.raises(ValueError, match="g_idx"):
        load_quantized(torch.nn.Sequential(torch.nn.Linear(128, 32)), tensors, GPTQ)
