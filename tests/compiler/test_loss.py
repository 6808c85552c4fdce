"""The backend fuses a head with its loss, and the logits that a model returns stay right."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F

from tests.support.architectures import build, inputs_for
from tests.support.compiling import REPLACE_ALL, compiled, fusions, interpreted
from tests.support.hf_models import assert_near
from torch_cutlass import convert


@pytest.fixture(autouse=True)
def _interpreted():
    with interpreted():
        yield


@pytest.mark.parametrize(
    ("name", "converts", "dynamic"),
    [("gemma2", False, False), ("granite", True, False), ("gpt2", False, True)],
)
def test_a_models_logits_outlast_the_optimizers_step(name, converts, dynamic, device):
    theirs = build(name).to(device)
    theirs.config.logits_scaling, theirs.loss_type = 4.0, "ForCausalLM"
    ours, tokens = deepcopy(theirs), inputs_for(theirs)["input_ids"].to(device)
    forward = compiled(convert(ours, replace_all=True) if converts else ours, dynamic=dynamic)
    results = []
    for model, run in ((ours, forward), (theirs, theirs)):
        out = run(tokens, labels=tokens)
        out.loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        assert model is theirs or not out.logits.is_computed
        results.append([out.loss, out.logits, *model.parameters()])
    assert fusions("forward")["loss"] == 1
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 1e-4)


def shifted(x, weight, bias, target):
    logits = 0.5 * F.linear(x, weight, bias)
    rows = logits[..., :-1, :].contiguous().view(-1, 40)
    return F.cross_entropy(
        rows, target[:, 1:].flatten(), None, None, 3, label_smoothing=0.1
    ), logits


def each_row(x, weight, bias, target):
    classes, logits = bias.detach().abs(), F.linear(x, weight).float().flatten(0, 1)
    return (F.cross_entropy(logits, target.view(-1), classes, reduction="none"),)


def read_again(x, weight, bias, target):
    logits = F.linear(x, weight, bias)
    return F.cross_entropy(logits.view(-1, 40), target.view(-1)), logits.amax(-1)


def some_classes(x, weight, bias, target):
    logits = F.linear(x, weight, bias)[..., :32].reshape(-1, 32)
    return (F.cross_entropy(logits, target.view(-1)),)


def inverted(x, weight, bias, target):
    return (F.cross_entropy((2 / (20 + F.linear(x, weight, bias))).view(-1, 40), target.view(-1)),)


def overwritten(x, weight, bias, target):
    logits = F.linear(x, weight, bias)
    logits[0] = 0
    return (F.cross_entropy(logits.view(-1, 40), target.view(-1)),)


@pytest.mark.parametrize(
    ("function", "skipped", "count"),
    [
        (shifted, [], 1),
        (each_row, [], 1),
        (shifted, ["loss"], 0),
        *((x, [], 0) for x in (read_again, some_classes, inverted, overwritten)),
    ],
)
def test_values_and_gradients(function, skipped, count, device):
    shapes = (2, 6, 16), (40, 16), (40,)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    target = torch.randint(32, (2, 6), device=device)
    results = []
    for each in (compiled(function, REPLACE_ALL | {"cutlass.skip_fusions": skipped}), function):
        outs = each(*inputs, target)
        results.append([*outs, *torch.autograd.grad(sum(x.sin().sum() for x in outs), inputs[:2])])
    assert fusions("forward")["loss"] == count
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert_near(actual, expected, 1e-4)
