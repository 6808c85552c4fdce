"""The space of CUTLASS's BLAS 3 kernels, and its rules."""

from dataclasses import replace

import pytest

from torch_cutlass.catalog import blas3
from torch_cutlass.catalog.architectures import ARCHITECTURES
from torch_cutlass.catalog.levels import Level
from torch_cutlass.catalog.rules import why_illegal

TRMM = next(spec for spec in blas3.shipped(90) if spec.op == "trmm")
SIMT = next(spec for spec in blas3.shipped(90) if spec.schedule == "simt")


def test_the_space_is_legal_distinct_and_grows_with_its_level():
    spaces = [list(blas3.space(90, Level.parse(level))) for level in ("0", "11", "max")]
    assert set(blas3.shipped(90)) < set(spaces[0]) < set(spaces[1]) < set(spaces[2])
    whole = spaces[-1]
    assert len({spec.name for spec in whole}) == len(set(map(blas3.instance, whole))) == len(whole)
    assert not any(map(why_illegal, whole[::7]))
    assert {trait for spec in whole for trait in spec.traits} == {
        *("left", "right", "lower", "upper", "unit", "hermitian", "tf32", "3xtf32", "gaussian")
    }


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_from_sm80_on_ships_all_four_ops(arch):
    specs = list(blas3.shipped(arch))
    assert {spec.op for spec in specs} == (set(blas3.OPS) if arch >= 80 else set())
    assert not any(map(why_illegal, specs))


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (replace(TRMM, family="dsl"), "triangular_gemm"),
        (replace(SIMT, layout="rr"), "layout must be"),
        (replace(TRMM, dtype_out="f32"), "one type"),
        (replace(TRMM, traits=("lower", "left")), "the traits must be"),
        (replace(SIMT, traits=("lower", "hermitian")), "the traits must be"),
        (replace(SIMT, op="syr2k"), "needs tensor cores"),
        (replace(TRMM, instruction=(16, 8, 8)), "the instruction must be"),
        (replace(TRMM, arch=80), "needs sm_90"),
        (replace(TRMM, tile=(96, 128, 16)), "thread maps"),
        (replace(TRMM, alignment=2), "alignment is 1"),
        (replace(TRMM, stages=2), "three stages"),
        (replace(TRMM, stages=8), "shared memory"),
        (replace(TRMM, cluster=(2, 1, 1)), "no cluster"),
    ],
)
def test_an_illegal_spec_is_refused_with_its_rule(spec, reason):
    assert reason in why_illegal(spec)
