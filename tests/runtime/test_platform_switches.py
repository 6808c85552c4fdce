"""Switches of PyTorch's and NVIDIA's that plans obey: TF32, the SM carve-out, green contexts."""

from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.support.cases import run_python
from tests.support.emulator.launcher import GPU, SPECS, launcher_fixture  # noqa: F401
from torch_cutlass import explain, options
from torch_cutlass.planner.planning import candidate_plans, tuning_key
from torch_cutlass.planner.problem import Options
from torch_cutlass.runtime import devices, dispatch, packs, tuning
from torch_cutlass.runtime.calls import Call, Operand
from torch_cutlass.runtime.operators import OPERATORS
from torch_cutlass.runtime.options import current_options
from torch_cutlass.runtime.shares import Share

pytestmark = pytest.mark.filterwarnings("error")
SHAPES = [(8, 4096, 4096), (96, 1024, 8192), (4096, 4096, 4096)]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@contextmanager
def carved_out(sms):
    torch._C._set_sm_carveout_experimental(sms)
    try:
        yield
        assert torch._C._get_sm_carveout_experimental() == sms
    finally:
        torch._C._set_sm_carveout_experimental(None)


def linear_plan(m, n, k, dtype=torch.bfloat16):
    return explain("linear", meta(m, k, dtype=dtype), meta(n, k, dtype=dtype), gpu="H100")


def launch_of(plan):
    return next(step.arguments for step in plan.steps if step.entry == plan.kernel)


def cluster_of(plan):
    return plan.spec.cluster_size * max(1, launch_of(plan).schedule.cluster_split)


def blocks_of(plan):
    return launch_of(plan).schedule.workers * cluster_of(plan)


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("tf32")
def test_nvidias_override_turns_tf32_off(launcher, monkeypatch):
    gemm, a = launcher.twin("gemm"), torch.ones(256, 256)
    for value in ("1", "0", ""):
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
        launcher.reset()
        assert gemm(a, a.T).eq(256).all()
        assert any("tf32" in name for name in launcher.launched) == (value != "0")
        assert ("tf32" in linear_plan(256, 256, 256, torch.float32).kernel) == (value != "0")
        assert torch.get_float32_matmul_precision() == "high"


@pytest.mark.usefixtures("tf32")
def test_a_tf32_kernel_that_is_forced_by_name_still_runs(monkeypatch):
    name = linear_plan(256, 256, 256, torch.float32).kernel
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert "NVIDIA_TF32_OVERRIDE=0" in linear_plan(256, 256, 256, torch.float32).rejected[name]
    with options(kernel=name):
        assert linear_plan(256, 256, 256, torch.float32).kernel == name


INHERITED = """
import os, torch
from torch_cutlass.runtime.options import allows_tf32

backends, answers = torch.backends, [allows_tf32()]
for owner, value in (
    (backends.cuda.matmul, "none"),
    (backends.cudnn.conv, "tf32"),
    (backends, "tf32"),
    (backends.cudnn, "ieee"),
    (backends.cuda.matmul, "tf32"),
):
    owner.fp32_precision = value
    answers.append(allows_tf32())
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
print(*map(int, [*answers, allows_tf32()]))
"""


def test_pytorchs_variable_and_the_precisions_that_matmul_inherits(monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    assert run_python("-c", INHERITED).split() == list("1001010")


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("carveout", "margin"), [(32, 0), (32, 8), (8, 32), (131, 0)])
def test_the_carveout_leaves_sms_free(shape, carveout, margin):
    with carved_out(carveout), options(sm_margin=margin):
        plan = linear_plan(*shape)
        assert current_options() == Options(sm_margin=margin)
    assert blocks_of(plan) <= GPU.sms - max(carveout, margin)
    assert not launch_of(plan).header.dependent_launch


def test_the_carveout_is_in_the_launchers_key(launcher):
    gemm, a = launcher.twin("gemm"), torch.ones(512, 512, dtype=torch.bfloat16)
    with dispatch.record_plans() as calls:
        for sms in (None, 130, 0, 130, None):
            with carved_out(sms):
                assert gemm(a, a).eq(512).all()
    assert [blocks_of(call.plan) <= 2 for call in calls] == [False, True]


@pytest.mark.parametrize("carveout", [-8, 0, 132, 1000])
def test_a_carveout_that_means_nothing_changes_nothing(carveout):
    usual = linear_plan(*SHAPES[-1])
    with carved_out(carveout):
        plan = linear_plan(*SHAPES[-1])
    assert (plan.kernel, bytes(launch_of(plan))) == (usual.kernel, bytes(launch_of(usual)))


@pytest.mark.parametrize("margin", [0, 4])
@pytest.mark.parametrize("kind", ["decode", "cluster"])
def test_a_kernel_that_refuses_so_large_a_margin_runs_under_the_carveout(kind, margin):
    plain = (spec for spec in SPECS.values() if (spec.op, spec.dtype_a) == ("gemm", "bf16"))
    spec = next(
        x for x in plain if (x.schedule == kind or (kind, x.cluster_size) == ("cluster", 2))
    )
    with options(kernel=spec.name, sm_margin=131), pytest.raises(RuntimeError, match="sm_margin"):
        linear_plan(8, 2048, 1024)
    with options(kernel=spec.name, sm_margin=margin), carved_out(131):
        assert linear_plan(8, 2048, 1024).kernel == spec.name


@pytest.mark.parametrize("n", [256, 4096])
@pytest.mark.parametrize("m", [1, 4096])
def test_the_carveout_keeps_the_bits_of_batch_invariant(m, n):
    with options(batch_invariant=True):
        usual = linear_plan(m, n, 8192)
        with carved_out(100):
            plan = linear_plan(m, n, 8192)
    assert launch_of(plan).schedule.cluster_split == launch_of(usual).schedule.cluster_split
    assert not launch_of(plan).header.dependent_launch
    if cluster_of(plan) == plan.spec.cluster_size and plan.spec.schedule != "decode":
        assert blocks_of(plan) <= GPU.sms - 100


def partition(sms, largest_cluster=8):
    return tuple(sms // size * (size <= largest_cluster) for size in range(1, 9))


def arguments_of(m, n, k):
    x, weight = Operand.of(meta(m, k)), Operand.of(meta(n, k))
    return {"x": x, "weight": weight, "bias": None, "activation": None}


def plan_in(share, shape, **chosen):
    linear = OPERATORS["linear"]
    problem = linear.pose(arguments_of(*shape))
    return share.plan(partial(linear.plan, problem, list(SPECS.values())), GPU, Options(**chosen))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("sms", "largest_cluster"), [(8, 8), (32, 8), (6, 2), (1, 1)])
def test_a_plan_fits_its_partition(shape, sms, largest_cluster):
    for chosen in ({}, {"batch_invariant": True}, {"sm_margin": 16}, {"family": "cutlass"}):
        plan = plan_in(Share(partition=partition(sms, largest_cluster)), shape, **chosen)
        assert cluster_of(plan) <= largest_cluster
        assert plan.spec.uses_tma or sms == 1
        is_split = cluster_of(plan) > plan.spec.cluster_size
        if plan.spec.uses_tma and plan.spec.schedule != "decode" and not is_split:
            assert blocks_of(plan) <= sms


@pytest.mark.parametrize(
    ("carveout", "margin", "blocks"), [(32, 0, 64), (100, 0, 32), (0, 100, 32)]
)
def test_the_sms_outside_a_partition_count_as_free(carveout, margin, blocks):
    plan = plan_in(Share(carveout, partition(64)), SHAPES[-1], sm_margin=margin)
    assert blocks_of(plan) == blocks


def test_a_partition_passes_over_what_was_tuned_for_the_whole_gpu():
    problem = OPERATORS["linear"].pose(arguments_of(*SHAPES[-1]))
    choice, _ = next(candidate_plans(problem, list(SPECS.values()), GPU, Options()))
    with tuning.applied({tuning_key(problem, Options()): choice}):
        assert plan_in(Share(), SHAPES[-1]).is_tuned
        assert not plan_in(Share(partition=partition(32)), SHAPES[-1]).is_tuned


class Status(IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_CLUSTER_SIZE = 912


class Driver:
    """cuda-python's calls, on a device with a primary context and a green one."""

    PRIMARY, GREEN, GREEN_STREAM, PLAIN_STREAM = 10, 20, 21, 11

    def __init__(self, current):
        self.current = current
        self.CUdevResourceType = SimpleNamespace(CU_DEV_RESOURCE_TYPE_SM=1)
        self.CUfunction_attribute = SimpleNamespace(
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8
        )
        self.CUstream = self.CUfunction = int

    def __getattr__(self, name):
        answers = {
            "cuCtxGetCurrent": lambda: self.current,
            "cuCtxSetCurrent": lambda context: setattr(self, "current", context),
            "cuCtxGetDevice": lambda: 0,
            "cuDeviceGet": lambda index: index,
            "cuDevicePrimaryCtxRetain": lambda device: self.PRIMARY,
            "cuStreamGetCtx": lambda stream: stream - 1,
            "cuCtxGetId": lambda context: context,
            "cuCtxGetDevResource": lambda *_: SimpleNamespace(sm=SimpleNamespace(smCount=16)),
            "cuFuncSetAttribute": lambda *_: None,
            "cuOccupancyMaxActiveClusters": self._clusters,
        }
        return lambda *arguments: self._with_status(answers[name](*arguments))

    def _clusters(self, _, size):
        if self.current == self.PRIMARY:
            return GPU.resident_clusters[size - 1]
        return 16 // size if size <= 4 else "CUDA_ERROR_INVALID_CLUSTER_SIZE"

    def _with_status(self, answer):
        status = Status[answer] if isinstance(answer, str) else Status.CUDA_SUCCESS
        return status, answer


@pytest.mark.parametrize("current", [0, Driver.PRIMARY, Driver.GREEN])
@pytest.mark.parametrize("stream", [0, Driver.PLAIN_STREAM, Driver.GREEN_STREAM])
def test_the_streams_context_is_described_and_the_current_one_stays(current, stream, monkeypatch):
    driver = Driver(current)
    for name, stand_in in {
        "_driver": lambda: driver,
        "_attribute": lambda index, name: 1,
        "_one_cluster": lambda size, smem_bytes: size,
        "_partitions": {},
        "_primary_context": devices._primary_context.__wrapped__,
        "describe": devices.describe.__wrapped__,
        "identify": lambda index: replace(GPU, resident_clusters=()),
        "installed_launcher": lambda: SimpleNamespace(occupancy_probe=lambda index: 1),
    }.items():
        monkeypatch.setattr(devices, name, stand_in)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=stream))
    monkeypatch.setattr(packs, "kernels", lambda: list(SPECS.values()))
    is_green = stream == Driver.GREEN_STREAM if stream else current == Driver.GREEN

    assert devices.describe(0) == GPU
    assert devices.partition(0) == (partition(16, 4) if is_green else ())
    arguments = arguments_of(*SHAPES[-1])
    for name in ("x", "weight"):
        arguments[name] = replace(arguments[name], device=torch.device("cuda:0"))
    plan = dispatch._plan(OPERATORS["linear"], Call(arguments, {}, Options(), 0, is_green))
    assert (blocks_of(plan) == 16) == is_green
    assert driver.current == current
