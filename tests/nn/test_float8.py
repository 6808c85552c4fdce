"""`Float8Linear`, against FP64 products of the exact and of the quantized operands."""

from collections import Counter
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from tests.support.cases import Calls, assert_exact, integers, normal, wide
from tests.support.compiling import compiled, interpreted
from torch_cutlass import quantize
from torch_cutlass.nn import Float8Linear
from torch_cutlass.ops.float8 import nodes
from torch_cutlass.ops.float8.operands import STRAIGHT

FP8 = torch.float8_e4m3fn
BLOCKS = {"row": ((1, -1), (1, -1)), "block": ((1, 128), (128, 128))}
# Each operand of a product is off by about 2.7% of itself.
FP8_ERROR = 0.045

each_recipe = pytest.mark.parametrize("recipe", BLOCKS)


def step(layer, x, grad, call=None):
    """The result, then the gradients of the input and the parameters."""
    layer.zero_grad()
    x = x.detach().requires_grad_()
    out = layer(x) if call is None else call(x)
    out.backward(grad.to(out))
    return [out.detach(), x.grad, *(parameter.grad for parameter in layer.parameters())]


def rounded(x, block):
    q, scale = quantize(x.detach().cpu(), FP8, block)
    for axis, extent in enumerate(block):
        scale = scale.repeat_interleave(x.shape[axis] if extent == -1 else extent, axis)
    return q.double() * scale[: x.shape[0], : x.shape[1]]


def error(actual, expected):
    return (wide(actual).view_as(expected) - expected).norm() / expected.norm()


@each_recipe
@pytest.mark.parametrize("sizes", [(384, 256, 272), (267, 203, 131)], ids=["aligned", "ragged"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_all_three_products_follow_the_recipe(recipe, sizes, dtype, device):
    m, k, n = sizes
    layer = Float8Linear(k, n, device=device, dtype=dtype, recipe=recipe)
    x, grad = (normal(m, size, dtype=dtype, device=device) for size in (k, n))
    actual = step(layer, x.view(3, -1, k), grad.view(3, -1, n))
    assert {result.dtype for result in actual} == {dtype}

    def products(rounding):
        (tokens, weights), weight = BLOCKS[recipe], layer.weight
        return (
            rounding(x, tokens) @ rounding(weight, weights).T + wide(layer.bias),
            rounding(grad, tokens) @ rounding(weight.T, weights).T,
            rounding(grad.T, tokens) @ rounding(x.T, tokens).T,
            wide(grad).sum(0),
        )

    for ours, same, exact in zip(
        actual, products(rounded), products(lambda x, _: wide(x)), strict=True
    ):
        assert error(ours, same) < 2**-8  # The result's rounding, and the tensor cores' sums.
        assert error(ours, exact) < FP8_ERROR


@each_recipe
@pytest.mark.parametrize(
    "shape", [(144,), (1, 144), (0, 144), (2, 0, 144), (2, 3, 5, 144)], ids=str
)
def test_any_leading_axes(recipe, shape, device):
    layer = Float8Linear(144, 40, device=device, dtype=torch.bfloat16, recipe=recipe)
    plain = torch.nn.Linear(144, 40, dtype=torch.float64)
    plain.load_state_dict(layer.state_dict())
    x, grad = normal(*shape, device=device), normal(*shape[:-1], 40, device=device)
    for ours, exact in zip(step(layer, x, grad), step(plain, wide(x), grad), strict=True):
        assert ours.shape == exact.shape
        assert (wide(ours) - exact).norm() <= 1.5 * FP8_ERROR * exact.norm()


def test_a_summed_result_may_first_change_in_place(device):
    layer = Float8Linear(32, 16, False, device)
    layer.weight.detach().copy_(448 * integers(16, 32))
    x = (448 * integers(48, 32, dtype=torch.float32, device=device)).requires_grad_()
    layer(x).add_(1).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(48, 32))
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(16, 32))


@pytest.mark.parametrize(("needs_x", "needs_weight"), [*product([True, False], repeat=2)])
def test_each_tensor_is_quantized_once_and_saved_in_fp8(needs_x, needs_weight):
    layer, saved = Float8Linear(32, 16, recipe="block", fast_accum=True), []
    layer.weight.requires_grad_(needs_weight)
    x, grad = normal(48, 32).requires_grad_(needs_x), normal(48, 16)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with hooks, Calls() as calls:
        layer(x).backward(grad)
    products = needs_x + needs_weight
    expected = Counter(
        _quantize_tokens=1 + bool(products), _quantize_weights=1, scaled_gemm=1 + products, sum=1
    )
    assert Counter(calls.names) == expected
    assert [x.dtype for x in saved] == [FP8, torch.float32] * products


@each_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_sets_the_result_and_leaves_fp32_gradients(recipe, dtype, device):
    layer = Float8Linear(160, 48, device=device, recipe=recipe)
    x, grad = torch.randn(80, 160, device=device), normal(80, 48, dtype=dtype, device=device)
    out, *gradients = step(layer, x, grad, torch.autocast(device, dtype)(layer.forward))
    wide_out, *expected = step(layer, x, grad)
    assert out.dtype == dtype
    assert error(out, wide(wide_out)) < 2**-8
    torch.testing.assert_close(gradients, expected)


@each_recipe
def test_checkpointing_and_no_grad_give_the_same_bits(recipe, device):
    layer = Float8Linear(160, 48, device=device, dtype=torch.bfloat16, recipe=recipe)
    x, grad = normal(80, 160, device=device), normal(80, 48, device=device)
    expected = step(layer, x, grad)
    for reentrant in (False, True):
        actual = step(layer, x, grad, lambda x, r=reentrant: checkpoint(layer, x, use_reentrant=r))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode(), Calls() as calls:
            assert_exact(layer(x), wide(expected[0]))
    assert [x for each in calls.arguments for x in each if isinstance(x, int)] == [STRAIGHT] * 2


@each_recipe
def test_one_compiled_graph_serves_every_number_of_rows(recipe, device):
    layer = Float8Linear(160, 48, False, device, torch.bfloat16, recipe=recipe)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    ours = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    # PyTorch treats a size of 1 apart, and up to 128 rows have one block of scales.
    for rows in (65, 512, 203) if recipe == "block" else (8, 17, 512):
        x, grad = normal(2, rows, 160, device=device), normal(2, rows, 48, device=device)
        torch.testing.assert_close(step(layer, x, grad, ours), step(layer, x, grad), rtol=0, atol=0)
    assert counter.frame_count == 1


def test_the_backend_saves_fp8_for_backward(device):
    layer = Float8Linear(160, 48, device=device, dtype=torch.bfloat16)
    x, grad = normal(64, 160, device=device), normal(64, 48, device=device)
    with interpreted() as graphs:
        torch.testing.assert_close(step(layer, x, grad, compiled(layer)), step(layer, x, grad))
    inputs = [node.meta["val"].dtype for node in graphs[1].find_nodes(op="placeholder")]
    assert Counter(inputs) == {FP8: 2, torch.float32: 2, torch.bfloat16: 1}


def test_fast_accumulation_is_for_the_forward_product_only(monkeypatch):

    asked, real = [], nodes._scaled_gemm

    def spy(*args, **kwargs):
        asked.append(kwargs["fast_accum"])
        return real(*args, **kwargs)

    monkeypatch.setattr(nodes, "_scaled_gemm", spy)
    for fast_accum in (False, True):
        step(Float8Linear(16, 16, fast_accum=fast_accum), torch.ones(2, 16), torch.ones(2, 16))
    assert asked == [False, False, False, True, False, False]


def test_what_cannot_work_raises():
    layer, x = Float8Linear(16, 8), torch.randn(4, 16, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="setup_context"):
        torch.func.jvp(layer, (x,), (x,))
    with pytest.raises(RuntimeError, match=r"torch.float64 of shape \(4, 16\), but must be"):
        layer(x.double())
    with pytest.raises(RuntimeError, match=r"shape \(4, 17\), but .* \(\.\.\., 16\)"):
        layer(F.pad(x, (0, 1)))
    with pytest.raises(ValueError, match="recipe is 'tensor', but must be 'row' or 'block'"):
        Float8Linear(16, 8, recipe="tensor")
