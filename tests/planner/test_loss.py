"""The plans of a loss's products, run by the emulator."""

import pytest
import torch

from tests.support.emulator.gpu import EmulatedGpu
from tests.support.loss_cases import head_operands, use_short_chunks
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.dsl.scheduler import StreamKSplit, TileScheduler
from torch_cutlass.ops.loss.linear_softmax import sweep
from torch_cutlass.ops.loss.softmax import Settings

# tests/support/softmax_kernels.py runs the code of these.
ROW_PASSES = ("_softmax_statistics", "_softmax_gradient_", "_scale_rows_", "_combine_rows_grad")
ROW_PASSES += ("_order_rows", "_start_terms", "_raise_shifts", "_row_losses_")


class OnlyProducts(EmulatedGpu):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ROW_PASSES:
            return op(*args, **kwargs or {})
        return super().__torch_dispatch__(op, types, args, kwargs)


@pytest.mark.parametrize(
    ("gpu", "arch", "dtype", "softcap", "first"),
    [
        ("H100", 90, torch.bfloat16, None, "biased_softmax_gemm"),
        ("H100", 90, torch.bfloat16, 3.0, "capped_softmax_gemm"),
        ("H100", 90, torch.float16, None, "limited_gemm"),
        ("A100", 80, torch.float16, None, "gemm"),
    ],
)
def test_the_plans_give_the_references_results(monkeypatch, gpu, arch, dtype, softcap, first):
    """The second chunk has a few rows that count, and the third none."""
    x, weight, bias, target = head_operands(1600, dtype=dtype)
    x[3] *= 100
    target[1000:] = -100
    use_short_chunks(monkeypatch, 544)
    settings = Settings(-100, softcap=softcap, moments=True, classes=len(weight))
    arguments = x, weight, bias, target, None, torch.rand(1600), None, [True] * 3, True, False
    monkeypatch.setattr("torch_cutlass.runtime.operators.has_run", lambda gpu: True)
    with OnlyProducts(monkeypatch, list(Manifest(archs=[arch])), gpu=gpu) as emulated:
        found = sweep(*arguments, *settings)
    for x, y in zip(found, sweep(*arguments, *settings), strict=True):
        assert (x.double() - y.double()).norm() <= 2e-3 * y.double().norm()
    plans = [plan for plan in emulated.plans if plan.spec]
    assert plans[0].spec.op == first
    assert arch < 90 or all(x.spec.limited_axis and not x.copies for x in plans)


@pytest.mark.parametrize("tiles", [0, 1, 7])
def test_a_split_that_is_cut_has_only_whole_tiles(tiles):
    split = StreamKSplit(tiles=10, k_steps=9, workers=4, whole_tiles=8, stream_k_workers=4)
    assert split.cut(False, tiles, 3) == split
    workers = [TileScheduler(split.cut(True, tiles, 3), worker) for worker in range(4)]
    work = [each.work_tile(index) for each in workers for index in range(each.length)]
    assert sorted((x.tile, x.first_step, x.steps) for x in work) == [
        (i, 0, 3) for i in range(tiles)
    ]
    assert not any(each.work_tile(each.length).steps for each in workers)
