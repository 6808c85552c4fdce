"""Which products stay with PyTorch."""

from functools import cache

import pytest
import torch
from torch import nn

from tests.support.cases import Calls
from tests.support.compiling import compiled, interpreted
from torch_cutlass import compile_report, conversion_report, convert, options
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.compiler import products
from torch_cutlass.nn.converted import choice
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.runtime import devices, packs, policy
from torch_cutlass.runtime.policy import why_keep_pytorch

CUDA = torch.device("cuda", 0)


@cache
def default_build(arch):
    return list(Manifest(archs=[arch]))


@pytest.mark.parametrize(
    ("gpu", "arch", "dtype", "tf32", "k_major", "reason", "works"),
    [
        ("H200", 90, torch.bfloat16, False, False, None, True),
        ("H200", 90, torch.float16, False, False, None, True),
        ("H200", 90, torch.int8, False, False, None, True),
        ("H200", 90, torch.float32, True, True, None, True),
        ("H200", 90, torch.float32, True, False, "TF32 kernels are slower", True),
        ("H200", 90, torch.float32, False, True, "float32 kernels are slower", True),
        ("H200", 90, torch.float64, True, True, "float64 kernels are slower", True),
        ("H200", 90, torch.complex64, False, True, "no faster than PyTorch's", False),
        ("H200", 90, torch.int16, False, True, "no kernel multiplies int16", False),
        ("A100", 80, torch.bfloat16, False, True, "not been measured on sm_80", True),
        ("A100", 90, torch.bfloat16, False, True, "no bfloat16 kernel is built", False),
    ],
)
def test_a_gpu_keeps_pytorchs_kernel_where_ours_is_missing_or_slower(
    gpu, arch, dtype, tf32, k_major, reason, works, monkeypatch
):
    monkeypatch.setattr(policy, "installed_launcher", lambda: None)
    monkeypatch.setattr(policy, "allows_tf32", lambda: tf32)
    monkeypatch.setattr(packs, "kernels", lambda: default_build(arch))
    monkeypatch.setattr(devices, "describe", lambda index: GPUS[gpu])
    answer = why_keep_pytorch(dtype, CUDA, k_major=k_major)
    assert answer is None if reason is None else reason in answer
    assert (why_keep_pytorch(dtype, CUDA, replace_all=True) is None) == works


def test_other_devices_keep_pytorchs_kernel():
    cpu, meta = torch.device("cpu"), torch.device("meta")
    assert "slow reference" in why_keep_pytorch(torch.bfloat16, cpu)
    assert why_keep_pytorch(torch.bfloat16, cpu, replace_all=True) is None
    assert "meta device" in why_keep_pytorch(torch.bfloat16, meta, replace_all=True)


@pytest.fixture
def tf32_on_hopper(monkeypatch):
    """The policy answers for CPU tensors as it would on an H200."""

    def as_on_gpu(dtype, device, **keywords):
        return why_keep_pytorch(dtype, CUDA, **keywords)

    monkeypatch.setattr(policy, "installed_launcher", lambda: None)
    monkeypatch.setattr(policy, "allows_tf32", lambda: True)
    monkeypatch.setattr(packs, "kernels", lambda: default_build(90))
    monkeypatch.setattr(devices, "describe", lambda index: GPUS["H200"])
    monkeypatch.setattr(products, "why_keep_pytorch", as_on_gpu)
    monkeypatch.setattr(choice, "why_keep_pytorch", as_on_gpu)
    monkeypatch.setattr(choice, "_remembered", choice._remembered.__wrapped__)


@pytest.mark.usefixtures("tf32_on_hopper")
@pytest.mark.parametrize("asking", [None, "replace_all", "batch_invariant", "bfloat16"])
@torch.no_grad()
def test_convert_leaves_thin_tf32_layers_unless_asked(asking):
    dtype = torch.bfloat16 if asking == "bfloat16" else torch.float32
    layers = nn.Linear(64, 72), nn.Linear(72, 72), nn.ReLU(), nn.Linear(72, 64)
    model = convert(nn.Sequential(*layers).to(dtype), replace_all=asking == "replace_all")
    with options(batch_invariant=asking == "batch_invariant"):
        report = conversion_report(model)
        with Calls() as calls:
            model(torch.ones(4, 64, dtype=dtype))
    assert report.names("replaced") == (["0", "1", "3"] if asking else ["1"])
    assert ("a side is 64 or less" in str(report)) == (not asking)
    assert calls.names.count("linear") == (3 if asking else 1)


@pytest.mark.usefixtures("tf32_on_hopper")
@pytest.mark.parametrize(
    ("m", "n", "k", "is_left"), [(8, 72, 80, False), (96, 64, 80, True), (96, 72, 64, True)]
)
def test_the_backend_leaves_tf32_products_that_are_always_thin(m, n, k, is_left):
    x, weight = torch.randint(-2, 3, (m, k)).float(), torch.randint(-2, 3, (n, k)).float()
    torch._dynamo.mark_dynamic(x, 0)
    with interpreted():
        out = compiled(lambda x, weight: x @ weight.T, {})(x, weight)
    assert torch.equal(out.double(), x.double() @ weight.double().T)
    (outcome,) = compile_report().outcomes
    assert "a side is 64 or less" in outcome.why_left if is_left else not outcome.why_left
