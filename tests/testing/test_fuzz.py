"""Short runs of the fuzzer, and that it finds what it should."""

import ctypes
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_cutlass
from tests.fuzz.bounds import ACTIVATIONS
from tests.fuzz.campaign import Campaign, forked
from tests.fuzz.draws import Draw, parsed, written
from tests.fuzz.epilogues import FUSED
from tests.fuzz.fences import fenced_allocations
from tests.fuzz.layouts import POISON
from tests.fuzz.ops import OPS, Cases
from tests.fuzz.outcomes import FAILED, PASSED
from tests.fuzz.problems import Builder
from tests.fuzz.runner import Runner
from tests.fuzz.targets import open_target
from tests.support import ROOT
from tests.support.emulator.launcher import launcher_fixture  # noqa: F401
from torch_cutlass.testing.pool import Step

# The cases of other ops call these.
NOT_DRAWN = {"pack_weight", "compress_2to4", "decompress_2to4"}


def fuzz(tmp_path, arguments, module="tests.fuzz", **variables):
    """The exit code, the summary and the details."""
    output = tmp_path / "details.json"
    command = [sys.executable, "-m", module, *shlex.split(arguments), "--output", output]
    command += ["--hang-limit", "200"]  # A busy machine is no hang.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=False
    )
    return done.returncode, done.stdout, json.loads(output.read_text())


def assert_agrees(run, cases):
    code, summary, details = run
    assert code == 0, summary
    assert sum(details["cases"].values()) >= cases
    assert details["cases"].keys() == OPS.keys()
    assert details["gradients"] > cases // 4
    assert details["fences"] > 0
    return details


@pytest.fixture(name="runner")
def runner_fixture():
    with Runner(open_target("cpu")) as runner:
        yield runner


@pytest.fixture(name="run_case")
def run_case_fixture(runner):
    def run_case(case):
        op, choices = parsed(case)
        return runner.run(op, Draw(choices), lambda case: None)

    return run_case


def test_every_public_op_is_drawn():
    ops = {name for name in torch_cutlass.__all__ if hasattr(torch.ops.cutlass, name)}
    assert ops - NOT_DRAWN <= {*OPS, *FUSED}


@pytest.mark.parametrize("op", OPS)
def test_the_cpu_reference_agrees(runner, op):
    cases = Cases(1, [op], [])
    for index in range(10):
        outcome = runner.run(*cases.fresh(index), lambda case: None)
        assert outcome.status == PASSED, outcome


def test_the_emulated_gpu_agrees(tmp_path, launcher):
    folder = str(Path(launcher.library._name).parent)
    run = fuzz(tmp_path, "--device emulated --seed 24 --cases 150", TORCH_CUTLASS_LIB_DIR=folder)
    details = assert_agrees(run, 150)
    assert details["forced"] > 25
    assert details["kernels_reached"] > 50


def test_a_kernel_that_rounds_early_is_excused_each_time(tmp_path, launcher):
    kernel = "cutlass_sm90_gemm_bf16_rc_128x128x32_1x1x1_tensorop_s2_w64x32x32_i16x8x16_align1"
    sizes = "data=s9239 m=565 n=330 k=277"
    case = f"'gemm kernel={kernel} {sizes} activation=gelu_tanh alpha=-0.25 bias=True c=True'"
    folder = str(Path(launcher.library._name).parent)
    arguments = f"--device emulated --replay {case} {case}"
    _, summary, _ = fuzz(tmp_path, arguments, TORCH_CUTLASS_LIB_DIR=folder)
    assert "1 documented refusals" in summary
    assert "0 mismatches" in summary


@pytest.mark.gpu
def test_the_gpu_agrees(tmp_path):
    details = assert_agrees(fuzz(tmp_path, "--device cuda --seed 3 --cases 300 --jobs 2"), 300)
    assert details["kernels_reached"] > 50


def test_planted_faults_are_found_and_shrunk(tmp_path):
    arguments = "--ops linear syrk syr2k symm --time-limit 3000 --cases 50 --shrink-limit 150"
    code, summary, details = fuzz(tmp_path, arguments, "tests.scripts.planted_faults")
    shrunk = {each["shrunk"]["symptom"]: each["shrunk"]["case"] for each in details["findings"]}
    assert code == 1
    assert sum(details["cases"].values()) == 50
    assert shrunk["a crash: the process ended on signal 9 (Killed)"] == "symm dtype=float16"
    assert parsed(shrunk["a write in or round a"])[1].keys() == {"a.offset"}
    assert parsed(shrunk["the gradient of b is wrong"])[1].keys() <= {"backward", "data", "n", "k"}
    op, choices = parsed(shrunk["the result is wrong"])
    assert op == "linear"
    assert choices.keys() <= {"data", "m", "n", "k"}
    assert 17 <= int(choices["k"]) <= 20
    assert all(shlex.quote(case) in summary for case in shrunk.values())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_hang_is_reported_with_its_case():
    def serve(pipe):
        pipe.send(pipe.recv() or {})
        pipe.send(Step(*pipe.recv()))
        signal.pause()

    campaign = Campaign(cases=1, time_limit=600, shrink_limit=1)
    campaign.replay(forked(serve, hang_limit=0.1), ["trmm n=3"])
    (finding,) = campaign.findings.values()
    assert (finding.first.symptom, finding.first.case) == ("a hang", "trmm n=3")


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize(
    ("sizes", "axis", "victim"),
    [("m=24 n=24 k=3000", 1, "the result"), ("m=3000 n=24 k=24", 0, "the gradient of b")],
)
def test_the_bounds_show_one_term_of_thousands(
    run_case, monkeypatch, activation, sizes, axis, victim
):
    def lacks_a_term(a, b, **others):
        short = a.detach().index_fill(axis, torch.tensor(term), 0)
        wrong = right(short, b, **others)
        return wrong if axis else wrong - wrong.detach() + right(a, b, **others).detach()

    if activation == "relu2":  # Its slope takes on the whole rounding error of its input.
        sizes = sizes.replace("m=3000", "m=1500")
    case = f"gemm {sizes} activation={activation} backward=True a.frozen=True"
    right, term = torch_cutlass.gemm, 1234
    assert run_case(case).status == PASSED
    monkeypatch.setattr(torch_cutlass, "gemm", lacks_a_term)
    assert run_case(case).symptom == f"{victim} is wrong"


def test_tf32_shows_where_it_is_not_allowed(run_case, monkeypatch):
    def in_tf32(a, b, **others):
        return right((a.view(torch.int32) & -(2**13)).view(a.dtype), b, **others)

    right, case = torch_cutlass.gemm, "gemm dtype=float32 m=8 n=8 k=64 fine=a"
    monkeypatch.setattr(torch_cutlass, "gemm", in_tf32)
    assert run_case(case).status == FAILED
    assert run_case(f"{case} tf32=True").status == PASSED


def test_a_write_past_an_allocation_shows(run_case, monkeypatch):
    def overruns(a, b, **others):
        out = torch.empty_strided((3, 1), (1, 1), dtype=a.dtype).copy_(right(a, b, **others))
        ctypes.memset(out.data_ptr() + out.nbytes, 0, 1)
        return out

    right = torch_cutlass.gemm
    monkeypatch.setattr(torch_cutlass, "gemm", overruns)
    assert run_case("gemm m=3").symptom == "a write outside a result or a workspace"


@pytest.mark.gpu
def test_the_launchers_results_are_fenced():
    a = torch.ones(5, 8, dtype=torch.bfloat16, device="cuda")
    with fenced_allocations(a.device) as bands:
        out = torch_cutlass.gemm(a, a.T)
    assert out.eq(8).all()
    assert out.data_ptr() + out.nbytes in [band.data_ptr() for band in bands]
    assert torch.cat(bands).eq(POISON).all()


def test_an_error_is_a_mismatch_unless_the_options_explain_it(run_case, monkeypatch):
    def refuses(*_, **__):
        raise RuntimeError("gemm: kernel x cannot run: it computes syrk, not gemm")

    monkeypatch.setattr(torch_cutlass, "gemm", refuses)
    assert run_case("gemm").status == FAILED


@pytest.mark.parametrize("op", OPS)
def test_a_cases_text_makes_the_same_operands(op):
    def operands(draw):
        return OPS[op].build(Builder(draw, False, True, True)).operands

    _, draw = Cases(len(op), [op], []).fresh(0)
    first = operands(draw)
    again = operands(Draw(parsed(written(op, draw.unusual))[1]))
    assert first.keys() == again.keys()
    for name, operand in first.items():
        assert operand.layout == again[name].layout
        torch.testing.assert_close(
            operand.values, again[name].values, rtol=0, atol=0, equal_nan=True
        )
