"""Memory that runs out, and memory that must not grow."""

import gc
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch

from tests.support.cases import run_python
from tests.support.op_fixtures import each_op, op_fixture  # noqa: F401
from tests.support.op_table import RAGGED
from torch_cutlass import gemm

MIB = 1 << 20
# A bf16 square of this side takes 512 MiB.
SIDE = 16384


@contextmanager
def room_for(spare_bytes):
    gc.collect()  # Or an earlier test's tensors might be freed inside the block.
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare_bytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def every_cached_block():
    """The allocator keeps blocks of up to 1 MiB apart from larger ones."""
    blocks = []
    for size in sorted([MIB + 512, *(512 << shift for shift in range(20))], reverse=True):
        with suppress(torch.OutOfMemoryError):
            while True:
                blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    return blocks


@each_op()
def test_an_op_raises_pytorchs_error_and_then_works(op):
    operands = op.operands(RAGGED)
    with room_for(0):
        blocks = every_cached_block()
        with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate"):
            op.run(operands)
        blocks.clear()
    op.check(operands)


def ones(rows, columns):
    return torch.ones(1, 1, dtype=torch.bfloat16, device="cuda").expand(rows, columns)


def as_a_gradient(a, b):
    x = ones(len(a), b.shape[1]).requires_grad_()
    out = gemm(x, b.T)
    return lambda: torch.autograd.grad(out, x, a, retain_graph=True)[0]


# Each makes a function that multiplies `a` by `b`.
WAYS = {
    "eager": lambda a, b: partial(gemm, a, b),
    "inference": lambda a, b: partial(torch.inference_mode()(gemm), a, b),
    "recorded": lambda a, b: partial(gemm, a, b.requires_grad_()),
    "backward": as_a_gradient,
    "compiled": lambda a, b: partial(torch.compile(gemm, fullgraph=True, dynamic=False), a, b),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("large", ["result", "workspace"])
def test_the_error_is_pytorchs_wherever_the_call_is(large, way):
    """The workspace is a copy of `a`, which has no unit stride."""
    n, k = (SIDE, 8) if large == "result" else (8, SIDE)
    call = WAYS[way](ones(SIDE, k), ones(k, n))
    assert (call() == k).all()
    with room_for(64 * MIB):
        with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 512\.00 MiB"):
            call()
        assert (gemm(ones(8, 8), ones(8, 8)) == 8).all()
    assert (call() == k).all()


@pytest.mark.exclusive
def test_a_million_calls_leave_memory_flat():
    assert "flat" in run_python("-m", "tests.gpu.soak").split()
