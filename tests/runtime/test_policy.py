"""Which scaled and grouped products stay with PyTorch."""

import pytest
import torch

from tests.support.quantized_cases import E4M3, E5M2
from torch_cutlass.catalog.manifest import PACKS, Manifest
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.runtime import devices, packs, policy
from torch_cutlass.runtime.policy import why_keep_pytorch_grouped, why_keep_pytorch_scaled


@pytest.mark.parametrize(
    ("gpu", "pack", "dtypes", "reason"),
    [
        ("H100", "quantized", (E5M2, E4M3), None),
        ("H100", "quantized", (torch.int8, torch.int8), None),
        ("H100", "quantized", (torch.int8, E4M3), "no kernel multiplies int8 by float8_e4m3fn"),
        ("H100", "gemm", (torch.int8, torch.int8), "no scaled int8 kernel is built"),
        ("L40S", "quantized", (E4M3, E4M3), "kernel is built for the L40S"),
    ],
)
def test_a_gpu_needs_a_kernel_for_the_pair_of_types(gpu, pack, dtypes, reason, monkeypatch):
    monkeypatch.setattr(policy, "installed_launcher", lambda: None)
    monkeypatch.setattr(packs, "kernels", lambda: list(Manifest(ops=PACKS[pack])))
    monkeypatch.setattr(devices, "describe", lambda index: GPUS[gpu])
    for replace_all in (False, True):
        answer = why_keep_pytorch_scaled(*dtypes, torch.device("cuda", 0), replace_all=replace_all)
        assert answer is None if reason is None else reason in answer


@pytest.mark.parametrize(
    ("pack", "dtype", "reason"),
    [
        ("grouped", torch.float16, None),
        ("grouped", torch.float32, "no grouped kernel multiplies float32"),
        ("gemm", torch.bfloat16, "no grouped bfloat16 kernel is built"),
    ],
)
def test_groups_need_their_own_pack(pack, dtype, reason, monkeypatch):
    monkeypatch.setattr(policy, "installed_launcher", lambda: None)
    monkeypatch.setattr(packs, "kernels", lambda: list(Manifest(ops=PACKS[pack])))
    monkeypatch.setattr(devices, "describe", lambda index: GPUS["H100"])
    answer = why_keep_pytorch_grouped(dtype, torch.device("cuda", 0))
    assert answer is None if reason is None else reason in answer


def test_the_cpu_reference_is_used_only_on_request():
    cpu = torch.device("cpu")
    assert "slow reference" in why_keep_pytorch_scaled(E4M3, E4M3, cpu)
    assert why_keep_pytorch_scaled(E4M3, E4M3, cpu, replace_all=True) is None
