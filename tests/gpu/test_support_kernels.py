"""The launcher's own kernels, called through their entries, and what it finds out about a GPU."""

import pytest
import torch

from tests.support.launcher_kernels import LauncherKernels
from torch_cutlass.runtime.devices import describe
from torch_cutlass.runtime.launcher import installed_launcher


class TestOnTheGpu(LauncherKernels):
    device = "cuda"

    @pytest.fixture(autouse=True)
    def _library(self):
        self.library = installed_launcher().library
        self.dependent_launch = torch.cuda.get_device_capability() >= (9, 0)

    def stream(self):
        return torch.cuda.current_stream().cuda_stream

    def test_each_launch_of_a_chain_sees_the_one_before(self):
        start = torch.randint(-100, 100, (1, 1024, 1031), device="cuda").float()
        x, one = start.clone(), torch.ones((), device="cuda").expand_as(start)
        padded = torch.empty(1, 1024, 1032, device="cuda")[..., :1031]
        transposed = torch.empty(1, 1031, 1024, device="cuda").mT
        for _ in range(100):
            self.copy(x, padded)
            self.copy(padded, transposed)
            self.finish(transposed[None], bias=one, out=x)
        assert torch.equal(x, start + 100)

    def test_routes_more_than_a_grid_takes_at_once(self):
        self.check_zeroing([70_000, 70_000, 300_001], 400_000, 2, 400_000, 8)
        self.check_zeroing([i // 2 * 3 for i in range(128)], 200, 0, 96, 1024)

    @pytest.mark.exclusive
    def test_moves_rows_past_two_to_the_31(self):
        rows, ops = 2**19 + 8, torch.ops.cutlass
        x = torch.randint(-8, 9, (5, 4096), device="cuda").bfloat16()
        index = torch.arange(rows, device="cuda") % 5
        last = torch.arange(rows - 5, rows, device="cuda")
        for weights in (None, torch.ones(rows, device="cuda")):
            taken = ops._take_rows(x, index, weights)
            assert torch.equal(ops._combine_rows(taken, last[:, None]), x[index[-5:]])
            assert torch.equal(ops._take_rows(taken, last), x[index[-5:]])
            del taken

    @pytest.mark.exclusive
    @pytest.mark.parametrize("transposed", [False, True])
    def test_copies_past_two_to_the_32(self, transposed):
        m, n = 66_000, 65_537
        source = torch.empty(m * n, dtype=torch.uint8, device="cuda").random_()
        source = source.view(n, m).T if transposed else source.view(m, n)
        target = torch.zeros(m, n + 15, dtype=torch.uint8, device="cuda")
        self.copy(source, target[:, :n])
        for rows in (slice(0, 300), slice(32_700, 32_900), slice(-600, None)):
            assert torch.equal(target[rows, :n], source[rows])
        assert target[:, n:].eq(0).all()


def test_describes_the_gpu():
    gpu, properties = describe(0), torch.cuda.get_device_properties(0)
    assert (gpu.name, gpu.sms) == (properties.name, properties.multi_processor_count)
    assert 1e11 < gpu.bandwidth < 2e13
    assert len(gpu.resident_clusters) == (8 if gpu.arch >= 90 else 0)
    for size, clusters in enumerate(gpu.resident_clusters, 1):
        assert gpu.sms // 2 < size * clusters <= gpu.sms
