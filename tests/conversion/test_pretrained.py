"""Pretrained models give PyTorch's logits, gradients and greedy tokens through both routes."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from tests.support.cases import Calls
from tests.support.compiling import compiled, interpreted
from tests.support.hf_models import assert_as_accurate_as, converted_copy, logits_and_gradients
from torch_cutlass import compile_report

MODELS = {
    "distilbert/distilgpt2": AutoModelForCausalLM,
    "distilbert/distilbert-base-uncased": AutoModelForMaskedLM,
}
TEXT = "The capital of France is Paris, and the capital of Italy is Rome."
PREDICTED = 4


def greedy_tokens(model, tokens, mask):
    """Predicts the last few tokens one by one. The length stays, so one graph serves all calls."""
    tokens = tokens.clone()
    places = range(-1 - PREDICTED, -1)
    if mask is not None:
        tokens[0, places] = mask
    for place in places:
        logits = model(tokens).logits
        tokens[0, place] = logits[0, place - 1 if mask is None else place].argmax()
    return tokens[0, places].tolist()


@pytest.fixture(scope="module", params=MODELS)
def pretrained(request):
    try:
        tokenizer = AutoTokenizer.from_pretrained(request.param)
        model = MODELS[request.param].from_pretrained(request.param, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot fetch {request.param}: {error}")
    model.config.use_cache = False
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    inputs = tokens, tokens.roll(-1, 1)

    def assert_matches(ours):
        assert_as_accurate_as(logits_and_gradients(ours, inputs), pytorch, exact)
        assert greedy_tokens(ours, tokens, tokenizer.mask_token_id) == greedy

    pytorch = logits_and_gradients(model, inputs)
    exact = logits_and_gradients(deepcopy(model).double(), inputs)
    greedy = greedy_tokens(model, tokens, tokenizer.mask_token_id)
    return SimpleNamespace(model=model, tokens=tokens, assert_matches=assert_matches)


def test_convert(pretrained):
    ours = converted_copy(pretrained.model)
    pretrained.assert_matches(ours)
    with Calls() as calls:
        ours(pretrained.tokens)
    assert calls.names.count("_hidden") == ours.config.num_hidden_layers
    assert not {"mm", "addmm"} & set(calls.names)


def test_the_backend(pretrained):
    with interpreted():
        pretrained.assert_matches(compiled(pretrained.model))
    report = compile_report()
    assert {outcome.graph for outcome in report.fused} == {"forward", "backward"}
    assert not report.left
