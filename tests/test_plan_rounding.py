"""A result is rounded once, after its last addend, whichever kernel the planner chooses."""

from dataclasses import replace

import pytest
import torch
from emulated_gpu import CPU, EmulatedGpu
from small_trials import shrink_trials

from torch_cutlass import gemm, options, scaled_gemm
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.cli.verify import verify
from torch_cutlass.planner.plan import PlanError

pytestmark = pytest.mark.filterwarnings("ignore:.*compiled, never run")

BF16 = torch.bfloat16


@pytest.mark.parametrize(("gpu", "arch"), [("H100", 90), ("B200", 100), ("A100", 80), ("T4", 75)])
@pytest.mark.parametrize("k", [8, 9])
def test_c_and_a_bias(gpu, arch, k, monkeypatch):
    a, b = torch.zeros(8, k, dtype=BF16), torch.ones(k, 8, dtype=BF16)
    a[:, 0] = 256
    c, bias = torch.ones(8, 8, dtype=BF16), torch.full((8,), -256, dtype=BF16)
    with EmulatedGpu(monkeypatch, list(Manifest([arch])), gpu=gpu), options(family="cutlass"):
        # bf16 has no 257.
        assert gemm(a, b, bias, c).unique().tolist() == [1]


@pytest.mark.parametrize(("gpu", "arch"), [("H100", 90), ("B200", 100)])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_bias_of_another_type(gpu, arch, dtype, monkeypatch):
    a, one = torch.ones(16, 257).to(dtype), torch.ones(())
    with EmulatedGpu(monkeypatch, list(Manifest([arch])), gpu=gpu), options(family="cutlass"):
        assert scaled_gemm(a, a.T, one, one, torch.full((16,), -256.0)).unique().tolist() == [1]


def test_cutlass_rounds_to_8_bits_after_the_bias(monkeypatch):
    (shipped,) = Manifest(include=["cutlass*_scaled_gemm_e4m3_e4m3_f32_*_cooperative"])
    specs = [replace(shipped, dtype_out=out) for out in ("e4m3", "e5m2")]
    specs.append(replace(shipped, dtype_a="s8", dtype_b="s8", dtype_out="s8"))
    shrink_trials(monkeypatch)
    with EmulatedGpu(monkeypatch, specs):
        assert [faults for _, faults in verify(specs, CPU)] == [[]] * 3
        a, one = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(())
        with options(kernel=specs[0].name), pytest.raises(PlanError, match="before the activ"):
            scaled_gemm(a, a.T, one, one, activation="gelu", out_dtype=a.dtype)
