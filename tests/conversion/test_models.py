"""`convert` on Hugging Face models: their values, and all else that users do with them."""

import pickle
from copy import deepcopy

import pytest
import torch

from tests.support.cases import Calls
from tests.support.hf_models import MODELS, batch_for, build, converted_copy, logits_and_gradients
from torch_cutlass import conversion_report, convert

FORMULAS = {
    "gpt2": {"c_proj(gelu_tanh(c_fc))"},
    "llama": {"down_proj(silu(gate_proj) * up_proj)"},
    "bert": {"gelu(dense)"},
    "distilbert": {"lin2(gelu(lin1))"},
    "vit": {"fc2(gelu(fc1))"},
}


def formulas(model):
    entries = conversion_report(model).entries
    return {entry.detail for entry in entries if entry.outcome == "fused"}


def seeded(model, inputs):
    torch.manual_seed(1)
    return logits_and_gradients(model, inputs)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_alike_with_its_dropout_on(name):
    model = build(name).double().train()
    ours, inputs = converted_copy(model), batch_for(model)
    with Calls() as calls:
        actual = seeded(ours, inputs)
    torch.testing.assert_close(actual, seeded(model, inputs))
    assert formulas(ours) >= FORMULAS[name]
    assert "_hidden" in calls.names
    assert not {"mm", "addmm"} & set(calls.names)


@pytest.mark.parametrize("name", MODELS)
def test_by_default_the_cpu_gives_pytorchs_own_bits(name):
    model = build(name)
    ours, inputs = convert(deepcopy(model)), batch_for(model)
    torch.testing.assert_close(seeded(ours, inputs), seeded(model, inputs), rtol=0, atol=0)
    assert {entry.outcome for entry in conversion_report(ours).entries} == {"left"}


@pytest.mark.parametrize("name", ["gpt2", "llama", "distilbert"])
def test_a_converted_model_compiles_whole(name):
    model = build(name, layers=1).double()
    inputs, graphs = batch_for(model), []

    def backend(graph, example_inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    torch.compiler.reset()
    compiled = torch.compile(converted_copy(model), backend=backend, fullgraph=True)
    torch.testing.assert_close(seeded(compiled, inputs), seeded(model, inputs))
    [code] = graphs
    assert "_feed_forward" in code


def test_parameters_ties_and_keys_stay():
    model = build("gpt2")
    modules, parameters, keys = [*model.modules()], [*model.parameters()], [*model.state_dict()]
    classes = [type(module) for module in modules]
    assert convert(model, replace_all=True) is model
    assert [*model.modules()] == modules
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert [*model.state_dict()] == keys
    assert model.lm_head.weight is model.transformer.wte.weight
    for module, original in zip(modules, classes, strict=True):
        assert isinstance(module, original)
        assert type(module).__name__ == original.__name__


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("copy", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_converted_and_has_its_own_weights(name, copy):
    model = converted_copy(build(name))
    inputs = batch_for(model)
    expected, twin = seeded(model, inputs), copy(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    torch.testing.assert_close(seeded(twin, inputs), expected, rtol=0, atol=0)
    assert formulas(twin) == formulas(model) >= FORMULAS[name]


def test_a_saved_model_loads_as_a_plain_one(tmp_path):
    model = build("gpt2")
    converted_copy(model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_distilbert_still_follows_its_chunk_size():
    model = build("distilbert", layers=1).double()
    ours, inputs = converted_copy(model), batch_for(model, length=6)
    ours.distilbert.transformer.layer[0].ffn.chunk_size_feed_forward = 2
    with Calls() as calls:
        actual = seeded(ours, inputs)
    assert calls.names.count("_hidden") == 3
    torch.testing.assert_close(actual, seeded(model, inputs))


def test_gradient_checkpointing_gives_the_same_gradients():
    model = build("llama").double().train()
    ours, inputs = converted_copy(model), batch_for(model)
    ours.gradient_checkpointing_enable()
    torch.testing.assert_close(seeded(ours, inputs), seeded(model, inputs))


def test_the_report_groups_the_layers():
    lines = str(conversion_report(converted_copy(build("gpt2")))).splitlines()
    assert "fused       2  transformer.h.*.mlp.forward: c_proj(gelu_tanh(c_fc))" in lines
    assert "replaced    2  transformer.h.*.attn.c_attn: Conv1D" in lines


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x))) * x


def test_the_report_says_why_a_block_is_left():
    model = converted_copy(torch.nn.Sequential(Residual(), Residual()))
    lines = str(conversion_report(model)).splitlines()
    assert any(line.startswith("left        2  *.forward: not") for line in lines), lines
