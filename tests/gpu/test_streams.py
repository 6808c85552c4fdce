"""Streams, threads, CUDA graphs and launches that overlap."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.capabilities import needs_kernel
from tests.support.cases import normal, run_python
from tests.support.op_fixtures import each_op, op_fixture  # noqa: F401
from tests.support.op_table import DECODE, RAGGED, SIZES, assert_same_bits, overwrite
from tests.support.support_kernels import SupportKernels
from torch_cutlass import gemm_, linear, options
from torch_cutlass.runtime.launcher import installed_launcher
from torch_cutlass.runtime.settings import forget_plans
from torch_cutlass.testing.cases import Size

each_size = pytest.mark.parametrize("sizes", SIZES, ids=str)


def stall(cycles=50_000_000):
    """Keeps the stream busy for tens of milliseconds, so that launches queue up behind it."""
    torch.cuda._sleep(cycles)


def assert_all_right(op, runs, tensors):
    op.assert_right(runs[0], tensors)
    assert_same_bits(runs)


@each_size
@each_op()
def test_an_op_waits_its_turn_on_a_side_stream(op, sizes):
    tensors, late = op.tensors(sizes), op.tensors(sizes)
    op.run(tensors)  # Planning and loading would outlast the stall.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        overwrite(tensors, late)
        op.assert_right(op.run(tensors), late)


@each_size
@each_op()
def test_a_replayed_graph_reads_new_inputs_and_harms_nothing(op, sizes):
    tensors, graph = op.tensors(sizes), torch.cuda.CUDAGraph()
    forget_plans()
    with torch.cuda.graph(graph):
        results = op.run(tensors)
    larger = op.tensors(sizes._replace(m=2 * sizes.m, n=sizes.n + 64))
    larger_results = op.run(larger)
    # The second replay starts from the workspace that the first one left.
    for _ in range(2):
        overwrite(tensors, op.tensors(sizes))
        graph.replay()
    op.assert_right(results, tensors)
    op.assert_right(larger_results, larger)


@pytest.mark.parametrize("family", ["any", "cutlass"])
@pytest.mark.parametrize("place", ["capture", "thread"])
def test_first_use_in_an_awkward_place(place, family):
    assert "gemm" in run_python("first_use.py", place, family).split()


@each_op()
def test_eight_threads_on_eight_streams(op):
    problems = [op.tensors(sizes) for sizes in (DECODE, RAGGED, Size(136, 64, 2048), RAGGED) * 2]
    torch.cuda.synchronize()
    forget_plans()

    def work(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [op.run(tensors) for _ in range(4)]

    with ThreadPoolExecutor(len(problems)) as pool:
        runs_of_each = list(pool.map(work, problems))
    torch.cuda.synchronize()
    for runs, tensors in zip(runs_of_each, problems, strict=True):
        assert_all_right(op, runs, tensors)


class EagerCopier(SupportKernels):
    """The launcher's copy lets the next kernel start before it has written. PyTorch's does not."""

    def __init__(self):
        self.library = installed_launcher().library
        self.dependent_launch = torch.cuda.get_device_capability() >= (9, 0)

    def stream(self):
        return torch.cuda.current_stream().cuda_stream

    def overwrite(self, x, other):
        self.copy(*(dense.as_strided([dense.numel()], [1]) for dense in (other, x)))


@pytest.mark.parametrize("sizes", [DECODE, Size(264, 256, 512)], ids=str)
@each_op()
def test_a_launch_sees_each_tensor_as_the_one_before_left_it(op, sizes):
    first, second = op.operands(sizes), op.operands(sizes)
    tensors = {name: x.clone() for name, x in first.items()}
    copier, runs = EagerCopier(), {name: [] for name in tensors}
    op.run(tensors)  # Planning and loading would outlast the stall.
    stall()
    for name, x in tensors.items():
        for version in (second, first) * (100 // len(tensors)):
            copier.overwrite(x, version[name])
            runs[name].append(op.run(tensors))
    for name in tensors:
        assert_all_right(op, runs[name][::2], first | {name: second[name]})
        assert_all_right(op, runs[name][1::2], first)


@pytest.mark.parametrize("m", [8, 264])
def test_a_chain_of_launches_sees_each_new_weight(m, each_family):
    start, weight = normal(m, 1024, device="cuda"), normal(1024, 1024, device="cuda")
    factors = normal(5, 1024, 1024, device="cuda", scale=1024**-0.5).unbind()

    def chain(after_each_call):
        x = start
        for step in range(200):
            gemm_(weight, factors[step % 4], factors[4], beta=0)
            after_each_call()
            x = linear(x, weight)
            after_each_call()
        return x

    expected = chain(torch.cuda.synchronize)
    stall()
    assert torch.equal(chain(lambda: None), expected)
    assert expected.isfinite().all()
    assert expected.any()


@each_op()
def test_a_long_k_finishes_while_most_sms_are_held(op):
    needs_kernel("a kernel that keeps to a margin", family="dsl", is_blackwell=False)
    problems = [op.tensors(sizes) for sizes in (Size(16, 256, 8192), Size(96, 256, 8192))]
    hog = torch.zeros(8192, 32768, dtype=torch.bfloat16, device="cuda")
    side = torch.cuda.Stream()

    def beside_the_hog(tensors):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), options(family=None, sm_margin=8):
            linear(hog, hog)
        stall(200_000)
        results = op.run(tensors)
        torch.cuda.current_stream().wait_stream(side)
        return results

    for tensors in problems:
        beside_the_hog(tensors)  # Planning and loading would outlast the stall.
        stall()
        op.assert_right(beside_the_hog(tensors), tensors)
