"""`convert` to FP8 on Hugging Face's mixtures of experts."""

import pickle
from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from tests.conversion.test_experts import build, experts_of, pin_routing, report_on
from tests.support.cases import Calls, wide
from tests.support.compiling import compiled, interpreted
from tests.support.emulator.gpu import EmulatedGpu
from tests.support.experts_cases import routed
from tests.support.float8_models import MOST_DRAWS, assert_errs_as_the_peer, peer_of
from tests.support.hf_models import batch_for, logits_and_gradients
from tests.support.plan_cases import SHIPPED
from torch_cutlass import convert, options

RECIPES = {"fp8": "row", "fp8_block": "block"}


def small(name="mixtral"):
    """As in gpt-oss itself, its last block of 128 is not whole."""
    return build(name, width={"qwen3_moe": 256, "gpt_oss": 144}.get(name, 64)).bfloat16()


def runs_in_float8(model):
    with Calls() as calls:
        logits_and_gradients(model, batch_for(model))
    assert calls.names.count("_grouped_scaled_sums") in (0, 2)
    return "_grouped_scaled_sums" in calls.names


@pytest.mark.parametrize("precision", RECIPES)
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_a_model_errs_as_it_does_with_the_recipe_in_pytorchs_ops(name, precision, device):
    model = small(name).to(device)
    mlp = model.model.layers[0].mlp
    (mlp.router if name == "gpt_oss" else mlp.gate).register_forward_hook(pin_routing)
    ours = convert(deepcopy(model), precision, exclude=["*.self_attn"])
    assert report_on(ours) == {"fp8": f"training, with {RECIPES[precision]} scales"}
    assert list(ours.state_dict()) == list(model.state_dict())
    peer = peer_of(model, ours, precision)
    sides = ours, peer, deepcopy(model).double()

    def results(inputs):
        return [{k: wide(x) for k, x in logits_and_gradients(y, inputs).items()} for y in sides]

    batches = (batch_for(model, batch=4, length=50) for _ in range(MOST_DRAWS))
    ratios = assert_errs_as_the_peer(map(results, batches))
    assert [key for key, ratio in ratios.items() if "experts" in key and ratio < 0.7] == []


@pytest.mark.parametrize("precision", RECIPES)
def test_each_input_of_clamped_experts_may_be_the_only_one_trained(precision, device):
    """A dropped choice passes no NaN."""
    experts = experts_of(convert(small("gpt_oss").to(device), precision))
    tokens, ids, weights = routed(experts, 20)
    ids[3], tokens[3], weights[3] = -1, torch.nan, torch.nan
    leaves = [tokens, weights, *experts.parameters()]

    def gradients(trained):
        for x in leaves:
            x.requires_grad_(any(x is y for y in trained))
        return torch.autograd.grad(experts(tokens, ids, weights).float().sin().sum(), trained)

    with options(batch_invariant=True):
        for leaf, expected in zip(leaves, gradients(leaves), strict=True):
            assert_close(gradients([leaf])[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("precision", RECIPES)
def test_the_plans_of_clamped_experts_give_the_references_values(precision, dtype, monkeypatch):
    experts = experts_of(convert(small("gpt_oss").to(dtype), precision))
    tokens, ids, weights = routed(experts, 70)
    leaves = [tokens.requires_grad_(), weights.requires_grad_(), *experts.parameters()]

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            out = experts(tokens, ids, weights)
        return out, *torch.autograd.grad(out.sum(), leaves)

    expected = step()
    with EmulatedGpu(monkeypatch, SHIPPED) as gpu:
        for result, value in zip(step(), expected, strict=True):
            assert (result - value).norm() <= 2**-8 * value.norm()
    assert sum("e4m3" in plan.kernel for plan in gpu.plans if plan.kernel) == 6


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_the_backend_runs_them_in_fp8_too(name):
    experts = experts_of(convert(small(name), "fp8"))
    experts.hidden_size = experts.config.hidden_size
    inputs = routed(experts, 20)
    with interpreted() as graphs:
        out = compiled(experts)(*inputs)
        grads = torch.autograd.grad(out.sum(), [*experts.parameters()])
    expected = experts(*inputs)
    expected = expected, torch.autograd.grad(expected.sum(), [*experts.parameters()])
    assert_close((out, grads), expected, rtol=0, atol=0)
    assert sum("_grouped_scaled_sums" in str(x.target) for x in graphs[1].nodes) == 2


def keep_in_fp32(model):
    model._keep_in_fp32_modules = ["experts.down_proj"]
    return convert(model, "fp8")


def own_gate(model):
    experts_of(model).act_fn = torch.nn.Softplus()
    return convert(model, "fp8")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: convert(small(), "fp8", exclude=["*.experts"]), "it is excluded"),
        (lambda: convert(convert(small(), "fp8"), "fp8", exclude=["*.mlp"]), "it is excluded"),
        (lambda: convert(convert(small(), "fp8", exclude=["*.mlp"]), "fp8"), "it is excluded"),
        (lambda: keep_in_fp32(small()), "its model keeps it in FP32"),
        (lambda: own_gate(small()), "only act(gate) * up"),
        (lambda: convert(build("mixtral"), "fp8"), "fewer than 64"),
        (lambda: convert(build("mixtral", 80), "fp8_block"), "160, is no positive multiple of 128"),
        (lambda: convert(convert(small(), "fp8"), "fp8_inference"), "no FP8 form for inference"),
    ],
)
def test_the_report_says_why_experts_keep_their_precision(make, reason):
    report = report_on(model := make())
    assert "fp8" not in report
    assert reason in report["kept"]
    with Calls() as calls:
        logits_and_gradients(model, batch_for(model))
    assert "_quantize_experts" not in calls.names


def test_later_calls_change_the_recipe_or_end_it():
    model = convert(convert(small(), "fp8"), "fp8_block")
    assert report_on(convert(model)) == {"fp8": "training, with block scales"}
    assert runs_in_float8(model)
    assert report_on(convert(model, exclude=["*.experts"])) == {"left": "it is excluded"}
    assert not runs_in_float8(model)


def test_a_hooked_activation_runs_and_is_reported():
    model = convert(small(), "fp8")
    with experts_of(model).act_fn.register_forward_hook(lambda *_: None):
        assert report_on(model).keys() == {"left", "kept"}
        assert not runs_in_float8(model)
    assert runs_in_float8(model)


def test_copies_stay_in_fp8():
    model = convert(small(), "fp8_block")
    inputs = batch_for(model)
    for copy in (deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert report_on(copy) == {"fp8": "training, with block scales"}
        assert_close(*(logits_and_gradients(x, inputs) for x in (copy, model)), rtol=0, atol=0)
