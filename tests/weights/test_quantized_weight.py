"""A quantized layer's `weight`, and the parents and libraries that reach for it."""

import pickle
from copy import deepcopy

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import torch_cutlass
from tests.support.cases import Calls, normal, wide
from tests.support.hf_models import assert_near, build, logits_of, quantized
from tests.support.upstream_packers import SUPPORTED, saved
from torch_cutlass import conversion_report, convert
from torch_cutlass.nn import Int4Linear, QuantizedWeight

BF16 = torch.bfloat16
PRECISIONS = ["fp8_inference", "fp8_block_inference", "int4"]
N, K = 144, 160


def layer_in(precision, device="cpu", dtype=BF16):
    """A quantized layer, and the weight that it was made from."""
    model = nn.Sequential(nn.Linear(K, N, device=device, dtype=dtype))
    original = model[0].weight.detach()
    return quantized(model, precision)[0], original


@pytest.mark.parametrize("precision", PRECISIONS)
def test_it_has_the_shape_dtype_and_values_of_the_weight(precision, device):
    layer, original = layer_in(precision, device)
    weight = layer.weight
    assert isinstance(weight, QuantizedWeight)
    assert (weight.shape, weight.dtype, weight.device) == (original.shape, BF16, original.device)
    assert_near(weight, original, 0.08 if precision == "int4" else 0.03)
    # The rows of an identity matrix pick out what the layer multiplies by.
    picked = layer(torch.eye(K, device=device, dtype=BF16) * 448) - layer.bias
    assert_near(picked.T / 448, weight, 2**-7)
    assert sum(x.nbytes for x in layer.buffers()) < 0.55 * original.nbytes


def test_act_order_is_undone():
    name = "autogptq_act_order"
    layer = Int4Linear.from_gptq(**saved(name))
    assert torch.equal(layer.weight, SUPPORTED[name].linear().weight.half())


READS = {
    "linear": lambda w, x: F.linear(x, w),
    "matmul": lambda w, x: x @ w.T,
    "einsum": lambda w, x: torch.einsum("nk,mk->mn", w, x),
    "ours": lambda w, x: torch_cutlass.linear(x, w),
    "slices": lambda w, x: w[3:9, ::2].t()[1],
    "chunks": lambda w, x: torch.cat(w.chunk(3)[::-1]),
    "reshape": lambda w, x: w.view(2, -1).permute(1, 0).reshape(-1),
    "embedding": lambda w, x: F.embedding(x[0, :4].abs().long(), w),
    "norm": lambda w, x: w.float().norm(dim=1),
    "data": lambda w, x: w.data.clone(),
    "bits": lambda w, x: w.view(torch.int16) + 0,
    "list": lambda w, x: torch.tensor(w[0].tolist()),
    "pickle": lambda w, x: pickle.loads(pickle.dumps(w)),
    "deepcopy": lambda w, x: deepcopy(w.T),
}


@pytest.mark.parametrize("precision", ["fp8_inference", "int4"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_any_op_reads_its_values(precision, mode, device):
    weight, x = layer_in(precision, device)[0].weight, normal(5, K, device=device)
    with mode():
        for name, read in READS.items():
            assert torch.equal(read(weight, x), read(weight.dequantize(), x)), name


class Attention(nn.Module):
    """Passes its projection's weight to F.linear, as vision models do that have no key bias."""

    def __init__(self):
        super().__init__()
        self.qkv, self.qkv_bias = nn.Linear(64, 192, bias=False), nn.Parameter(torch.zeros(192))

    def forward(self, x):
        projected = F.linear(x.to(self.qkv.weight.dtype), self.qkv.weight, self.qkv_bias)
        return F.scaled_dot_product_attention(*projected.chunk(3, -1))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_parent_multiplies_by_it(precision, device):
    plain, x = Attention().to(device), torch.randn(2, 8, 64, device=device, requires_grad=True)
    model = quantized(deepcopy(plain), precision)
    plain.qkv.weight.data = model.qkv.weight.dequantize()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    results = [
        (y := each(x), *torch.autograd.grad(y.sum(), x)) for each in (plain, model, compiled)
    ]
    torch.testing.assert_close(results[1:], results[:1] * 2)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), results[0][0])
    with torch.autocast(device, BF16):
        torch.testing.assert_close(model(x), plain(x))


def test_a_product_takes_the_dtype_of_parameters_that_were_cast_alone():
    layer, x = layer_in("fp8_inference", dtype=torch.float32)[0], normal(5, K)
    assert torch.equal(F.linear(x, layer.weight), F.linear(x, layer.weight.to(BF16)))


def test_a_conv1d_keeps_its_class_and_its_weights_shape():
    layer = Conv1D(64, 128)
    original, x = layer.weight.detach(), torch.randn(3, 128)
    convert(layer, "fp8_inference")
    assert isinstance(layer, Conv1D)
    assert_near(layer.weight, original, 0.03)
    assert layer.state_dict()["weight"].shape == (64, 128)
    layer.load_state_dict({"weight": 2 * original, "bias": layer.bias})
    assert_near(layer(x), 2 * x @ original, 0.05)


def test_t5_casts_to_its_dtype():
    config = transformers.T5Config(vocab_size=100, d_model=64, d_ff=128, num_layers=1, num_heads=2)
    model, tokens = transformers.T5EncoderModel(config).eval(), torch.arange(16).view(2, 8)
    expected = model(tokens).last_hidden_state
    block = model.encoder.block[0].layer[1].DenseReluDense
    block.wo = Int4Linear.from_linear(block.wo)
    assert_near(model(tokens).last_hidden_state, expected, 0.1)


WRITES = {
    "add": lambda layer: layer.weight.data.add_(1e-3),
    "augmented": lambda layer: setattr(layer.weight, "data", layer.weight.data.__iadd__(1e-3)),
    "view": lambda layer: layer.weight.T[2:5].zero_(),
    "item": lambda layer: layer.weight.__setitem__(3, 1.0),
    "out": lambda layer: torch.mul(layer.weight, 1.001, out=layer.weight),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 1.001),
    "init": lambda layer: nn.init.eye_(layer.weight),
    "data": lambda layer: setattr(layer.weight, "data", layer.weight.data[:, :].flip(0)),
    "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(2 * layer.weight)),
}


@pytest.mark.parametrize("precision", ["fp8_inference", "int4"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@torch.no_grad()
def test_a_write_is_kept_exactly(precision, write):
    layer, x = layer_in(precision, dtype=torch.float32)[0], torch.randn(5, K)
    plain, earlier = nn.Linear(K, N), layer.weight.data
    plain.load_state_dict({"weight": earlier, "bias": layer.bias})
    earlier_plain = plain.weight.data
    for each in (layer, plain):
        write(each)
    assert torch.equal(earlier, earlier_plain)
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(layer(x), plain(x))
    assert "written to" in str(conversion_report(layer))
    assert isinstance(convert(layer, "fp8_inference").weight, QuantizedWeight)


def _held_through_casts(layer):
    weight = layer.weight
    weight.data = weight.data.bfloat16()
    layer.bfloat16().load_state_dict(layer.state_dict())
    weight.data[0] = 1
    weight.data = weight.data + 1
    weight.data.mul_(2)


def _swapped_and_restored(layer):
    old = layer.weight.data
    layer.weight.data = torch.zeros(N, K)
    layer.weight.data = old


def _as_olora_does(layer):
    weight = layer.weight
    weight.data -= 0.5
    layer.weight.data = weight


@pytest.mark.parametrize("steps", [_held_through_casts, _swapped_and_restored, _as_olora_does])
@torch.no_grad()
def test_a_weight_that_is_kept_at_hand_acts_as_a_parameter(steps):
    layer, plain = layer_in("fp8_inference", dtype=torch.float32)[0], nn.Linear(K, N)
    plain.weight.data = layer.weight.data
    for each in (layer, plain):
        steps(each)
    torch.testing.assert_close(layer.weight, plain.weight, rtol=2**-6, atol=0)


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        self.layer.weight.data *= 0.5
        return self.layer(x)


def test_compiled_code_cannot_drop_a_write():
    torch.compiler.reset()
    model = torch.compile(convert(Masking(), "fp8_inference"), backend="eager")
    with pytest.raises(RuntimeError, match="cannot be written to in compiled code"):
        model(torch.randn(3, 64))


@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
def test_a_widened_layer_loads_what_it_stored_before(kind):
    layer = convert(kind(64, 64), "fp8_inference")
    state, weight = deepcopy(layer.state_dict()), layer.weight.clone()
    layer.weight.mul_(2)
    layer.load_state_dict(state)
    assert torch.equal(layer.weight, weight)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_its_own_values_load_back(precision):
    layer = layer_in(precision)[0]
    before = deepcopy(layer.state_dict())
    layer.load_state_dict({"weight": layer.weight.clone(), "bias": layer.bias})
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_two_layers_can_swap_their_weights():
    a, b = (layer_in("fp8_inference")[0] for _ in "ab")
    expected = [b.weight.clone(), a.weight.clone()]
    a.weight.data, b.weight.data = b.weight.data, (old := a.weight.data)
    assert all(map(torch.equal, (a.weight, b.weight, old), (*expected, expected[1])))
    assert type(a.weight) is type(b.weight) is QuantizedWeight


def test_layers_that_share_a_weight_keep_it():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight = model[0].weight
    assert convert(model, "fp8_inference")[0].weight is model[1].weight


def _cast_all_data(layer):
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(torch.float32)


CASTS = {
    "module": lambda layer: layer.float(),
    "type": lambda layer: layer.type(torch.float32),
    "data": _cast_all_data,
    "weight's data": lambda layer: setattr(layer.weight, "data", layer.weight.data.float()),
    "assignment": lambda layer: setattr(layer, "weight", layer.weight.float()),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_a_cast_leaves_it_quantized(precision, cast):
    layer, x = layer_in(precision)[0], normal(5, K)
    expected = layer(x)
    cast(layer)
    layer.weight.copy_(layer.weight.clone())
    assert (type(layer.weight), layer.weight.dtype) == (QuantizedWeight, torch.float32)
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda layer: layer.weight.requires_grad_(), "no gradient"),
        (lambda layer: nn.Parameter(layer.weight), "no gradient"),
        (lambda layer: layer.weight.data_ptr(), "dequantize"),
        (lambda layer: layer.weight.t_(), "cannot change its shape"),
        (lambda layer: setattr(layer, "weight", layer.state_dict()["weight"]), "load_state_dict"),
        (
            lambda layer: torch.func.functional_call(layer, {"weight": normal(N, K)}, normal(K)),
            "Parameter",
        ),
        (lambda layer: accelerate.cpu_offload(layer, "cpu").weight.mul_(2), "offloaded"),
    ],
)
def test_what_it_cannot_do_is_refused(misuse, message):
    layer, x = layer_in("fp8_inference")[0], normal(5, K)
    expected = layer(x)
    with pytest.raises((RuntimeError, TypeError), match=message):
        misuse(layer)
    assert torch.equal(layer(x), expected)


def test_a_refused_state_dict_leaves_the_weight():
    layer, x = layer_in("fp8_inference")[0], normal(5, K)
    expected, other = layer(x), layer_in("fp8_block_inference")[0].state_dict()
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer.load_state_dict(other | {"weight": other["weight"][1:]})
    assert torch.equal(layer(x), expected)


def test_zero_points_are_never_dropped():
    state = layer_in("int4")[0].state_dict()
    layer = Int4Linear(K, N, group_size=32, zero_points=False)
    with pytest.raises(RuntimeError, match="zeros has no place"):
        layer.load_state_dict(state, strict=False)


@pytest.mark.parametrize("precision", ["fp8_inference", "int4"])
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_offloading_gives_the_same_results(precision, offload_buffers, device):
    # Offloading hooks q and k, which ends their fusion with RoPE, and so moves its rounding.
    model = quantized(build("llama", 64, 1).to(device), precision, skip_fusions=["rope"])
    expected = logits_of(model)
    accelerate.cpu_offload(model.cpu(), device, offload_buffers=offload_buffers)
    with torch.no_grad():
        assert torch.equal(model(torch.arange(16).view(2, 8)).logits, expected.cpu())


def lora(name, **settings):
    targets = {"llama": ["q_proj", "down_proj"], "gpt2": ["c_attn", "c_proj"]}[name]
    return peft.LoraConfig(target_modules=targets, fan_in_fan_out=name == "gpt2", **settings)


MODELS = [("llama", "fp8_inference"), ("llama", "int4"), ("gpt2", "fp8_block_inference")]


@pytest.mark.parametrize(("name", "precision"), MODELS)
def test_a_new_dora_adapter_changes_nothing(name, precision):
    model = quantized(build(name, 64, 1), precision)
    expected = logits_of(model)
    assert_near(logits_of(peft.get_peft_model(model, lora(name, use_dora=True))), expected, 1e-5)


@pytest.mark.parametrize(("name", "precision"), MODELS)
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["lora", "dora"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_an_adapter_loses_none_of_it(name, precision, settings, safe_merge):
    model, plain = quantized(build(name, 64, 1), precision), build(name, 64, 1)
    for key, weight in plain.named_parameters():
        owner, _, attribute = key.rpartition(".")
        weight.data = getattr(model.get_submodule(owner), attribute).clone()
    merged = []
    for each in (model, plain):
        torch.manual_seed(1)
        adapted = peft.get_peft_model(each, lora(name, init_lora_weights=False, **settings))
        merged.append(adapted.merge_and_unload(safe_merge=safe_merge))
    for key, weight in merged[1].named_parameters():
        owner, _, attribute = key.rpartition(".")
        torch.testing.assert_close(
            wide(getattr(merged[0].get_submodule(owner), attribute)), wide(weight)
        )


def test_an_adapter_loads_onto_quantized_layers(tmp_path):
    model = build("llama", 128, 1)
    adapted = peft.get_peft_model(deepcopy(model), lora("llama", init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    convert(model, "fp8_inference").load_adapter(str(tmp_path))
    with Calls() as calls:
        assert_near(logits_of(model), logits_of(adapted), 0.08)
    assert calls.names.count("scaled_gemm") == 7


@pytest.mark.parametrize("precision", ["fp8_inference", "int4"])
def test_a_module_that_peft_saves_is_trained_and_saved_wide(precision, tmp_path):
    model = build("llama", 128, 1)
    config = lora("llama", modules_to_save=["o_proj"])
    adapted = peft.get_peft_model(quantized(deepcopy(model), precision), config)
    [weight] = [x for k, x in adapted.named_parameters() if "o_proj" in k and x.requires_grad]
    weight.data.mul_(-3)
    adapted.save_pretrained(tmp_path)
    for base in (deepcopy(model), quantized(model, precision)):
        loaded = peft.PeftModel.from_pretrained(base, tmp_path)
        assert_near(logits_of(loaded), logits_of(adapted), 0.2)


def test_a_quantized_head_can_be_resized():
    model = build("llama", 64, 1)
    model.lm_head = Int4Linear.from_linear(model.lm_head, group_size=32)
    expected = logits_of(model)
    model.resize_token_embeddings(300, mean_resizing=False)
    assert_near(logits_of(model)[..., : expected.shape[-1]], expected, 0.01)


@pytest.mark.parametrize("precision", ["fp8", "fp8_block", *PRECISIONS])
def test_a_hook_on_the_result_outlives_a_residual_added_in_place(precision, device):
    """FSDP2 sets such hooks. They are lost if the result is a view."""
    model = quantized(nn.Sequential(nn.Linear(64, 64, device=device)), precision)
    x, fired = torch.randn(2, 8, 64, device=device, requires_grad=True), []
    out = model(x)
    out.register_hook(fired.append)
    out += x
    out.sum().backward()
    assert len(fired) == 1
