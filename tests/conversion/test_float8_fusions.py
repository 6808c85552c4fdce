"""Models that train in FP8 keep the fusions of their blocks."""

from copy import deepcopy

import peft
import pytest
import torch

from tests.support.cases import Calls
from tests.support.compiling import calls, compiled, interpreted
from tests.support.hf_models import assert_near, batch_for, build, logits_and_gradients
from torch_cutlass import conversion_report, convert
from torch_cutlass.catalog.fusions import FUSIONS

each_precision = pytest.mark.parametrize("precision", ["fp8", "fp8_block"])
each_model = pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])


def pair(model, precision):
    """Fused, and layer by layer."""
    skipped = [], FUSIONS
    return [convert(deepcopy(model), precision, replace_all=True, skip_fusions=x) for x in skipped]


def assert_as_near(ours, unfused, exact):
    for key in exact:
        errors = [(each[key].double().cpu() - exact[key]).norm() for each in (ours, unfused)]
        assert errors[0] <= 1.3 * errors[1] + 2**-8 * exact[key].norm(), key


@each_precision
@each_model
def test_a_layer_is_four_products_each_way(name, precision, device):
    model = build(name, width=128, layers=1).bfloat16()
    inputs = batch_for(model, batch=8, length=16)
    exact = logits_and_gradients(deepcopy(model).double(), inputs)
    ours, unfused = pair(model.to(device), precision)
    with Calls() as seen:
        results = logits_and_gradients(ours, inputs)
    others = len(conversion_report(ours).names("fp8")) - {"llama": 7, "gpt2": 4, "bert": 6}[name]
    assert seen.names.count("scaled_gemm") == 3 * (4 + others)
    assert_as_near(results, logits_and_gradients(unfused, inputs), exact)


@each_precision
def test_the_backend_merges_q_k_and_v(precision, device):
    model = build("llama", width=128, layers=1).to(device, torch.bfloat16)
    inputs, (ours, _) = batch_for(model, batch=8, length=16), pair(model, precision)
    with interpreted() as graphs:
        results = logits_and_gradients(compiled(ours), inputs)
    assert [calls(graph)["scaled_gemm"] for graph in graphs] == [4, 8]
    assert_near(results["logits"], logits_and_gradients(ours, inputs)["logits"], 0.05)


@each_precision
def test_a_block_with_adapters_stays_fused(precision):
    settings = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(build("llama", width=128, layers=1).bfloat16(), settings)
    inputs = batch_for(model, batch=8, length=16)
    exact = logits_and_gradients(deepcopy(model).double(), inputs)
    ours, unfused = pair(model, precision)
    with Calls() as seen:
        results = logits_and_gradients(ours, inputs)
    assert seen.names.count("scaled_gemm") == 7  # The first product's input needs no gradient.
    assert_as_near(results, logits_and_gradients(unfused, inputs), exact)


def test_the_report_says_which_steps_run_apart():
    model = convert(build("llama", 128, 2), "fp8", replace_all=True, exclude=["*.1.mlp.down_proj"])
    found = {x.name: x for x in conversion_report(model).entries if x.name.endswith("mlp.forward")}
    assert [x.outcome for x in found.values()] == ["fused", "left"]
    assert "not a whole MLP in FP8" in found["model.layers.1.mlp.forward"].detail
