"""Transformers' architectures give their earlier results in each precision, up to its rounding.

A sample runs by default, and all with TORCH_CUTLASS_ARCHITECTURES=all. The model is in bf16. Its
error may be twice that of a plain copy in which this file rounds the same layers' operands.
"""

import os
import re
from copy import deepcopy
from functools import lru_cache
from math import gcd

import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from tests.installs.precisions import through_fp8
from tests.support.architectures import ARCHITECTURES, build, inputs_for, is_linear, matrix
from tests.support.cases import Calls
from torch_cutlass import conversion_report, convert, nn

# One of each family, and those whose blocks read their layers' weights.
SAMPLE = "bert gpt2 llama qwen3_moe mamba t5 beit wavlm llava"
CHOSEN = os.environ.get("TORCH_CUTLASS_ARCHITECTURES", SAMPLE)
NAMES = list(ARCHITECTURES) if CHOSEN == "all" else CHOSEN.split()
RESULTS = ("logits", "last_hidden_state", "text_embeds", "image_embeds")

pytestmark = pytest.mark.parametrize("name", NAMES, scope="module")


def outputs(model, inputs):
    cast = {key: x.to(model.dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    out = model(**{key: x.to(model.device) for key, x in cast.items()})
    return torch.cat([out[key].flatten().cpu().double() for key in RESULTS if key in out])


results = torch.no_grad()(outputs)


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf).item()


@lru_cache(maxsize=1)
def original(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    torch.manual_seed(0)
    model = build(name)
    inputs = inputs_for(model)
    return model, inputs, results(model, inputs)


def copy_on(device, model):
    return deepcopy(model).to(device, torch.bfloat16)


def with_weights(model, weights):
    model = deepcopy(model)
    for name, weight in weights.items():
        matrix(model.get_submodule(name)).copy_(weight)
    return model


def assert_as_close_as(peer, ours, name, layers, op, expected):
    model, inputs, _ = original(name)
    with Calls() as calls:
        actual = results(ours, inputs)
    found, bound = error(actual, expected), 2 * error(results(peer, inputs), expected)
    products = sum(bool(re.search(op, call)) for call in calls.names)
    total = sum(map(is_linear, model.modules()))
    print(f"{len(layers)} of {total} layers, {products} products, error {found:.4f} of {bound:.4f}")
    assert found <= bound
    if layers:
        assert products
        # The bound is tight enough to catch a weight that is read without its scales.
        weights = {x: matrix(y) for x in layers if is_linear(y := model.get_submodule(x))}
        codes = {key: x / x.abs().amax(1, keepdim=True) * 7 for key, x in weights.items()}
        assert error(results(with_weights(model, codes), inputs), expected) > 2 * bound


def assert_the_rest_is_named(ours, model, taken, *outcomes):
    report = conversion_report(ours)
    named = {name for outcome in outcomes for name in report.names(outcome)}
    assert {name for name, x in model.named_modules() if is_linear(x)} <= {*taken, *named}


def test_in_its_own_precision(name, device):
    model, _, expected = original(name)
    ours = convert(copy_on(device, model), replace_all=True)
    taken = conversion_report(ours).names("replaced")
    taken = [layer for layer in taken if is_linear(model.get_submodule(layer))]
    assert_the_rest_is_named(ours, model, taken, "left")
    assert_as_close_as(copy_on(device, model), ours, name, taken, "gemm|linear", expected)


def gradients(model, inputs):
    values = outputs(model, inputs)
    weights = torch.arange(len(values)).double().sin()
    parameters = [x for x in model.parameters() if x.requires_grad]
    found = torch.autograd.grad(values @ weights, parameters, allow_unused=True)
    return {i: x.cpu().double() for i, x in enumerate(found) if x is not None}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_its_gradients(name, dtype, device):
    """In FP32 each one is compared, which no wrong fusion could pass."""
    model, inputs, _ = original(name)
    model = deepcopy(model)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms' weights are all 1, or all 0.
            parameter.data = (parameter + 0.1 * torch.randn_like(parameter)).bfloat16().float()
    peer = deepcopy(model).to(device, dtype)
    ours = convert(deepcopy(peer), replace_all=True)
    actual, theirs = gradients(ours, inputs), gradients(peer, inputs)
    assert actual.keys() == theirs.keys()
    if dtype is torch.float32:
        largest = max(x.norm() for x in theirs.values())
        assert all(
            (actual[i] - x).norm() <= 1e-3 * x.norm() + 1e-5 * largest for i, x in theirs.items()
        )
        return
    exact = gradients(model, inputs)
    errors = [
        sum((each[i] - x).square().sum() for i, x in exact.items()) for each in (actual, theirs)
    ]
    assert errors[0].sqrt() <= 2 * errors[1].sqrt()


@pytest.mark.parametrize("precision", ["fp8", "fp8_block", "fp8_inference", "fp8_block_inference"])
def test_in_fp8(name, precision, device):
    model, _, expected = original(name)
    ours = convert(copy_on(device, model), precision)
    taken = conversion_report(ours).names("fp8")
    assert_the_rest_is_named(ours, model, taken, "kept", "left")
    rows, columns = (128, 128) if "block" in precision else (1, None)
    peer = deepcopy(model)
    for layer in map(peer.get_submodule, taken):
        stacked = (y for x in layer.parameters(False) if x.dim() == 3 for y in x.detach())
        for weight in [matrix(layer)] if is_linear(layer) else stacked:
            weight.copy_(through_fp8(weight, rows, columns))
        layer.register_forward_pre_hook(lambda _, x: (through_fp8(x[0], 1, columns), *x[1:]))
    peer.to(device, torch.bfloat16)
    assert_as_close_as(peer, ours, name, taken, "scaled_gemm", expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_in_integers(name, bits, device):
    """Four bits err so much that the reference, too, holds the rounded weights."""
    model, inputs, _ = original(name)
    ours = copy_on(device, model)
    tables = {x.weight for x in ours.modules() if isinstance(x, torch.nn.Embedding)}
    weights = {}
    for key, old in list(ours.named_modules()):
        if type(old) not in (torch.nn.Linear, Conv1D) or old.weight in tables:
            continue
        k = matrix(old).shape[1]
        group_size = -1 if k % 32 else gcd(k, 128)
        layer = nn.Int4Linear.from_linear(old, bits=bits, group_size=group_size)
        # The rows of an identity matrix pick out every weight.
        bias, layer.bias = layer.bias, None
        weights[key] = layer(torch.eye(k, device=device, dtype=torch.bfloat16)).T.cpu().float()
        layer.bias = bias
        assert error(weights[key], matrix(old).cpu().float()) < 2.5 / 2**bits
        ours.set_submodule(key, layer)
    rounded = with_weights(model, weights)
    expected = results(rounded, inputs)
    assert_as_close_as(copy_on(device, rounded), ours, name, list(weights), "mixed_gemm", expected)
