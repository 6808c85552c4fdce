"""With an `alpha` of 0 the factors are not read, as in BLAS."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from tests.support.emulator import steps as emulator
from tests.support.emulator.blas3 import STEPS
from tests.support.emulator.gpu import EmulatedGpu
from torch_cutlass import explain, gemm, gemm_, syr2k, syrk
from torch_cutlass.catalog.manifest import Manifest

CALLS = {
    "gemm": lambda a, c, **scalars: gemm(a, a, c=c, **scalars),
    "conjugate": lambda a, c, **scalars: gemm(a.mH, a, c=c, **scalars),
    "vector": lambda a, c, **scalars: gemm(a[None].expand(9, 9, 9), a[0], c=c, **scalars),
    "gemm_": lambda a, c, **scalars: gemm_(c.clone(), a, a.mH, **scalars),
    "syrk": syrk,
    "syr2k": lambda a, c, **scalars: syr2k(a, a, c, hermitian=True, **scalars),
}
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64]


def operands(dtype, device="cpu"):
    a = torch.full((9, 9), torch.nan, dtype=dtype, device=device)
    a[::2] = torch.inf
    return a, torch.randint(-3, 4, (9, 9), device=device).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_the_result_is_beta_times_c(device, name, dtype, monkeypatch):
    a, c = operands(dtype, device)
    monkeypatch.setattr(emulator, "OTHER_STEPS", STEPS)
    emulated = [EmulatedGpu(monkeypatch, Manifest([90]))] if device == "cpu" else []
    for context in (nullcontext(), *emulated):
        for beta in (0, 1, -2, *[2j] * dtype.is_complex):
            with context:
                assert torch.equal(CALLS[name](a, c, alpha=0, beta=beta), beta * c)


def test_the_next_alpha_gets_a_plan_of_its_own(family_device):
    a, c = operands(torch.bfloat16, family_device)
    ours = partial(gemm, a, a, c[0], c, activation="relu", out_dtype=torch.float32)
    for _ in range(2):
        assert torch.equal(ours(alpha=-0.0), (c[0] + c).relu().float())
        assert not ours(alpha=0.5, activation=None).isfinite().any()
    assert explain("gemm", a, a, alpha=0, gpu="H100").kernel is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["gemm", "syrk", "syr2k"])
def test_derivatives(device, name, dtype):
    a, c = operands(dtype, device)
    ours = partial(CALLS[name], alpha=0, beta=2)
    assert torch.equal(torch.func.jvp(ours, (a, c), (a, c))[1], 2 * c)
    torch.compiler.reset()
    for function in (ours, torch.compile(ours, backend="aot_eager", fullgraph=True)):
        leaves = [x.clone().requires_grad_() for x in (a, c)]
        of_a, of_c = torch.autograd.grad(function(*leaves), leaves, c)
        assert not of_a.any()
        assert torch.equal(of_c, 2 * c)
