"""Fused projections in FP8, against the same recipe applied layer by layer."""

from dataclasses import replace

import pytest
import torch

from tests.support.cases import Calls
from tests.support.projection_cases import BLOCKS, Block, error, results_and_gradients
from torch_cutlass.ops.float8 import operands as float8_operands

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
@pytest.mark.parametrize("kind", ["single", "gated"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_residual_joins_the_last_product(kind, autocast, recipe, device):
    """Under autocast it is FP32, and so is the result."""
    block = Block(kind, has_residual=True, recipe=recipe)
    tensors = block.tensors(torch.float32 if autocast else torch.bfloat16, scale=4, device=device)
    with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=autocast):
        with Calls() as calls:
            results = results_and_gradients(block.ours, tensors)
        residual = tensors.pop("residual")
        apart = block.ours(tensors)
    assert not {"add", "add_"} & set(calls.names)
    torch.testing.assert_close(results["out"], residual + apart, rtol=2**-7, atol=2**-6)
    assert torch.equal(results["residual"], results["out"].double().cos().to(residual.dtype))


@each_recipe
def test_frozen_weights_cost_nothing_beside_their_adapters(recipe, monkeypatch):
    block, forms = Block("gated", "", "fud", has_residual=True, recipe=recipe), []
    tensors = operands(block)
    for name in ("_of_tokens", "_of_hidden", "_of_pre_gradient"):

        def noted(*arguments, op=getattr(float8_operands, name)):  # noqa: B008
            forms.append(arguments[arguments.index(recipe) + 1])
            return op(*arguments)

        monkeypatch.setattr(float8_operands, name, noted)
    with Calls() as calls:
        results_and_gradients(block.ours, tensors, tensors.keys() - set("fud"))
    assert [wanted & float8_operands.TRANSPOSED for wanted in forms] == [0] * 4
    # Gate and up share their six thin products.
    counts = [calls.names.count(name) for name in ("scaled_gemm", "gemm", "linear")]
    assert counts == [4, 12, 0]


@each_recipe
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_fp32_adapters_beside_other_dtypes(dtype, autocast, recipe, device):
    block = Block("gated", "", "ud", has_residual=True)
    tensors = block.tensors(dtype, torch.float32, scale=4, device=device)
    exact = results_and_gradients(block.theirs, {n: x.double() for n, x in tensors.items()})
    narrow = replace(block, recipe=recipe)
    theirs = results_and_gradients(narrow.theirs, tensors)
    with torch.autocast(torch.device(device).type, torch.float16, enabled=autocast):
        ours = results_and_gradients(narrow.ours, tensors)
    for name, truth in exact.items():
        assert ours[name].dtype == theirs[name].dtype
        assert error(ours[name], truth) <= 1.3 * error(theirs[name], truth), name


@each_recipe
@pytest.mark.parametrize("block", [FULL, Block("merged", "f", "fd")], ids=str)
def test_a_compiled_graph_gives_the_same_results(block, recipe, device):
    block = replace(block, recipe=recipe)
    torch.compiler.reset()
    compiled = torch.compile(block.ours, backend="aot_eager", fullgraph=True)
    tensors = operands(block, device)
    torch.testing.assert_close(*(results_and_gradients(f, tensors) for f in (compiled, block.ours)))
