"""What only a GPU shows of `nn.Experts`: graphs, synchronisation, repeated bits and Inductor."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.cases import assert_as_accurate, normal
from tests.support.experts_cases import (
    as_function,
    errors_in_float8,
    expert_by_expert,
    layer,
    routed,
    step,
)
from torch_cutlass import convert
from torch_cutlass.runtime.dispatch import record_plans

DEVICE = "cuda"
WIDTH = 256


@pytest.fixture(params=[None, "fp8", "fp8_block"])
def module(request):
    return convert(layer(16, WIDTH, 128, dtype=torch.bfloat16, device=DEVICE), request.param)


def batch(module, count):
    return *routed(module, count, k=4), normal(count, WIDTH, device=DEVICE)


def test_a_graph_replays_with_new_routing(module):
    for count in (2, 1500):
        inputs, graph = batch(module, count), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = step(module, *inputs)
        for change in (torch.clone, lambda ids: ids // 8 * 15, lambda ids: ids - 12, torch.neg):
            tokens, ids, weights, grad = batch(module, count)
            for old, new in zip(inputs, (tokens, change(ids), weights, grad), strict=True):
                old.copy_(new)
            graph.replay()
            assert_close(results, step(module, *inputs), rtol=0, atol=0)


def test_steps_repeat_their_bits_and_never_wait_for_the_gpu(module):
    for count in (2, 1500):
        inputs = batch(module, count)
        torch.cuda.set_sync_debug_mode("error")
        try:
            first, *others = [step(module, *inputs) for _ in range(10)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_close(others, [first] * len(others), rtol=0, atol=0)


def test_many_experts_with_few_rows_each():
    module = layer(300, 64, 32, dtype=torch.bfloat16, device=DEVICE)
    tokens, ids, weights = routed(module, 100, k=8)
    with record_plans() as records:
        inputs = [tokens, weights, *module.parameters()]
        assert_as_accurate(as_function(module, ids), expert_by_expert(ids), inputs)
    assert any(record.plan.kernel for record in records)


@pytest.mark.parametrize("precision", ["fp8", "fp8_block"])
@pytest.mark.parametrize("count", [5, 4001])
def test_a_large_fp8_layer_errs_as_its_recipe_does(precision, count):
    module = convert(layer(24, 1024, 768, dtype=torch.bfloat16, device=DEVICE), precision)
    tokens, ids, weights = routed(module, count, k=8)
    with record_plans() as records:
        errors = errors_in_float8(module, tokens, ids - 1, weights, torch.randn_like(tokens))
    assert [ours / theirs for ours, theirs in errors if not ours <= 1.3 * theirs] == []
    kernels = [record.plan.kernel for record in records if record.plan.kernel]
    assert ["e4m3" in name for name in kernels] == [True] * 6


def test_inductor_gives_the_bits_of_eager_mode(module):
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for count in (40, 700):
        inputs = batch(module, count)
        assert_close(step(compiled, *inputs), step(module, *inputs), rtol=0, atol=0)
