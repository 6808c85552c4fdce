"""Fused projections in FP8, against the same recipe applied layer by layer."""

from dataclasses import replace

import pytest
import torch

from tests.support.cases import Calls
from tests.support.projection_cases import BLOCKS, Block, error, results_and_gradients

each_recipe = pytest.mark.parametrize("recipe", ["row", "block"])
FULL = Block("gated", biases="fd", adapters="fud", has_residual=True)


def operands(block, device="cpu"):
    return block.tensors(torch.bfloat16, torch.float32, scale=12, device=device)


@each_recipe
@pytest.mark.parametrize("block", [x for x in BLOCKS if not x.dropout], ids=str)
def test_errors_are_within_those_of_the_recipe(block, recipe, device):
    tensors, narrow = operands(block, device), replace(block, recipe=recipe)
    exact = results_and_gradients(block.theirs, {n: x.double() for n, x in tensors.items()})
    ours, theirs = (results_and_gradients(f, tensors) for f in (narrow.ours, narrow.theirs))
    for name, truth in exact.items():
        assert ours[name].dtype == theirs[name].dtype
        assert error(ours[name], truth) <= 1.3 * error(theirs[name], truth), name
    with torch.no_grad():
        assert torch.equal(narrow.ours(tensors), ours["out"])


@each_recipe
@pytest.mark.parametrize("block", [FULL, Block("plain", "fd"), Block("merged", "f", "fd")], ids=str)
def test_each_tensor_can_be_the_only_one_trained(block, recipe, device):
    block = replace(block, recipe=recipe)
    tensors = operands(block, device)
    expected = results_and_gradients(block.ours, tensors)
    for name in tensors:
        assert torch.equal(results_and_gradients(block.ours, tensors, [name])[name], expected[name])


@each_recipe
def test_an_mlp_is_six_products_and_saves_only_one_wide_tensor(recipe):
    block, saved = Block("gated", recipe=recipe), []
    tensors = operands(block)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with hooks, Calls() as calls:
        results_and_gradients(block.ours, tensors)
    assert calls.names.count("scaled_gemm") == 6
    assert [x.shape for x in saved if x.dtype is torch.bfloat16] == [(120, 2 * len(tensors["f"]))]


@each_recipe
@pytest.mark.parametrize("block", [FULL, Block("merged", "f", "fd")], ids=str)
def test_a_compiled_graph_gives_the_same_results(block, recipe, device):
    block = replace(block, recipe=recipe)
    torch.compiler.reset()
    compiled = torch.compile(block.ours, backend="aot_eager", fullgraph=True)
    tensors = operands(block, device)
    torch.testing.assert_close(*(results_and_gradients(f, tensors) for f in (compiled, block.ours)))
