"""Which kernels run."""

import json
import math
import re

import pytest
import torch
import torch.nn.functional as F

from tests.support.capabilities import OURS, built_kernels, default_kernels, needs_kernel, this_gpu
from tests.support.cases import DTYPES, assert_exact, integers, wide
from tests.support.op_fixtures import each_op, op_fixture  # noqa: F401
from tests.support.op_table import SIZES
from torch_cutlass import explain, gemm, linear, nn, options
from torch_cutlass.cli.verify import verify
from torch_cutlass.runtime import packs, verification
from torch_cutlass.runtime.settings import forget_plans

ANY_GEMM = re.compile("gemm|gemv|cublas|cudnn|nvjet|xmma|splitk", re.IGNORECASE)
ATEN_PRODUCTS = {
    f"aten::{op}"
    for op in ("mm", "addmm", "bmm", "baddbmm", "mv", "matmul", "linear", "convolution")
}


@pytest.fixture
def trace(tmp_path):
    """Profiles a function. Returns the kernels' events and the ops' names."""

    def run(function):
        with torch.profiler.profile() as profile:
            function()
            torch.cuda.synchronize()
        path = tmp_path / "trace.json"
        profile.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
        kernels = [event for event in events if event.get("cat") == "kernel"]
        return kernels, {event["name"] for event in events if event.get("cat") == "cpu_op"}

    return run


def kind_of(spec):
    return f"{spec.op}_{spec.dtype_a}"


@pytest.mark.parametrize("kind", sorted(set(map(kind_of, default_kernels()))))
def test_every_shipped_kernel_is_exact(kind, has_run):
    specs = [spec for spec in built_kernels() if kind_of(spec) == kind]
    assert specs
    if not has_run:
        # `verify` has tried them in child processes. One that hung there would hang this one.
        results = verification.results_for(specs, this_gpu())
        assert [name for name, passed in results.items() if passed is False] == []
    device = torch.device("cuda", torch.cuda.current_device())
    assert {spec.name: faults for spec, faults in verify(specs, device) if faults} == {}


def test_a_training_step_runs_only_our_gemms(trace, each_family):
    model = torch.nn.Sequential(
        nn.Linear(128, 256, activation="relu"), nn.MLP(256, 512), nn.GatedMLP(256, 384)
    ).cuda()
    head = nn.Linear(256, 1001, device="cuda")
    x, targets = torch.randn(4, 136, 128, device="cuda"), torch.randint(1001, (544,), device="cuda")

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            hidden = model(x)
            mixed = gemm(gemm(hidden, hidden.mT).softmax(-1), hidden)
            loss = F.cross_entropy(head(mixed).flatten(0, 1), targets)
        loss.backward()

    kernels, ops = trace(step)
    gemms = {kernel["name"] for kernel in kernels if ANY_GEMM.search(kernel["name"])}
    assert gemms
    assert [name for name in gemms if f"{each_family}_sm{this_gpu().arch}" not in name] == []
    assert not ops & ATEN_PRODUCTS
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@each_op()
def test_an_op_runs_only_our_gemms_and_the_host_never_waits(op, trace):
    problems = [op.tensors(sizes) for sizes in SIZES]

    def run():
        torch.cuda.set_sync_debug_mode("error")
        try:
            for tensors in problems:
                op.run(tensors)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    kernels, ops = trace(run)
    names = {kernel["name"] for kernel in kernels}
    theirs = {name for name in names if not (OURS.search(name) or "tc::" in name)}
    assert names - theirs
    assert [name for name in theirs if ANY_GEMM.search(name)] == []
    assert not ops & ATEN_PRODUCTS


def test_one_shape_follows_each_change_of_options(trace):
    needs_kernel("both families", family="dsl")
    a, b = (integers(264, 264, device="cuda") for _ in range(2))
    for family in ("dsl", "cutlass", "dsl"):
        with options(family=family):
            kernels, _ = trace(lambda: assert_exact(gemm(a, b), wide(a) @ wide(b)))
            plan = explain("gemm", a, b)
        assert plan.family == family
        assert any(plan.kernel in kernel["name"] for kernel in kernels)


def test_one_shape_follows_each_change_of_dtype():
    for dtype in 2 * DTYPES:
        a, b = (integers(272, 272, dtype=dtype, device="cuda") for _ in range(2))
        assert_exact(gemm(a, b), wide(a) @ wide(b))


def test_fp32_follows_pytorchs_tf32_switch():
    needs_fp32 = 1 + 2**-20
    a, identity = (
        torch.full((2048, 2048), needs_fp32, device="cuda"),
        torch.eye(2048, device="cuda"),
    )
    try:
        for precision, expected in (("highest", needs_fp32), ("high", 1), ("highest", needs_fp32)):
            torch.set_float32_matmul_precision(precision)
            assert (linear(a, identity) == expected).all(), precision
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("margin", [1, 16, 100])
def test_sm_margin_leaves_sms_free(margin, trace, each_family):
    # The hardware deals out a dynamic scheduler's tiles, from a grid that has them all.
    needs_kernel("a persistent kernel", family=each_family, uses_tma=True, scheduler=None)
    x, weight = integers(4096, 64, device="cuda"), integers(4096, 64, device="cuda")
    results = []
    with options(sm_margin=margin):
        kernels, _ = trace(lambda: results.append(linear(x, weight)))
    (blocks,) = (math.prod(each["args"]["grid"]) for each in kernels if OURS.search(each["name"]))
    assert blocks <= torch.cuda.get_device_properties().multi_processor_count - margin
    assert torch.equal(results[0].double(), x.double() @ weight.double().T)


def test_packs_with_no_code_for_this_gpu_name_the_rebuild(monkeypatch):
    monkeypatch.setattr(packs, "kernels", list)
    forget_plans()
    a = integers(24, 24, device="cuda")
    with pytest.raises(RuntimeError, match="torch-cutlass build"):
        gemm(a, a)
