"""PEFT's LoRA round converted layers."""

import pickle
from copy import deepcopy

import pytest
import torch
from torch import nn

from tests.support.cases import Calls
from tests.support.hf_models import build
from torch_cutlass import conversion_report, convert
from torch_cutlass.nn.converted.adapters import fuse_adapters
from torch_cutlass.nn.converted.projections import is_projection, projections

peft = pytest.importorskip("peft")
X = torch.linspace(-2, 2, 96, dtype=torch.float64).view(2, 3, 16).sin()


def config(**settings):
    settings = {"r": 4, "lora_alpha": 8, "init_lora_weights": False} | settings
    return peft.LoraConfig(target_modules=["0", "2"], **settings)


def pair(order="after", layer=nn.Linear, **settings):
    """Ours, with `convert` before or after PEFT, and theirs."""
    models = []
    for converts in (order, None):
        torch.manual_seed(0)
        model = nn.Sequential(layer(16, 24), nn.Tanh(), layer(24, 8)).double()
        model = convert(model, replace_all=True) if converts == "before" else model
        model = peft.get_peft_model(model, config(**settings))
        models.append(convert(model, replace_all=True) if converts == "after" else model)
    return models


def fused_calls(ours, theirs, **keywords):
    """They must agree."""
    results = []
    for model in (theirs, ours):
        torch.manual_seed(1)
        x = X.clone().requires_grad_()
        with Calls() as calls:
            out = model(x, **keywords)
        leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
        results.append([out, torch.autograd.grad(out.sin().sum(), leaves, allow_unused=True)])
    torch.testing.assert_close(*results)
    return calls.names.count("_extended_gemm")


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    "settings", [{}, {"lora_dropout": 0.25}, {"use_rslora": True, "bias": "all"}], ids=str
)
def test_an_adapter_joins_the_product(order, settings):
    ours, theirs = pair(order, **settings)
    assert fused_calls(ours, theirs) == fused_calls(ours.eval(), theirs.eval()) == 2
    assert len(conversion_report(ours).names("fused")) == 2
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    assert fused_calls(deepcopy(ours), theirs) == 2
    assert fused_calls(pickle.loads(pickle.dumps(ours.base_model.model)), theirs) == 2
    torch.testing.assert_close(ours.merge_and_unload()(X), theirs(X))


def test_round_a_conv1d():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    assert fused_calls(*pair(layer=lambda k, n: conv1d(n, k), fan_in_fan_out=True)) == 2


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_variants_run_their_own_code(settings):
    ours, theirs = pair(**settings, init_lora_weights=True)
    assert fused_calls(ours, theirs) == 0
    assert not conversion_report(ours).names("fused")


def test_each_call_follows_the_adapters_state():
    models = ours, theirs = pair("before")
    with ours.disable_adapter(), theirs.disable_adapter():
        assert fused_calls(*models) == 0
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", config(r=8))
        model.set_adapter("other")
    assert fused_calls(*models) == 2
    for method, arguments, count in (
        ("merge_adapter", (), 0),
        ("unmerge_adapter", (), 2),
        ("set_adapter", (["default", "other"],), 0),
        ("set_adapter", ("default",), 2),
    ):
        for model in models:
            getattr(model.base_model, method)(*arguments)
        assert fused_calls(*models) == count
    assert fused_calls(ours.eval(), theirs.eval(), adapter_names=["other", "__base__"]) == 0
    fuse_adapters(ours, is_wanted=False)
    assert fused_calls(*models) == 0


@pytest.mark.parametrize("part", ["base_layer", "lora_A.default", "lora_dropout.default"])
def test_a_hook_on_a_part_runs(part):
    models = pair()
    for model in models:
        model.base_model.model[0].get_submodule(part).register_forward_hook(lambda *x: x[2] * 2)
    assert fused_calls(*models) == 1
    assert "hooked" in str(conversion_report(models[0]))


def test_a_block_reads_the_layer_unless_it_is_hooked():
    layer = pair()[0].base_model.model[0]
    (projection,) = projections([layer], X)
    assert projection.weight is layer.base_layer.weight
    assert projection.adapter.b is layer.lora_B["default"].weight
    assert projection.adapter[2:] == (2, 0)
    layer.register_forward_hook(lambda *_: None)
    assert (projections([layer], X), is_projection(layer)) == (None, True)


def test_one_graph():
    ours, theirs = pair()
    torch.compiler.reset()
    compiled = torch.compile(ours.base_model.model, backend="aot_eager", fullgraph=True)
    for each in (compiled, theirs):
        each(X).sin().sum().backward()
    grads = ([p.grad for p in each.parameters()] for each in (ours, theirs))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_llama_keeps_its_other_fusions(order, checkpoints):
    results, tokens = [], torch.arange(128).view(2, 64)
    for converts in (None, order):
        torch.manual_seed(0)
        model = build("llama").train()
        model = convert(model, replace_all=True) if converts == "before" else model
        settings = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, settings)
        model = convert(model, replace_all=True) if converts == "after" else model
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        with Calls() as calls:
            loss.backward()
        results.append([loss, [p.grad for p in model.parameters() if p.requires_grad]])
    torch.testing.assert_close(*results)
    assert calls.names.count("_hidden_grad") == model.config.num_hidden_layers
    assert "down_proj(silu(" in str(conversion_report(model))
