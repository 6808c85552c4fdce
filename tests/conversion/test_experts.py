"""`convert` on Hugging Face's mixtures of experts."""

import pickle
from copy import deepcopy

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.integrations import moe
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from tests.support.cases import Calls
from tests.support.experts_cases import layer
from tests.support.hf_models import (
    VOCABULARY,
    assert_as_accurate_as,
    batch_for,
    converted_copy,
    logits_and_gradients,
)
from torch_cutlass import conversion_report, convert

EXPERTS, TOP_K = 4, 2
NAMES = ["mixtral", "qwen3_moe", "gpt_oss"]


def build(name, width=16, layers=1, implementation="eager"):
    sizes = {
        "mixtral": {"num_local_experts": EXPERTS, "intermediate_size": 2 * width},
        "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": width // 2},
        "gpt_oss": {"num_local_experts": EXPERTS, "intermediate_size": width, "head_dim": 8},
    }
    config = transformers.AutoConfig.for_model(
        name,
        **sizes[name],
        num_experts_per_tok=TOP_K,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        vocab_size=VOCABULARY,
        initializer_range=width**-0.5,  # By default the experts would add next to nothing.
        use_cache=False,
    )
    auto = transformers.AutoModelForCausalLM
    model = auto.from_config(config, experts_implementation=implementation).eval()
    for path, parameter in model.named_parameters():
        if path.endswith("_proj_bias"):  # Large enough for some products to pass gpt-oss's limit.
            torch.nn.init.normal_(parameter, std=5 if "gate" in path else 1)
    return model


def experts_of(model):
    return model.model.layers[0].mlp.experts


def report_on(model, name="model.layers.0.mlp.experts"):
    return {x.outcome: x.detail for x in conversion_report(model).entries if x.name == name}


def assert_alike(ours, model, runs_ours=True):
    """In FP64, but for the parts that these models keep in FP32."""
    inputs = batch_for(model)
    with Calls() as calls:
        actual = logits_and_gradients(ours, inputs)
    assert_close(actual, logits_and_gradients(model, inputs), rtol=1e-5, atol=1e-6)
    assert any(name.endswith("_gate_grad") for name in calls.names) == runs_ours


@pytest.mark.parametrize("name", NAMES)
def test_logits_and_gradients_match(name):
    model = build(name, layers=2).double()
    ours = converted_copy(model)
    assert_alike(ours, model)
    assert report_on(ours) == {"replaced": type(experts_of(model)).__name__}
    ours.train().gradient_checkpointing_enable()
    assert_alike(ours, model)


def pin_routing(router, _inputs, outputs):
    """Rounding can flip a router's choice, which would swamp the error that is being measured."""
    logits, weights, _ = outputs
    draws = torch.rand(logits.shape, generator=torch.Generator().manual_seed(0))
    ids = draws.topk(TOP_K).indices.to(logits.device)
    return logits, logits.float().softmax(-1).gather(1, ids).to(weights.dtype), ids


@pytest.mark.parametrize("name", NAMES)
def test_in_bf16_a_model_is_as_accurate_as_pytorch(name, device):
    model = build(name, width=128).bfloat16()
    block = model.model.layers[0].mlp
    (block.router if name == "gpt_oss" else block.gate).register_forward_hook(pin_routing)
    inputs = batch_for(model, batch=4, length=50)
    exact = logits_and_gradients(deepcopy(model).double(), inputs)
    ours = convert(deepcopy(model), replace_all=device == "cpu").to(device)
    assert "replaced" in report_on(ours)
    actual = logits_and_gradients(ours, inputs)
    assert_as_accurate_as(actual, logits_and_gradients(model.to(device), inputs), exact)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_by_default_the_cpu_gives_pytorchs_own_bits(implementation):
    model = build("mixtral", implementation=implementation)
    ours, inputs = convert(deepcopy(model)), batch_for(model)
    assert_close(*(logits_and_gradients(x, inputs) for x in (ours, model)), rtol=0, atol=0)
    assert list(report_on(ours)) == ["left"]


def test_under_autocast_the_result_keeps_the_tokens_dtype():
    experts = experts_of(converted_copy(build("mixtral")))
    x, ids, weights = torch.randn(6, 16), torch.randint(EXPERTS, (6, TOP_K)), torch.rand(6, TOP_K)
    with torch.autocast("cpu", torch.bfloat16):
        out = experts(hidden_states=x, top_k_index=ids, top_k_weights=weights)
    assert_close(out, experts.bfloat16()(x.bfloat16(), ids, weights).float(), rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_converted_model_compiles_whole(name):
    model = build(name).double()
    torch.compiler.reset()
    compiled = torch.compile(converted_copy(model), backend="aot_eager", fullgraph=True)
    inputs = batch_for(model)
    results = (logits_and_gradients(x, inputs) for x in (compiled, model))
    assert_close(*results, rtol=1e-5, atol=1e-6)


def test_parameters_hooks_and_keys_stay_and_copies_are_converted():
    model = build("mixtral").double()
    original, experts, seen = deepcopy(model), experts_of(model), []
    parameters = [*model.parameters()]
    with experts.register_forward_hook(lambda module, *_: seen.append(module)):
        assert_alike(convert(convert(model), replace_all=True), original)
    assert seen == [experts]
    assert isinstance(experts, MixtralExperts)
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert [*model.state_dict()] == [*original.state_dict()]
    twins = deepcopy(model), pickle.loads(pickle.dumps(model))
    experts.down_proj.detach().zero_()
    for twin in twins:
        assert_alike(twin, original)


@pytest.mark.parametrize("name", NAMES)
def test_checkpoints_save_and_load(name, tmp_path):
    model = build(name).double()
    model.save_pretrained(tmp_path / "plain")
    converted_copy(model).save_pretrained(tmp_path / "ours")
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "ours" / file).read_bytes() == (tmp_path / "plain" / file).read_bytes()
    loaded = type(model).from_pretrained(tmp_path / "ours", dtype=torch.float64)
    assert_alike(convert(loaded, replace_all=True), model)


class Doubled(MixtralExperts):
    def forward(self, *inputs):
        return 2 * super().forward(*inputs)


class Clamped(MixtralExperts):
    def _apply_gate(self, products):
        return super()._apply_gate(products.clamp(max=1))


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("__class__", Doubled, "it has a forward of its own"),
        ("__class__", Clamped, "it has a gate of its own"),
        ("has_post_expert_norm", True, "it declares has_post_expert_norm=True"),
        (
            "has_bias",
            True,
            "its weights are not in gate_up_proj, down_proj, gate_up_proj_bias and down_proj_bias",
        ),
    ],
)
def test_experts_that_differ_from_ours_are_left(attribute, value, reason):
    model = build("mixtral").double()
    setattr(experts_of(model), attribute, value)
    ours = converted_copy(model)
    assert report_on(ours) == {"left": reason}
    assert_alike(ours, model, runs_ours=False)


def test_a_name_and_attributes_prove_nothing():
    lookalike = type("MixtralExperts", (torch.nn.Module,), {"forward": lambda self, x, *_: x})()
    vars(lookalike).update(vars(experts_of(build("mixtral"))))
    assert type(convert(lookalike, replace_all=True)).__mro__[1] is torch.nn.Module


def test_a_later_change_is_followed(monkeypatch):
    model = build("mixtral").double()
    ours = converted_copy(model)
    for each in (model, ours):
        experts_of(each).act_fn = torch.nn.GELU()
    assert_alike(ours, model, runs_ours=False)
    assert_alike(convert(ours, replace_all=True), model)
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "mine", lambda self, x, *_: -x)
    ours.set_experts_implementation("mine")
    x = torch.randn(3, 16).double()
    assert_close(experts_of(ours)(x, torch.zeros(3, 1).long(), torch.ones(3, 1)), -x)


def test_a_precision_leaves_experts_and_their_routers_alone():
    model = build("qwen3_moe")
    block = deepcopy(model.model.layers[0].mlp)
    convert(model, "fp8_inference", replace_all=True)
    x = torch.randn(1, 6, 16)
    assert_close(model.model.layers[0].mlp(x), block(x))
    assert report_on(model).keys() == {"replaced", "kept"}


@pytest.mark.parametrize("is_stacked", [True, False])
def test_a_linear_router_keeps_its_precision(is_stacked):
    listed = torch.nn.ModuleList(torch.nn.Identity() for _ in range(64))
    children = {"gate": torch.nn.Linear(128, 64), "shared": torch.nn.Linear(128, 128)}
    block = torch.nn.ModuleDict({**children, "experts": layer(64) if is_stacked else listed})
    convert(block, "fp8")
    assert report_on(block, "gate")["kept"] == "in high precision, as it may be a router"
    assert conversion_report(block).names("fp8") == ["shared"]
