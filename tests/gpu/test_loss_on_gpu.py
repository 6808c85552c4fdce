"""A loss at a real size, in a CUDA graph, and with a target that is out of range."""

import subprocess
import sys

import pytest
import torch

from tests.support.loss_cases import (
    check_loss,
    head_operands,
    with_gradients,
)
from torch_cutlass import linear_cross_entropy

BF16 = torch.bfloat16


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("counted", [12000, 5000, 300])
def test_several_chunks_of_a_real_head(dtype, counted):
    x, weight, _, target = head_operands(12000, 50257, 768, dtype=dtype, device="cuda")
    x[7] *= 100
    target[counted:] = -100
    check_loss(x, weight, None, target, pull=1e3)
    first, second = (with_gradients(linear_cross_entropy, x, weight, None, target) for _ in "ab")
    assert all(map(torch.equal, first, second))


def test_a_graph_replays_with_other_targets_and_logits():
    x, weight, bias, target = head_operands(3000, 4001, 128, dtype=BF16, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = with_gradients(linear_cross_entropy, x, weight, bias, target)
    for counted, gain in ((3000, 1), (10, 1), (2000, 100)):
        target.random_(4001)[counted:] = -100
        x[5] *= gain
        graph.replay()
        fresh = with_gradients(linear_cross_entropy, x, weight, bias, target)
        assert all(map(torch.equal, captured, fresh))


def test_the_host_never_waits_and_memory_is_bounded():
    x, weight, _, target = head_operands(100_000, 50257, 64, dtype=BF16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for reduction in ("mean", "none"):
            with_gradients(linear_cross_entropy, x, weight, None, target, reduction=reduction)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 1.25 * 2**30


def test_a_target_out_of_range_fails_an_assertion():
    program = (
        "import torch, torch_cutlass; x = torch.ones(4, 8).cuda().bfloat16();"
        "print(torch_cutlass.linear_cross_entropy(x, x, torch.arange(1, 5).cuda()))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert b"device-side assert" in done.stderr
