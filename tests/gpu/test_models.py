"""Hugging Face models in bf16 on our kernels, by both routes."""

from copy import deepcopy
from statistics import fmean

import generate_llama
import pytest
import torch
import train_gpt2

from tests.support.compiling import compiled, interpreted
from tests.support.hf_models import (
    MODELS,
    VOCABULARY,
    assert_as_accurate_as,
    batch_for,
    build,
    converted_copy,
    logits_and_gradients,
)
from torch_cutlass.runtime.dispatch import record_plans

DEVICE = "cuda"
WIDTH = 128
STEPS, WINDOW = 200, 20


def assert_ran_our_kernels(records):
    assert any(record.plan.kernel for record in records)


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_is_as_accurate_as_pytorch(name):
    model = build(name, WIDTH).bfloat16()
    inputs = batch_for(model, batch=4, length=50)
    exact = logits_and_gradients(deepcopy(model).double(), inputs)
    with record_plans() as records:
        actual = logits_and_gradients(converted_copy(model).to(DEVICE), inputs)
    assert_ran_our_kernels(records)
    assert_as_accurate_as(actual, logits_and_gradients(model.to(DEVICE), inputs), exact)


@pytest.mark.parametrize("route", ["convert", "compile"])
def test_the_loss_curve_follows_pytorchs(route):
    model = train_gpt2.build(WIDTH, layers=1, context=32).to(DEVICE).eval()  # No dropout.
    curves = []
    with interpreted(), record_plans() as records:
        ours = converted_copy(model) if route == "convert" else compiled(deepcopy(model))
        for contender in (ours, model):
            losses = list(train_gpt2.train(contender, STEPS, batch=16, learning_rate=1e-3))
            curves.append([fmean(losses[i : i + WINDOW]) for i in range(0, STEPS, WINDOW)])
    assert_ran_our_kernels(records)
    assert curves[0] == pytest.approx(curves[1], rel=2e-2)
    assert curves[0][-1] < 0.75 * curves[0][0]


@pytest.mark.parametrize("batch", [1, 32])
def test_a_graph_decodes_the_bits_of_eager_steps(batch):
    model = converted_copy(build("llama", WIDTH)).to(DEVICE, torch.bfloat16)
    prompt = torch.randint(VOCABULARY, (batch, 5), device=DEVICE)
    graphed, eager = (generate_llama.Decoder(model, prompt, capacity=16) for _ in range(2))
    with record_plans() as records:
        step = graphed.step_and_capture()
    assert_ran_our_kernels(records)
    eager.step()
    for _ in range(8):
        step()
        eager.step()
    torch.testing.assert_close(graphed.step(), eager.step(), rtol=0, atol=0)
