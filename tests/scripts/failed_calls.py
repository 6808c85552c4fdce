"""Frees each operand of each op, and interrupts planning. A fault here may end the process."""

import signal
from unittest.mock import patch

import pytest
import torch

from tests.support.capabilities import built_kernels, this_gpu
from tests.support.op_table import OPS
from torch_cutlass import linear
from torch_cutlass.runtime import dispatch
from torch_cutlass.runtime.devices import has_run
from torch_cutlass.runtime.settings import forget_plans
from torch_cutlass.testing.cases import Size


def freed_storages(op):
    operands = op.operands(Size(24, 64, 128))
    op.check(operands)
    for name, x in operands.items():
        for kept_bytes in (0, x.element_size() * (x.numel() // 2)):
            freed = x.clone()
            freed.untyped_storage().resize_(kept_bytes)
            # Making a view of it, PyTorch may notice first.
            with pytest.raises(RuntimeError, match="storage"):
                op.run(operands | {name: freed})
    op.check(operands)


def plan_until_the_alarm(x):
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    for k in range(1, x.shape[1]):
        linear(x[:, :k], x[:, :k])


def signals(x):
    for kind in (KeyboardInterrupt, SystemExit, TimeoutError) * 3:

        def interrupt(*_, kind=kind):
            raise kind

        signal.signal(signal.SIGALRM, interrupt)
        forget_plans()
        with pytest.raises(kind):
            plan_until_the_alarm(x)


def exceptions(x):
    """The backward pass is on a thread of PyTorch's."""
    leaf = x.clone().requires_grad_()
    out = linear(leaf, x)
    compiled = torch.compile(lambda x: linear(x, x), backend="aot_eager", fullgraph=True)
    calls = (
        lambda: linear(x, x),
        lambda: torch.ops.cutlass.linear(x, x),
        lambda: linear(leaf, x),
        lambda: torch.autograd.grad(out, leaf, torch.ones_like(out), retain_graph=True)[0],
        lambda: compiled(x),
    )
    for call in calls:
        expected = call()
        for kind in (KeyboardInterrupt, MemoryError):
            forget_plans()
            with patch.object(dispatch, "_plan", side_effect=kind), pytest.raises(kind):
                call()
            assert torch.equal(call(), expected)


def main():
    torch.set_num_threads(1)
    # Only Hopper has a kernel for every op.
    for op in OPS if has_run(this_gpu()) else OPS[:4]:
        if op.is_built(built_kernels()):
            freed_storages(op.on("cuda"))
    x = torch.ones(64, 1024, dtype=torch.bfloat16, device="cuda")
    exceptions(x)
    signals(x)
    assert linear(x, x).eq(1024).all()
    print("done")


if __name__ == "__main__":
    main()
