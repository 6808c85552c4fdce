"""Unchanged Hugging Face models through the compile backend."""

from copy import deepcopy
from typing import NamedTuple

import pytest
import torch

from tests.support.compiling import REPLACE_ALL, compiled, fusions, interpreted
from tests.support.hf_models import assert_as_accurate_as, batch_for, build, logits_and_gradients
from torch_cutlass import compile_report


class Fusions(NamedTuple):
    forward: dict[str, int]
    gradient: str
    sums: int


EXPECTED = {
    "gpt2": Fusions({"bias": 3, "bias + gelu_tanh": 1}, "gelu_tanh gradient + bias gradient", 0),
    "llama": Fusions({"qkv": 3, "silu gate": 2}, "silu gate gradient", 1),
    "bert": Fusions({"qkv": 3, "bias": 4, "bias + gelu": 1}, "gelu gradient + bias gradient", 0),
    "vit": Fusions({"qkv": 3, "bias": 3, "bias + gelu": 1}, "gelu gradient + bias gradient", 0),
}


@pytest.mark.parametrize(
    ("device", "autocast"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", False, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_trains_with_its_blocks_fused(name, device, autocast):
    model = build(name, width=64, layers=1).bfloat16()
    inputs = batch_for(model, batch=20)  # Enough tokens to pay for merging q, k and v.
    exact = logits_and_gradients(deepcopy(model).double(), inputs)
    model.to(device, torch.float32 if autocast else torch.bfloat16)
    ours = compiled(model, REPLACE_ALL if device == "cpu" else None)
    with interpreted(), torch.autocast(device, torch.bfloat16, enabled=autocast):
        results = [logits_and_gradients(x, inputs) for x in (ours, model)]
    assert_as_accurate_as(*results, exact)

    assert all("float32" in outcome.product for outcome in compile_report().left)
    expected, backward = EXPECTED[name], fusions("backward")
    assert fusions("forward") == expected.forward
    assert backward[expected.gradient] == 1
    # Under autocast, input gradients are summed in FP32.
    assert backward["sum"] == (0 if autocast else expected.sums)
