"""Plans for complex products, run by the emulator."""

from dataclasses import replace

import pytest
import torch

from tests.support.cases import wide
from tests.support.complex_cases import (
    COMPLEX_DTYPES,
    CONJUGATIONS,
    assert_exact,
    gaussian_integers,
    viewed,
)
from tests.support.emulator.gpu import EmulatedGpu
from tests.support.plan_cases import A100, H100, Case, kernel, meta
from torch_cutlass import explain, gemm, gemm_, options
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.rules import why_illegal
from torch_cutlass.planner.plan import PlanError

COMPLEX = list(Manifest([90], ["complex_gemm"]))


@pytest.fixture
def gpu(monkeypatch):
    with EmulatedGpu(monkeypatch, COMPLEX) as emulated:
        yield emulated


@pytest.mark.parametrize("dtype", COMPLEX_DTYPES)
@pytest.mark.parametrize("bits", CONJUGATIONS)
def test_conjugation_survives_transposes_copies_and_splits(gpu, dtype, bits):
    def make(*shape):
        return gaussian_integers(*shape, dtype=dtype)

    for stored, copies in (
        ((make(9, 21), make(21, 13)), ()),
        ((make(21, 9).T, make(13, 21).T), ()),
        ((make(9, 21, 2)[..., 0], make(1, 1).expand(21, 13)), ("a", "b")),
        ((make(9, 1100), make(1100, 13)), ()),
    ):
        a, b = map(viewed, stored, bits)
        product, bias, c = wide(a) @ wide(b), make(13), make(9, 13)
        assert_exact(gemm(a, b, bias, c, alpha=2, beta=-1), 2 * product - wide(c) + wide(bias))
        assert gpu.plans[-1].copies == copies
        # The planner swaps the operands for this layout.
        out = make(13, 9).T
        exact = product + wide(out)
        assert_exact(gemm_(out, a, b), exact)
    assert gpu.plans[-1].steps[0].arguments.batch > 1


@pytest.mark.parametrize("spec", [s for s in COMPLEX if s.traits], ids=lambda spec: spec.name)
def test_less_accurate_arithmetic_runs_only_when_forced(gpu, spec):
    a = gaussian_integers(40, 40, dtype=getattr(torch, spec.operand.torch_name))
    gemm(a, a.T)
    assert "only when forced" in gpu.plans[-1].rejected[spec.name]
    with options(kernel=spec.name):
        assert_exact(gemm(a, a.mH), wide(a) @ wide(a).mH)
    assert gpu.plans[-1].spec == spec


@pytest.mark.parametrize("name", ["H200", "A100", "T4"])
@pytest.mark.filterwarnings("ignore:.*never run")
def test_explain_needs_no_build(name):
    a = meta(512, 512, dtype=torch.complex128)
    plan = explain("gemm", a, a.mH, gpu=name)
    assert (plan.spec.op, plan.copies) == ("complex_gemm", ())


def test_a_missing_pack_names_its_command():
    a = meta(8, 8, dtype=torch.complex64)
    with pytest.raises(PlanError, match="torch-cutlass build --arch 90 --op complex_gemm"):
        Case({"a": a, "b": a}, "complex_gemm").plan()


def test_only_sm80_style_kernels_are_complex():
    complex_types = dict.fromkeys(("dtype_a", "dtype_b", "dtype_out"), "c64")
    assert "complex types go with" in why_illegal(replace(kernel(), op="complex_gemm"))
    assert "only SM80-style" in why_illegal(replace(kernel(), op="complex_gemm", **complex_types))
    space = list(Manifest([90, 100], ["complex_gemm"], "0"))
    assert not any(spec.uses_tma for spec in space)
    assert {spec.traits for spec in space} == {(), ("gaussian",), ("3xtf32",)}


@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda gpu: gpu.name)
def test_batch_invariant_keeps_to_complex64_kernels_that_treat_rows_alike(gpu):
    a = meta(4096, 4096, dtype=torch.complex64)
    specs = list(Manifest([80, 90], ["complex_gemm"]))
    plan = Case({"a": a, "b": a}, "complex_gemm").plan(specs, gpu, batch_invariant=True)
    assert plan.spec.warp_tile == (32, 32, 8)
