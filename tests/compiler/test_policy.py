"""Which products stay with PyTorch."""

from functools import cache

import pytest
import torch

from torch_cutlass.catalog.manifest import Manifest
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
