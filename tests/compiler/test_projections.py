"""LoRA, and q, k and v, in the backend."""

from copy import deepcopy
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.compiling import (
    REPLACE_ALL,
    assert_as_accurate,
    calls,
    compiled,
    fusions,
    interpreted,
)
from tests.support.hf_models import assert_as_accurate_as, batch_for, build

pytestmark = pytest.mark.usefixtures("graphs")


@pytest.fixture
def graphs():
    with interpreted() as found:
        yield found


def results(model, inputs):
    logits = model(inputs[0].to(model.device)).logits
    loss = F.cross_entropy(logits.flatten(0, 1).double(), inputs[1].flatten().to(model.device))
    trained = [x for x in model.parameters() if x.requires_grad]
    return {"logits": logits.detach(), **dict(enumerate(torch.autograd.grad(loss, trained)))}


@pytest.mark.parametrize(
    ("targets", "adapted"), [("all-linear", 7), (["q_proj", "up_proj", "down_proj"], 3)], ids=str
)
@pytest.mark.parametrize("surroundings", ["none", "autocast", "checkpointing"])
def test_adapters_join_their_base_products(targets, adapted, surroundings, device, graphs):
    settings = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(build("llama", 64, 1).bfloat16(), settings).train()
    inputs = batch_for(model, length=64)
    exact = results(deepcopy(model).double(), inputs)
    if surroundings == "checkpointing":
        mlp = model.get_decoder().layers[0].mlp
        mlp.forward = partial(checkpoint, mlp.forward, use_reentrant=False)
    ours = compiled(model.to(device), REPLACE_ALL)
    with torch.autocast(device, torch.bfloat16, enabled=surroundings == "autocast"):
        assert_as_accurate_as(results(ours, inputs), results(model, inputs), exact)
    assert fusions("forward")["lora"] == adapted
    assert calls(graphs[-1])["_hidden_grad"] == 1
    assert all("_extended_gemm" in str(graph) for graph in graphs)


def three(x, q, k, v):
    return F.linear(x, q), F.linear(x, k), F.linear(x, v).view(-1)


def bent(*inputs):
    return tuple(y.sin() for y in three(*inputs))


def changed_between(x, q, k, v):
    first = F.linear(y := x.clone(), q.detach())
    y.mul_(2)
    return first, F.linear(y, k), F.linear(y, v)


def computed_between(x, q, k, v):
    return F.linear(x, q), F.linear(x, 2 * k), F.linear(x, v)


def adapter_is_read(x, q, k, v):
    thin = F.linear(x, k)
    return F.linear(x, q) + F.linear(thin, v.T) * 2, thin


@pytest.mark.parametrize(
    ("function", "skipped", "found"),
    [
        (three, [], {"qkv": 3}),
        (three, ["qkv"], {}),
        (changed_between, [], {}),
        (computed_between, [], {}),
        (adapter_is_read, [], {}),
    ],
)
def test_only_what_is_safe_is_merged(function, skipped, found):
    inputs = [torch.randn(rows, 16, requires_grad=True) for rows in (5, 16, 8, 8)]
    ours = compiled(function, REPLACE_ALL | {"cutlass.skip_fusions": skipped})
    actual, expected = (
        (
            *(outs := each(*inputs)),
            *torch.autograd.grad(sum(x.sin().sum() for x in outs), inputs[::2]),
        )
        for each in (ours, function)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert {key: n for key, n in fusions("forward").items() if key in ("qkv", "lora")} == found


def test_the_gradients_of_q_k_and_v_are_stored_apart(graphs):
    inputs = [torch.randn(rows, 16).bfloat16().requires_grad_() for rows in (5, 16, 8, 8)]
    assert_as_accurate(compiled(bent), bent, *inputs)
    assert [calls(graph)["concatenate"] for graph in graphs] == [0, 1]
