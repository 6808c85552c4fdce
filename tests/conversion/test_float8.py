"""`convert` with a precision."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import torch_cutlass
from tests.support.cases import Calls, wide
from tests.support.hf_models import batch_for, build, logits_and_gradients
from torch_cutlass import conversion_report, convert
from torch_cutlass.nn import Float8InferenceLinear, Float8Linear

TRAINING = ["fp8", "fp8_block"]
INFERENCE = ["fp8_inference", "fp8_block_inference"]


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))


def kept(model):
    entries = conversion_report(model).entries
    return {x.name: x.detail.partition(", as ")[2] for x in entries if x.outcome == "kept"}


def fp8_products(model, *args, **kwargs):
    with Calls() as calls:
        model(*args, **kwargs)
    return calls.names.count("scaled_gemm")


@pytest.mark.parametrize("precision", TRAINING)
@pytest.mark.parametrize(("name", "layers"), [("gpt2", 4), ("llama", 7)])
def test_a_model_trains_its_own_parameters_in_fp8(name, layers, precision, device):
    model = build(name, width=128, layers=1)
    inputs = batch_for(model, length=24)
    exact = logits_and_gradients(deepcopy(model).double(), inputs)
    before = model.to(device).state_dict(keep_vars=True)
    assert convert(model, precision) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in before)
    assert len(conversion_report(model).names("fp8")) == layers
    assert list(kept(model)) == ["lm_head"]
    for key, value in logits_and_gradients(model, inputs).items():
        assert (wide(value) - exact[key]).norm() < 0.15 * exact[key].norm(), key


@pytest.mark.parametrize("precision", TRAINING)
def test_a_conv1d_gives_what_a_linear_layer_does(precision, device):
    conv, linear = Conv1D(144, 272).to(device), nn.Linear(272, 144, device=device)
    linear.load_state_dict({"weight": conv.weight.T, "bias": conv.bias})
    x, results = torch.randn(160, 272, device=device, requires_grad=True), []
    for layer in (convert(conv, precision), convert(linear, precision)):
        out = layer(x)
        results.append([out, *torch.autograd.grad(out, [x, layer.weight], x[:, :144].detach())])
        with torch.no_grad():
            assert torch.equal(layer(x), out)
    assert results[0][2].is_contiguous()
    results[0][2] = results[0][2].T
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(("training", "inference"), [*zip(TRAINING, INFERENCE, strict=True)])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@torch.no_grad()
def test_the_inference_form_gives_the_training_forms_bits(name, training, inference, device):
    model = build(name, width=128, layers=1).to(device, torch.bfloat16)
    tokens = batch_for(model)[0].to(device)
    with torch.device("meta"):
        new = convert(type(model)(model.config).bfloat16().eval(), inference)
    unfused = partial(convert, skip_fusions=["gate", "activation", "residual"])
    expected = unfused(model, training)(tokens).logits
    assert torch.equal(unfused(model, inference)(tokens).logits, expected)
    assert model.dtype == torch.bfloat16
    new.load_state_dict(model.state_dict(), assign=True)
    assert conversion_report(new).names("fp8") == conversion_report(model).names("fp8")


@pytest.mark.parametrize("precision", TRAINING + INFERENCE)
def test_layers_keep_their_identity_and_hooks_and_can_be_copied(precision, tmp_path):
    model, x, seen = mlp(), torch.randn(3, 64), []
    layer = model[0]
    with layer.register_forward_hook(lambda *_: seen.append(1)):
        expected = convert(model, precision)(x)
    assert (model[0], seen) == (layer, [1])
    assert isinstance(layer, Float8Linear if precision in TRAINING else Float8InferenceLinear)
    assert f"recipe='{'block' if 'block' in precision else 'row'}'" in repr(layer)
    torch.save(model, tmp_path / "model")
    torch.compiler.reset()
    copies = [
        deepcopy(model),
        torch.load(tmp_path / "model", weights_only=False),
        torch.compile(model, backend="eager", fullgraph=True),
    ]
    assert all(torch.equal(copy(x), expected) for copy in copies)


@pytest.mark.parametrize("precision", ["fp8", "fp8_inference"])
@pytest.mark.parametrize(
    ("make", "first"), [(mlp, "0"), (lambda: torch_cutlass.nn.MLP(64, 128), "up_*")]
)
def test_no_fusion_bypasses_an_fp8_layer(precision, make, first):
    model, x = convert(make(), replace_all=True), torch.randn(3, 64)
    assert fp8_products(convert(deepcopy(model), precision, exclude=[first]), x) == 1
    assert fp8_products(convert(model, precision, replace_all=True), x) == 2
    assert fp8_products(convert(model, replace_all=True), x) == 2
    is_fused = precision == "fp8" and make is mlp
    assert conversion_report(model).names("fused") == ["forward"] * is_fused
    assert not kept(model)


@pytest.mark.parametrize("precision", ["fp8", "fp8_inference"])
@torch.no_grad()
def test_pytorchs_encoder_calls_its_fp8_layers(precision):
    block = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    model, x = convert(nn.TransformerEncoder(block, 1).eval(), precision), torch.randn(1, 3, 64)
    outputs = []
    model.layers[0].linear2.forward = lambda x: outputs.append(x) or x
    model(x, src_key_padding_mask=torch.tensor([[False, False, True]]))
    assert [x.shape for x in outputs] == [(1, 3, 64)]


def test_the_report_says_why_a_layer_stays_in_high_precision():
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(256, 64),
            "tied": nn.Linear(64, 256),
            "body": nn.Linear(64, 256),
            "router": nn.Linear(64, 16),
            "odd": nn.Linear(64, 72),
            "exact": nn.Linear(64, 64).double(),
            "fused": torch_cutlass.nn.Linear(64, 64, activation="relu"),
            "mine": nn.Linear(64, 64),
            "last": nn.Linear(64, 256),
        }
    )
    model.tied.weight = model.table.weight
    assert kept(convert(model, "fp8", exclude=["m*"])) == {
        "tied": "its weight is tied to an embedding",
        "router": "it has fewer than 64 input or output features",
        "odd": "its sizes are not multiples of 16",
        "exact": "its weight is torch.float64",
        "fused": "it has a fused activation",
        "mine": "it is excluded",
        "last": "it is the output head",
    }
    assert "fp8         1  body: training, with row scales" in str(conversion_report(model))
    convert(model, "fp8_block", replace_all=True)
    assert conversion_report(model).names("fp8") == ["body", "router", "odd"]
    assert model.body.recipe == "block"


def test_t5_keeps_the_layer_whose_dtype_it_casts_to():
    config = transformers.T5Config(vocab_size=64, d_model=64, d_ff=64, num_layers=1, num_heads=1)
    model, tokens = transformers.T5EncoderModel(config).eval(), torch.arange(6)[None]
    expected = model(tokens).last_hidden_state
    actual = convert(model, "fp8_inference")(tokens).last_hidden_state
    assert list(kept(model).values()) == ["its model keeps it in FP32"]
    assert (actual - expected).norm() < 0.1 * expected.norm()
