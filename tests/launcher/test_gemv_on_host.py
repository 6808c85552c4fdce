"""The matrix-vector kernel's own source, compiled for the CPU and run from real plans."""

from ctypes import byref

import pytest
import torch

from tests.support.cases import LAYOUTS, integers
from tests.support.emulator import steps as emulator
from tests.support.host_library import compiled_for_the_host
from tests.support.plan_cases import A100, Case
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.codegen import emit
from torch_cutlass.codegen.toolchain import cutlass_include

# The stand-in for a shuffle carries 32 bits, which leaves out FP64.
SPECS = list(Manifest([80], include=["*_gemm_f32_*gemv*", "*_gemm_bf16_*gemv*"]))
# Batch, M, N and K.
SIZES = [(1, 1, 1, 1), (3, 21, 1, 7), (2, 1, 72, 40), (1, 3, 1, 2200), (9, 8, 1, 8), (2, 3, 5, 130)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source, folder = emit.cutlass_source(SPECS), tmp_path_factory.mktemp("gemv")
    return compiled_for_the_host(source, folder, f"-I{cutlass_include()}")


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
def test_it_is_exact_and_keeps_within_its_operands(library, monkeypatch, spec):
    statuses = []
    entry = library[f"tc_{spec.name}"]
    monkeypatch.setattr(emulator, "run_gemm", lambda _, __, x: statuses.append(entry(byref(x))))
    dtype = getattr(torch, spec.operand.torch_name)
    for batch, m, n, k in SIZES:
        for layout in (LAYOUTS["rows"], LAYOUTS["window"], LAYOUTS["unaligned"]):
            a, b = (
                layout(integers(batch, size, k, dtype=dtype))
                if spec.layout == "rc"
                else layout(integers(batch, k, size, dtype=dtype)).mT
                for size in (m, n)
            )
            tensors = {"a": a, "b": b.mT, "c": integers(m, 1, dtype=dtype)}
            case = Case(tensors, scalars={"alpha": 2, "beta": -1})
            plan = case.plan([spec], A100, kernel=spec.name)
            assert plan.copies == ()
            case.check(plan)
    assert set(statuses) == {0}
