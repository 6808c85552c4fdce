"""The kernel for small products: its own source, compiled for the CPU and run from real plans."""

from ctypes import byref
from itertools import cycle, islice

import pytest
import torch

from tests.support.cases import integers
from tests.support.emulator import steps as emulator
from tests.support.host_library import compiled_for_the_host
from tests.support.plan_cases import A100, Case
from tests.support.small_products import PLACEMENTS, SIZES, operands, placed, with_infinities
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.codegen import emit
from torch_cutlass.codegen.toolchain import cutlass_include

NARROW, WIDE, FP32 = SPECS = list(
    Manifest([80], include=["*_gemm_bf16_*_small_*", "*_gemm_f32_*_small_*"])
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source, folder = emit.cutlass_source(SPECS), tmp_path_factory.mktemp("small")
    return compiled_for_the_host(source, folder, f"-I{cutlass_include()}", "-O1")


@pytest.fixture(autouse=True)
def _run_the_source(library, monkeypatch):
    def run_gemm(_, spec, arguments):
        assert library[f"tc_{spec.name}"](byref(arguments)) == 0

    monkeypatch.setattr(emulator, "run_gemm", run_gemm)


def check(case, spec):
    plan = case.plan([spec], A100, kernel=spec.name)
    assert plan.copies == ()
    case.check(plan)


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_it_is_exact_and_keeps_within_its_matrices(sizes):
    batch, m, n, _ = sizes
    pairs = islice(operands(sizes, torch.bfloat16), 7)
    for turn, ((a, b), placement) in enumerate(zip(pairs, cycle(PLACEMENTS))):
        spec, dtype = (WIDE, torch.float32) if turn % 3 == 2 else (NARROW, torch.bfloat16)
        out = placed(integers(batch, m, n, dtype=dtype), placement, turn == 4)
        check(Case({"a": a, "b": b, "out": out}, scalars={"alpha": 2, "beta": turn % 2}), spec)


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_fp32_is_exact_too(sizes):
    pairs = islice(operands(sizes, torch.float32), 3)
    for (a, b), placement in zip(pairs, PLACEMENTS, strict=False):
        out = placed(integers(*sizes[:3], dtype=torch.float32), placement, False)
        check(Case({"a": a, "b": b, "out": out}, scalars={"alpha": 2, "beta": 1}), FP32)


@pytest.mark.parametrize("name", ["elements", "patches", "aligned patches", "slices"])
def test_an_infinity_reaches_only_its_own_row_or_column(name):
    a, b = with_infinities(SIZES[name], torch.bfloat16)
    check(Case({"a": a, "b": b}, out_dtype=torch.float32), WIDE)


@pytest.mark.parametrize("name", ["elements", "runs of rows", "patches across the rows"])
def test_it_adds_a_bias(name):
    a, b = next(operands(SIZES[name], torch.bfloat16))
    check(Case({"a": a, "b": b, "bias": integers(b.shape[-1])}), NARROW)
