"""Whole models in FP8: the errors of their gradients, values that are not finite, and zeros."""

from copy import deepcopy
from functools import partial
from math import inf, nan

import pytest
import torch

from tests.support import architectures
from tests.support.architectures import VOCABULARY, WIDTH
from tests.support.cases import normal, wide
from tests.support.float8_models import (
    MOST_DRAWS,
    assert_errs_as_the_peer,
    each_precision,
    each_route,
    in_fp8,
    peer_of,
)
from torch_cutlass import conversion_report

BLOCK = 128

pytestmark = [each_precision, each_route]
each_model = pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe"])


def build(name, device):
    """Its first layer."""
    model = architectures.build(name)
    (layers,) = (x for x in model.base_model.children() if isinstance(x, torch.nn.ModuleList))
    del layers[1:]
    model.config.num_hidden_layers = 1
    model.loss_type = "ForCausalLM"  # Or GPT-2 logs a warning, which breaks a graph.
    return model.to(device, torch.bfloat16)


def gradients(model, x, result, grad):
    """By name. An embedding that is not tied has none, since the tokens come embedded."""
    leaves = {"input": x, **dict(model.named_parameters())}
    found = torch.autograd.grad(result, [*leaves.values()], grad, allow_unused=True)
    return {name: x for name, x in zip(leaves, found, strict=True) if x is not None}


def step(model, x, labels, scale=1.0):
    x = x.detach().to(model.device, model.dtype).requires_grad_()
    loss = model(inputs_embeds=x, labels=labels.to(model.device)).loss
    return loss.detach(), gradients(model, x, loss, torch.full_like(loss, scale))


def batch(length):
    return normal(2, length, WIDTH), torch.randint(VOCABULARY, (2, length))


@each_model
def test_each_gradient_errs_as_with_the_recipe_in_pytorchs_ops(name, precision, route, device):
    model = build(name, device)
    # PyTorch's grouped products have no FP64.
    exact = deepcopy(model).to("cpu", torch.float32)
    with in_fp8(model, precision, route) as ours:
        peer = peer_of(model, ours, precision)
        sides = ours, peer, exact
        assert_errs_as_the_peer(
            [{key: wide(x) for key, x in step(side, *inputs)[1].items()} for side in sides]
            for inputs in (batch(BLOCK // 2 + 8) for _ in range(MOST_DRAWS))
        )


def spoilt(grads):
    return {name for name, grad in grads.items() if not grad.isfinite().all()}


def set_one(value, tensor):
    tensor.view(-1)[tensor.numel() // 3] = value


@each_model
def test_an_infinity_or_a_nan_reaches_the_loss_and_the_gradients(name, precision, route, device):
    """It reaches every gradient that it does in the plain model."""
    plain, (x, labels) = build(name, device), batch(24)
    plain.set_attn_implementation("eager")  # Fused attention may take NaN for a masked row.
    state = deepcopy(plain.state_dict())
    with in_fp8(plain, precision, route) as ours:

        def check(case, changes=(), x=x, scale=1.0):
            for model in (ours, plain):
                model.load_state_dict(state)
                for key, change in changes:
                    change(model.get_parameter(key).detach())
            loss, grads = step(ours, x, labels, scale)
            their_loss, theirs = step(plain, x, labels, scale)
            assert spoilt(grads) >= spoilt(theirs), case
            assert their_loss.isfinite() or not loss.isfinite(), case
            return bool(loss.isfinite()), bool(spoilt(grads))

        layers = tuple(f"{layer}." for layer in conversion_report(ours).names("fp8"))
        quantized = [key for key in state if key.startswith(layers)]
        for value in (inf, -inf, nan):
            bad = x.clone()
            set_one(value, bad)
            assert check(f"{value} in the input", x=bad) == (False, True)
            assert check(f"a loss scale of {value}", scale=value) == (True, True)
        for key, value in ((key, value) for key in quantized for value in (inf, nan)):
            case = f"{value} in {key}"
            assert check(case, [(key, partial(set_one, value))]) == (False, True), case
        # Only the MLP's hidden values, or its result, pass bf16's range.
        huge = [(key, lambda x: x.mul_(1e25)) for key in state if ".mlp." in key]
        assert check("an overflow", huge) == (False, True)
        assert check("nothing is left behind") == (True, False)


def hidden_and_gradients(model, x, grad):
    x = x.detach().requires_grad_()
    hidden = model(inputs_embeds=x).last_hidden_state
    return {"hidden": hidden.detach(), **gradients(model, x, hidden, grad)}


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_rows_of_zeros_stay_zeros(name, precision, route, device):
    """Whole blocks of them too. These models have no biases."""
    plain = build(name, device).base_model
    for key, weight in plain.named_parameters():
        if key.endswith("up_proj.weight"):
            weight.detach()[:BLOCK] = 0
        elif key.endswith("gate_up_proj"):
            weight.detach()[:, -BLOCK:] = 0
    x, grad = (normal(3, BLOCK, WIDTH, device=device) for _ in range(2))
    x[0], x[1, :5], grad[0], grad[1, -5:], grad[2] = 0, 0, 0, 0, 0
    with in_fp8(plain, precision, route) as ours:
        actual = hidden_and_gradients(ours, x, grad)
        of_nothing = hidden_and_gradients(ours, 0 * x, 0 * grad)
        set_one(inf, grad)
        of_infinity = hidden_and_gradients(ours, x, grad)
    assert not any(value.any() for value in of_nothing.values())
    assert spoilt(of_infinity) >= spoilt(hidden_and_gradients(plain, x, grad)) > set()
    assert not spoilt(actual)

    def zero_rows(matrix):
        return ~matrix.any(-1)

    assert torch.equal(zero_rows(actual["hidden"]), zero_rows(x))
    assert zero_rows(actual["input"])[[0, 2]].all()
    assert zero_rows(actual["input"])[1].tolist() == [False] * (BLOCK - 5) + [True] * 5
    (down,) = (value for key, value in actual.items() if "down_proj" in key)
    dead = slice(-BLOCK, None) if name == "qwen3_moe" else slice(BLOCK)
    assert zero_rows(down.mT)[..., dead].all()
    assert zero_rows(down.mT).float().mean() == 0.5
