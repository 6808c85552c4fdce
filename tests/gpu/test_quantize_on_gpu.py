"""`quantize` through the launcher: large matrices, streams, graphs and chains."""

import pytest
import torch

from tests.support.quantized_kernels import bits, uneven
from torch_cutlass import quantize
from torch_cutlass.planner.launcher.quantizing import BLOCKS

E4M3 = torch.float8_e4m3fn


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.stride() == wanted.stride()
        assert torch.equal(bits(result), bits(wanted))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_many_waves_match_the_reference(block):
    x = uneven(2176, 4104, torch.bfloat16)
    expected = quantize(x, E4M3, block, True)
    assert_same(quantize(x.cuda(), E4M3, block, True), expected)
    assert_same(quantize(x.cuda(), E4M3, block), expected[:2])


def test_a_graph_captures_the_first_call_and_follows_its_input():
    x = torch.ones(301, 517, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [quantize(x, torch.int8, block, True) for block in BLOCKS]
    # The second input is the smaller, so maxima that are left over would show.
    for size in (1000, 1):
        values = uneven(*x.shape, x.dtype) * size
        x.copy_(values)
        graph.replay()
        for block, result in zip(BLOCKS, results, strict=True):
            assert_same(result, quantize(values, torch.int8, block, True))


def test_each_call_of_a_chain_sees_the_one_before():
    """Scales are quantized again, with no other kernel in between."""

    def chain(x):
        for block in ((1, 128), (128, 1), (1, -1), None):
            x = quantize(x, E4M3, block, True)[1]
        return x

    x = uneven(2048, 2048, torch.float32)
    with torch.cuda.stream(torch.cuda.Stream()):
        on_gpu = [x.cuda(), x.cuda() / 64]
        results = torch.cat([chain(on_gpu[i % 2]) for i in range(100)]).cpu()
    assert torch.equal(results, torch.cat([chain(x), chain(x / 64)]).repeat(50, 1))


@pytest.mark.exclusive
def test_quantizes_past_two_to_the_32():
    x = torch.empty(66_048, 65_536, dtype=torch.bfloat16, device="cuda").normal_()
    rows, columns = x[-128:].cpu(), x[:, -128:].T.cpu()
    for block in ((1, -1), (1, 128)):
        results = quantize(x, E4M3, block, True)
        expected = (*quantize(rows, E4M3, block), *quantize(columns, E4M3, block))
        results += quantize(x, E4M3, block)
        for result, wanted in zip(results, (*expected, *expected[:2]), strict=True):
            assert torch.equal(bits(result[-128:]), bits(wanted))
        del results
