"""`convert` to FP8 on Hugging Face's mixtures of experts."""

import pickle
from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from tests.conversion.test_experts import build, experts_of, pin_routing, report_on
from tests.support.cases import Calls
from tests.support.compiling import compiled, interpreted
from tests.support.experts_cases import in_float8, routed
from tests.support.hf_models import batch_for, logits_and_gradients
from torch_cutlass import convert

RECIPES = {"fp8": "row", "fp8_block": "block"}


def small(name="mixtral"):
    return build(name, width=256 if name == "qwen3_moe" else 64).bfloat16()


def runs_in_float8(model):
    with Calls() as calls:
        logits_and_gradients(model, batch_for(model))
    assert calls.names.count("_grouped_scaled_sums") in (0, 2)
    return "_grouped_scaled_sums" in calls.names


@pytest.mark.parametrize("precision", RECIPES)
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_a_model_errs_as_it_does_with_the_recipe_in_pytorchs_ops(name, precision, device):
    model = small(name).to(device)
    model.model.layers[0].mlp.gate.register_forward_hook(pin_routing)
    inputs = batch_for(model, batch=4, length=50)
    exact = logits_and_gradients(deepcopy(model).double(), inputs)
    ours = convert(deepcopy(model), precision, exclude=["*.self_attn"])
    assert report_on(ours) == {"fp8": f"training, with {RECIPES[precision]} scales"}
    assert list(ours.state_dict()) == list(model.state_dict())

    def forward(tokens, ids, weights):
        return in_float8(ids, RECIPES[precision])(tokens, weights, *experts_of(model).parameters())

    experts_of(model).forward = forward
    results = (logits_and_gradients(x, inputs) for x in (ours, model))
    ours, theirs = ({k: (x[k].double() - exact[k]).norm() for k in exact} for x in results)
    assert [key for key in exact if not ours[key] <= 1.3 * theirs[key]] == []
    assert [key for key in exact if "experts" in key and ours[key] < 0.7 * theirs[key]] == []


def test_the_backend_runs_them_in_fp8_too():
    experts = experts_of(convert(small(), "fp8"))
    experts.hidden_size = 64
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
        (lambda: convert(small("gpt_oss"), "fp8"), "no clamps, biases or interleaved columns"),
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
