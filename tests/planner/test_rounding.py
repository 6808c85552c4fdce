"""A result is rounded once, after its last addend, whichever kernel the planner chooses."""

from dataclasses import replace

import pytest
import torch

from tests.support.emulator.gpu import CPU, EmulatedGpu
from tests.support.small_cases import shrink_cases
from torch_cutlass import explain, gemm, options, scaled_gemm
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
    shrink_cases(monkeypatch)
    with EmulatedGpu(monkeypatch, specs):
        assert [faults for _, faults in verify(specs, CPU)] == [[]] * 3
        a, one = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(())
        with options(kernel=specs[0].name), pytest.raises(PlanError, match="before the activ"):
            scaled_gemm(a, a.T, one, one, activation="gelu", out_dtype=a.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize(("of_a", "of_b"), [((), ()), ((3,), (3,)), ((2, 1), (1, 3))])
def test_the_sums_of_a_thin_fp32_product_are_short(of_a, of_b, dtype, monkeypatch):
    a, b, c = (
        torch.randint(-2, 3, shape).to(dtype)
        for shape in ((*of_a, 5, 2000), (*of_b, 2000, 70), (5, 70))
    )
    with EmulatedGpu(monkeypatch, list(Manifest(ops=["gemm", "complex_gemm"]))):
        steps = explain("gemm", a, b, gpu="H100").steps
        assert torch.equal(gemm(a, b, c=c, alpha=2, beta=-1), 2 * a @ b - c)
    depths = [x.arguments.k for x in steps if "_gemm_" in x.entry]
    assert 0 < max(depths) <= 768
