"""The platform's switches, and calls that end before their launch."""

from contextlib import contextmanager

import pytest
import torch

from tests.support.capabilities import this_gpu
from tests.support.cases import integers, run_python
from tests.support.op_fixtures import each_op, op_fixture  # noqa: F401
from tests.support.op_table import DECODE
from torch_cutlass import gemm, linear, options
from torch_cutlass.runtime.dispatch import record_plans
from torch_cutlass.testing.cases import Size


@contextmanager
def carved_out(sms):
    torch._C._set_sm_carveout_experimental(sms)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)


@pytest.mark.parametrize("way", ["context", "stream"])
def test_ops_keep_to_a_green_context(way):
    output = run_python("green_contexts.py", way)
    print(output)
    assert output.split()[-1] == "done"


def test_freed_storages_and_interrupts_raise_and_the_next_call_works(capfd):
    assert run_python("failed_calls.py").split()[-1] == "done"
    assert "Exception ignored" not in capfd.readouterr().err


def test_running_out_of_memory_prints_nothing(capfd):
    a = torch.ones(1 << 20, 8, device="cuda", dtype=torch.bfloat16)
    with pytest.raises(torch.OutOfMemoryError):
        gemm(a, a.T)
    assert capfd.readouterr().err == ""
    assert gemm(a[:8], a[:8].T).eq(8).all()


def test_nvidias_override_turns_tf32_off(monkeypatch):
    x, weight = torch.randn(2, 1024, 1024, device="cuda").unbind()
    exact = x.double() @ weight.double().T
    torch.set_float32_matmul_precision("high")
    try:
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert (linear(x, weight) - exact).norm() < 1e-5 * exact.norm()
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_carveout_shrinks_the_grid(has_run):
    if not has_run:
        pytest.skip("needs a persistent kernel")
    x = integers(4096, 32, device="cuda")
    with record_plans() as calls:
        for carveout in (None, 32, None):
            with carved_out(carveout):
                assert torch.equal(linear(x, x).double(), x.double() @ x.double().T)
    whole, carved = (
        call.plan.steps[-1].arguments.schedule.workers * call.plan.spec.cluster_size
        for call in calls
    )
    assert carved <= this_gpu().sms - 32 < whole


@each_op()
def test_every_op_runs_under_any_carveout(op):
    sms = this_gpu().sms
    for carveout, sizes in ((32, DECODE), (sms - 1, Size(136, 136, 512))):
        with carved_out(carveout):
            op.check(op.tensors(sizes))


@pytest.mark.parametrize("n", [256, 4096])
def test_the_carveout_keeps_the_bits_of_batch_invariant(n):
    x, weight = (torch.randn(rows, 8192, device="cuda").bfloat16() for rows in (300, n))
    with options(batch_invariant=True):
        usual = linear(x, weight)
        with carved_out(100):
            assert torch.equal(linear(x, weight), usual)
            assert torch.equal(linear(x[:1], weight), usual[:1])
