"""What tests/gpu/sanitize.py picks, and how it reads the sanitizer's output."""

import re
from fnmatch import fnmatchcase

import pytest
import torch

from tests.gpu import sanitize
from tests.gpu.sanitize import (
    BEGIN,
    END,
    FAILED,
    PASSED,
    TIMED_OUT,
    one_of_each_template,
    outcomes_in,
)
from tests.support.emulator.gpu import EmulatedGpu
from torch_cutlass.catalog.manifest import ALL_OPS, Manifest
from torch_cutlass.codegen.emit import header_of
from torch_cutlass.planner.gpus import GPUS

MARK = "========="
FIRST = f"{MARK} COMPUTE-SANITIZER\n{BEGIN}a\n{END}a\n"


def test_each_header_operation_and_schedule_is_picked():
    def kinds(specs):
        return {(x.family == "cutlass" and header_of(x), x.op, x.schedule) for x in specs}

    shipped = list(Manifest(ops=ALL_OPS))
    picked = one_of_each_template(shipped)
    assert kinds(picked) == kinds(shipped)
    assert len(picked) < len(shipped) / 5


@pytest.mark.parametrize(
    ("card", "glob"),
    [
        ("H100", "dsl_sm90_gated_gemm_bf16_rc_*_decode"),
        ("H100", "dsl_sm90_gated_gemm_bf16_rc_*_cooperative"),
        ("B200", "cutlass_sm100_gemm_bf16_rc_*_dynamic"),
    ],
)
@pytest.mark.filterwarnings("ignore::torch_cutlass.runtime.notices.NeverRunWarning")
def test_racecheck_leaves_a_kernel_enough_sms_to_run(card, glob, monkeypatch):
    spec = next(iter(Manifest(archs=[GPUS[card].arch], include=[glob])))
    monkeypatch.setattr(sanitize, "built_kernels", lambda: [spec])
    monkeypatch.setattr(sanitize, "this_gpu", lambda: GPUS[card])
    with EmulatedGpu(monkeypatch, [spec], gpu=card) as gpu:
        assert sanitize.faults_of(spec.name, "racecheck", torch.device("cpu")) == []
    assert {plan.kernel for plan in gpu.plans} == {spec.name}


@pytest.fixture
def hopper(monkeypatch, tmp_path):
    """The names of its templates."""
    shipped = list(Manifest(archs=[90], ops=ALL_OPS))
    monkeypatch.setattr(sanitize, "built_kernels", lambda: shipped)
    monkeypatch.setattr(sanitize, "this_gpu", lambda: GPUS["H100"])
    monkeypatch.setenv("TORCH_CUTLASS_LIB_DIR", str(tmp_path))
    return {spec.name for spec in one_of_each_template(shipped)}


@pytest.mark.parametrize("jobs", [1, 2, 16])
def test_racecheck_gets_each_kernel_once_and_in_a_form_that_it_can_follow(jobs, hopper):
    sanitize.racecheck_folder().mkdir(parents=True)
    batches = list(sanitize.batches_for("racecheck", ["*"], jobs))
    names = [name for batch in batches for name in batch.names]
    assert len(set(names)) == len(names)
    assert [fnmatchcase(x, "cutlass_*_b1x128x128") for x in hopper - set(names)] == [True]
    patched = {x for b in batches if b.libraries == sanitize.racecheck_folder() for x in b.names}
    assert patched == {x for x in hopper if re.match(r"dsl_.*(scaled_gemm|mixed_gemm|decode)", x)}
    clustered = [x.name for x in Manifest(archs=[90, 100], ops=ALL_OPS) if x.cluster_size > 1]
    assert all(re.search(batch.pattern, name) for batch in batches for name in clustered)


def test_racecheck_asks_for_its_pack_only_if_a_kernel_needs_it(hopper):
    with pytest.raises(SystemExit, match=r"tests\.gpu\.racecheck_pack"):
        list(sanitize.batches_for("racecheck", ["*scaled*"], 4))
    for tool, glob in ("racecheck", "*conv*"), ("memcheck", "*scaled*"):
        names = {x for batch in sanitize.batches_for(tool, [glob], 4) for x in batch.names}
        assert names & hopper == {x for x in hopper if fnmatchcase(x, glob)}


@pytest.mark.parametrize(
    ("rest", "has_timed_out", "outcome"),
    [
        (f"{BEGIN}b\n{END}b\n{MARK} ERROR SUMMARY: 0 errors\n", False, (PASSED, "")),
        (f"{BEGIN}b\n{MARK} Invalid read\n{MARK}   at k\n{END}b", False, (FAILED, "Invalid read")),
        (
            f"{BEGIN}b\n{END}b\n{MARK} RACECHECK SUMMARY: 2 hazards",
            False,
            (FAILED, "RACECHECK SUMMARY: 2 hazards"),
        ),
        (f"{BEGIN}b\nAssertionError: 3 wrong\n", False, (FAILED, "AssertionError: 3 wrong")),
        (f"{BEGIN}b\n", True, (TIMED_OUT, "")),
    ],
)
def test_the_kernel_that_was_running_takes_the_blame(rest, has_timed_out, outcome):
    assert outcomes_in(FIRST + rest, ["a", "b"], has_timed_out) == {"a": (PASSED, ""), "b": outcome}


def test_a_child_that_never_started_has_not_passed():
    assert outcomes_in("No GPU\n", ["a", "b"], False) == {"a": (FAILED, "it did not start: No GPU")}
