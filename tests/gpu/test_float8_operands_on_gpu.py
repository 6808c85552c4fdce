"""The operands of FP8 training through the launcher: large matrices, graphs and chains."""

import pytest
import torch

from tests.support.operand_kernels import (
    BOTH,
    assert_nearest,
    assert_quantizes,
    every_recipe,
    exact_gate,
)
from tests.support.quantized_kernels import bits, uneven
from torch_cutlass import quantize
from torch_cutlass.ops.float8.operands import (
    FP8,
    GROUPS,
    STRAIGHT,
    WIDE,
    of_hidden,
    of_pre_gradient,
    of_tokens,
    of_weights,
)

BF16 = torch.bfloat16


def pairs(forms):
    return [*forms.straight, *forms.transposed]


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(bits(result), bits(wanted))


@every_recipe
def test_many_waves_match_the_reference(recipe):
    x, (block, weight_block) = uneven(4232, 2184, BF16), GROUPS[recipe]
    assert_quantizes(pairs(of_tokens(x.cuda(), recipe, BOTH)), x, block, BOTH)
    by_rows = x.cuda().split([3000, 616, 616])
    for weights in (by_rows, [each.T.contiguous().T for each in by_rows]):
        assert_quantizes(pairs(of_weights(weights, recipe, BOTH)), x, weight_block, BOTH)


@every_recipe
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_many_waves_of_a_gate_quantize_its_wide_values(recipe, activation):
    grad, pre = uneven(4232, 2176, BF16).cuda(), torch.randn(4232, 4352, device="cuda").to(BF16)
    gate, block = (pre, activation, "gate_first", recipe), GROUPS[recipe][0]
    hidden = of_hidden(*gate, BOTH + WIDE)
    gradient, hidden_t = of_pre_gradient(grad, *gate, BOTH + WIDE, True)
    alone = of_hidden(*gate, STRAIGHT), of_pre_gradient(grad, *gate, STRAIGHT, False)[0]
    exact = exact_gate(grad[::17].cpu(), pre[::17].cpu(), activation, "gate_first")
    for forms, straight, right in zip((hidden, gradient), alone, exact, strict=True):
        assert_nearest(forms.wide[::17], *right)
        assert_same(pairs(forms), quantize(forms.wide, FP8, block, True))
        assert_same(straight.straight, forms.straight)
    assert_same(hidden_t, hidden.transposed)


@every_recipe
def test_a_graph_captures_the_first_call_and_follows_its_input(recipe):
    grad, pre = torch.ones(301, 517, device="cuda"), torch.ones(301, 1034, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forms, _ = of_pre_gradient(grad, pre, "relu", "up_first", recipe, BOTH + WIDE, True)
    # The second input is the smaller, so maxima that are left over would show.
    for size in (1000, 1):
        values = uneven(*grad.shape, grad.dtype) * size, torch.randn(pre.shape)
        grad.copy_(values[0])
        pre.copy_(values[1])
        graph.replay()
        assert_nearest(forms.wide, *exact_gate(*values, "relu", "up_first")[1])
        assert_quantizes(pairs(forms), forms.wide, GROUPS[recipe][0], BOTH)


def test_each_call_of_a_chain_sees_the_one_before():
    """Each quantizes the last one's wide result, with no other kernel in between."""

    def chain(x):
        for recipe, wanted in (("row", BOTH), ("block", BOTH), ("row", STRAIGHT)):
            x = of_hidden(x, "relu", "gate_first", recipe, wanted + WIDE).wide
        return of_tokens(x, "row", BOTH).transposed[1]

    x = (1 + torch.rand(2048, 2048)).to(BF16)
    with torch.cuda.stream(torch.cuda.Stream()):
        on_gpu = [x.cuda(), x.cuda() / 2]
        results = torch.cat([chain(on_gpu[i % 2]) for i in range(100)]).cpu()
    assert torch.equal(results, torch.cat([chain(x), chain(x / 2)]).repeat(50, 1))


@pytest.mark.exclusive
@every_recipe
def test_a_gradient_past_two_to_the_32(recipe):
    pre = torch.empty(131_200, 32_768, dtype=BF16, device="cuda").normal_()
    grad, gate = pre[:, 8192:-8192], ("relu", "gate_first", recipe)
    last_rows = of_pre_gradient(grad[-128:].cpu(), pre[-128:].cpu(), *gate, STRAIGHT, False)[0]
    last_columns = grad[:, -128:], torch.cat([pre[:, 16_256:16_384], pre[:, -128:]], 1)
    of_columns, of_hidden_values = of_pre_gradient(
        *(x.cpu() for x in last_columns), *gate, BOTH, True
    )
    alone = of_pre_gradient(grad, pre, *gate, STRAIGHT, False)[0].straight
    assert_same((x[-128:] for x in alone), last_rows.straight)
    del alone
    forms, hidden_t = of_pre_gradient(grad, pre, *gate, BOTH, True)
    expected = [*last_rows.straight, *of_columns.transposed, *of_hidden_values]
    assert_same((x[-128:] for x in (*pairs(forms), *hidden_t)), (x[-128:] for x in expected))
