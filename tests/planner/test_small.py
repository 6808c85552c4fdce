"""When the planner picks the kernel for small products, and the narrow TF32 tiles."""

import pytest
import torch

from tests.support.cases import integers
from tests.support.plan_cases import A100, H100, Case, meta


def batched(batch, m, n, k, dtype=torch.bfloat16):
    return Case({"a": meta(batch, m, k, dtype=dtype), "b": meta(batch, k, n, dtype=dtype)})


@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("sizes", [(262144, 4, 4, 4), (8192, 49, 49, 32), (1, 1 << 20, 32, 3)])
def test_small_products_take_one_launch_and_no_copy(gpu, sizes):
    plan = batched(*sizes).plan(gpu=gpu)
    assert (plan.spec.schedule, plan.copies, len(plan.steps)) == ("small", (), 1)
    assert plan.steps[0].arguments.header.dependent_launch == (gpu is H100)
    assert batched(*sizes).plan(gpu=gpu, batch_invariant=True).spec.schedule != "small"


@pytest.mark.parametrize(
    "sizes", [(1, 4096, 4096, 4096), (1, 65536, 16, 4096), (1, 1 << 20, 128, 128), (3, 8, 8, 8)]
)
def test_other_products_keep_their_kernels(sizes):
    assert batched(*sizes).plan().spec.family == "dsl"


@pytest.mark.parametrize("allow_tf32", [False, True])
@pytest.mark.parametrize(("k", "is_small"), [(3, True), (33, False)])
def test_fp32_takes_it_only_for_a_short_k(k, is_small, allow_tf32):
    plan = batched(1, 300_000, 16, k, torch.float32).plan(allow_tf32=allow_tf32)
    assert (plan.spec.schedule == "small") == is_small


def test_a_small_weights_gradient_goes_in_chunks_of_k():
    case = Case({"a": integers(219_314, 8).T, "b": integers(219_314, 3)})
    plan = case.plan()
    assert (plan.spec.schedule, plan.copies, plan.steps[-1].entry) == ("small", (), "finish")
    assert plan.steps[0].arguments.batch > H100.sms
    case.check(plan)


@pytest.mark.parametrize(("n", "is_narrow"), [(16, True), (64, True), (4096, False)])
def test_only_thin_tf32_products_get_a_narrow_tile(n, is_narrow):
    x, weight = (meta(rows, 4096, dtype=torch.float32) for rows in (16384, n))
    spec = Case({"a": x, "b": weight.T}).plan(allow_tf32=True).spec
    assert (spec.dtype_a, spec.tile[1] < 128) == ("tf32", is_narrow)
