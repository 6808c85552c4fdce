"""The models of docs/convert.md's table have its fusions, and still work as transformers' do."""

import re
from copy import deepcopy
from pathlib import Path

import pytest
import torch

from tests.support.architectures import build, inputs_for
from tests.support.cases import Calls, wide
from tests.support.hf_models import assert_near
from torch_cutlass import conversion_report, convert

MANUAL = (Path(__file__).parents[2] / "docs" / "convert.md").read_text(encoding="utf-8")
ROWS = re.findall(r"\| (.*) \| (.*) \|", MANUAL.split("| model | fusions |")[1].split("\n\n")[0])
TABLE = {name: set(fusions.split(", ")) for names, fusions in ROWS for name in names.split(", ")}
SPELLINGS = {"Gemma 3": "gemma3_text", "Qwen3-MoE": "qwen3_moe", "gpt-oss": "gpt_oss"}
# What a formula in the report has.
SIGNS = {
    "activation": r"(elu|elu_tanh|silu)\([\w.]+\)(?! \*)",
    "gate": r"\) \* ",
    "norm": r"_norm\(",
    "residual": r"\+ residual",
    "rope": r"rope\(",
    "qkv": r", .*, ",
}


def pair(title, device="cpu"):
    theirs = build(SPELLINGS.get(title) or re.sub(r"[- ]", "", title.lower())).to(device)
    inputs = {key: x.to(device) for key, x in inputs_for(theirs).items()}
    return convert(deepcopy(theirs), replace_all=True), theirs, inputs


@pytest.mark.parametrize("title", TABLE)
def test_a_model_has_the_fusions_of_the_table(title, device):
    """In bf16, since a GPU has no kernel for experts in FP32."""
    ours, theirs, inputs = pair(title, device)
    exact = wide(theirs(**inputs)[0])
    assert_near(ours(**inputs)[0], exact, 1e-4)
    ours, theirs = ours.bfloat16(), theirs.bfloat16()
    inputs = {key: x.bfloat16() if x.is_floating_point() else x for key, x in inputs.items()}
    entries = conversion_report(ours).entries
    formulas = "\n".join(x.detail for x in entries if x.outcome == "fused")
    found = {name for name, sign in SIGNS.items() if re.search(sign, formulas)}
    found |= {"experts" for x in entries if x.name.endswith("experts") and x.outcome == "replaced"}
    assert found == TABLE[title]
    with Calls() as calls:
        actual = ours(**inputs)[0]
    assert (wide(actual) - exact).norm() <= 2 * (wide(theirs(**inputs)[0]) - exact).norm()
    assert not {"rsqrt", "native_layer_norm", "neg", "silu", "gelu"} & set(calls.names)
    assert bool({"_heads_gemm", "_prepare_heads"} & set(calls.names)) >= ("rope" in found)
    if device == "cpu":  # On a GPU so few tokens do not pay for that kernel.
        assert ("_heads_gemm" in calls.names) == ("qkv" in found and title != "OLMo 2")


@pytest.mark.parametrize("title", ["Qwen3", "Gemma 2", "BERT"])
def test_hidden_states_and_attentions_outlast_the_optimizers_step(title):
    ours, theirs, inputs = pair(title)
    results = []
    for model in (ours, theirs):
        model.set_attn_implementation("eager")
        labels = inputs["input_ids"]
        out = model(**inputs, labels=labels, output_hidden_states=True, output_attentions=True)
        out.loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        results.append([out.logits, *out.hidden_states, *out.attentions, model(**inputs).logits])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 1e-4)


@pytest.mark.parametrize(
    "child", ["input_layernorm", "self_attn.k_proj", "self_attn.q_norm", "mlp"]
)
def test_a_hook_sees_and_changes_a_value_that_was_fused_away(child):
    ours, theirs, inputs = pair("Qwen3")
    seen = []
    for model in (ours, theirs):
        module = model.model.layers[1].get_submodule(child)
        module.register_forward_hook(lambda _, args, out: seen.append(out) or out.sin())
    assert_near(ours(**inputs).logits, theirs(**inputs).logits, 1e-4)
    assert_near(*seen, 1e-4)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_runs_each_layer_twice(is_reentrant):
    ours, theirs, inputs = pair("Qwen3")
    ours.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    runs = []
    ours.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: runs.append(None))
    for model in (ours, theirs):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert len(runs) == 2
    for actual, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_near(actual.grad, expected.grad, 1e-4)


@pytest.mark.parametrize("title", ["Llama", "Gemma 3", "Phi-3", "gpt-oss"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_a_cache(title, cache, device):
    ours, theirs, inputs = pair(title, device)
    settings = {"max_new_tokens": 3, "use_cache": True, "cache_implementation": cache}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    actual, expected = (model.generate(**inputs, **settings).logits for model in (ours, theirs))
    assert_near(torch.stack(actual), torch.stack(expected), 1e-4)
