"""Plans at the limits of sizes, margins and GPUs."""

from dataclasses import replace

import pytest
import torch

from torch_cutlass import explain, options
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.plan import PlanError


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def blocks(plan):
    schedules = [step.arguments.schedule for step in plan.steps if step.entry == plan.kernel]
    return [each.workers * each.cluster_split * plan.spec.cluster_size for each in schedules]


@pytest.mark.parametrize(("k", "margin"), [(20, 16), (4096, 124)])
def test_a_margin_is_kept_even_where_that_is_slower(k, margin):
    with options(sm_margin=margin):
        plan = explain("gemm", meta(4096, k), meta(k, 4096), gpu="H100")
    assert plan.spec.uses_tma
    assert max(blocks(plan)) <= 132 - margin


def test_a_margin_that_no_kernel_can_keep_is_named():
    a = meta(4096, 4096, dtype=torch.int8)
    with options(sm_margin=131), pytest.raises(PlanError, match=r"no kernel can .* sm_margin=131"):
        explain("gemm", a, a.T, gpu="H100")


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_no_cluster_is_larger_than_the_gpu_holds(batch_invariant, monkeypatch):
    small = replace(GPUS["H100"], sms=16, resident_clusters=(16, 8, 4, 2, 2, 2, 0, 0))
    monkeypatch.setitem(GPUS, "slice", small)
    with options(batch_invariant=batch_invariant):
        plan = explain("gemm", meta(1, 8192), meta(64, 8192).T, gpu="slice")
    assert 1 < plan.steps[0].arguments.schedule.cluster_split <= 6


def test_a_k_that_cannot_be_rounded_up_is_refused():
    k = (1 << 31) - 1
    with pytest.raises(PlanError, match="K must be at most"):
        explain("gemm", meta(1, k), meta(k, 1), gpu="H100")


def test_the_16_bit_units_of_an_fp32_row_fit_32_bits():
    with options(family="dsl", sm_margin=8):
        plan = explain("gemm", meta(1, 8), meta(8, 1 << 30), out_dtype=torch.float32, gpu="H100")
    widths = [step.arguments.n for step in plan.steps if step.entry == plan.kernel]
    assert widths == [1 << 29, 1 << 29]


def test_a_grid_beyond_32_bits_is_refused():
    a, b = (
        meta(1, 2, 1 << 15).expand(1 << 28, -1, -1),
        meta(1, 1, 1 << 15).expand(1 << 28, -1, -1).mT,
    )
    with options(batch_invariant=True), pytest.raises(PlanError, match="smaller calls"):
        explain("gemm", a, b, gpu="H100")
