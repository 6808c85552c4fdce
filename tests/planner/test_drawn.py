"""Kernels drawn from Hopper's whole space, through their cases in the emulator."""

import pytest

from tests.support.drawn_kernels import draw
from tests.support.emulator.gpu import CPU, EmulatedGpu
from tests.support.small_cases import shrink_cases
from torch_cutlass.catalog.manifest import DEFAULT_OPS
from torch_cutlass.cli.verify import verify


@pytest.fixture(scope="module")
def drawn():
    return draw(seed=0, count=60, ops=DEFAULT_OPS)


def test_the_draw_covers_the_types_and_schedules(drawn):
    assert {spec.schedule for spec in drawn} == {"plain", "pingpong", "cooperative", "decode"}
    assert {spec.dtype_a for spec in drawn} >= {"bf16", "f16", "tf32", "e4m3", "e5m2", "s8"}
    assert {trait for spec in drawn for trait in spec.traits} == {
        "direct",
        "transposed",
        "acc16",
        "c16",
    }


def test_each_gets_arguments_that_it_takes(drawn, monkeypatch):
    shrink_cases(monkeypatch)
    with EmulatedGpu(monkeypatch, drawn):
        assert [(spec.name, faults) for spec, faults in verify(drawn, CPU) if faults] == []
