"""Kernels drawn from Hopper's whole space, through their cases in the emulator."""

import pytest

from tests.support.drawn_kernels import draw
from tests.support.emulator.gpu import CPU, EmulatedGpu
from tests.support.small_cases import shrink_cases
from torch_cutlass.catalog.manifest import DEFAULT_OPS
from torch_cutlass.cli.verify import verify

WANTED = {
    *("plain", "pingpong", "cooperative", "decode"),
    *("bf16", "f16", "tf32", "e4m3", "e5m2", "s8"),
    *("direct", "transposed", "acc16", "c16"),
}


def missing(specs):
    return WANTED - {x for spec in specs for x in (spec.schedule, spec.dtype_a, *spec.traits)}


@pytest.fixture(scope="module")
def drawn():
    """Any change of the catalog changes the draw, so later seeds supply what the first lacks."""
    specs = draw(seed=0, count=60, ops=DEFAULT_OPS)
    for seed in range(1, 4):
        for spec in draw(seed, count=60, ops=DEFAULT_OPS) if missing(specs) else ():
            specs += [spec] * (missing([*specs, spec]) != missing(specs))
    return specs


def test_the_draw_covers_the_types_schedules_and_traits(drawn):
    assert missing(drawn) == set()


def test_each_gets_arguments_that_it_takes(drawn, monkeypatch):
    shrink_cases(monkeypatch)
    with EmulatedGpu(monkeypatch, drawn):
        assert [(spec.name, faults) for spec, faults in verify(drawn, CPU) if faults] == []
