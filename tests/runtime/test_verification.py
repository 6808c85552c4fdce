"""What dispatch may use on a GPU where our kernels have never run."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support.capabilities import NO_SUCH_KERNEL
from tests.support.emulator.gpu import CPU, EmulatedGpu
from tests.support.emulator.launcher import launcher_fixture  # noqa: F401
from tests.support.emulator.steps import run_plan
from tests.support.small_cases import shrink_cases
from torch_cutlass import explain, gemm, options
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.cli import info, main, verify
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.plan import PlanError
from torch_cutlass.runtime import (
    devices,
    notices,
    packs,
    policy,
    tuning,
    verification,
    verify_results,
)
from torch_cutlass.runtime.notices import NeverRunWarning
from torch_cutlass.runtime.verification import FAILED, UNVERIFIED
from torch_cutlass.testing.choices import choices_of

pytestmark = pytest.mark.filterwarnings("ignore::torch_cutlass.runtime.notices.NeverRunWarning")

OURS, OTHER, *_ = Manifest([100], include=["dsl_sm100_gemm_bf16_rc_*"])
[THEIRS] = Manifest([100], include=["cutlass_sm100_gemm_bf16_rc_*_tensorop_*"])
A = torch.ones(32, 32).bfloat16()


@pytest.fixture(autouse=True)
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUTLASS_VERIFIED", str(tmp_path / "verified.json"))
    monkeypatch.setenv("TORCH_CUTLASS_TUNING", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(notices, "_given", {})
    return tmp_path / "verified.json"


@pytest.fixture
def gpu(monkeypatch):
    shrink_cases(monkeypatch)
    with EmulatedGpu(monkeypatch, [OURS, OTHER, THEIRS], verify, info, gpu="B200") as gpu:
        yield gpu


def multiply():
    assert (gemm(A, A.T) == 32).all()


def candidates():
    return {choice.kernel for choice in choices_of(multiply)[1]}


def verified(gpu, spec, passes=True):
    gpu.run = run_plan if passes else lambda *arguments: [x + 1 for x in run_plan(*arguments)]
    assert main(["verify", "--include", spec.name]) == (not passes)
    gpu.run = run_plan


@contextmanager
def warned(category):
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if each.category is category]


def test_the_default_is_the_cutlass_family_with_one_notice(gpu):
    with warned(NeverRunWarning) as messages:
        multiply()
        assert candidates() == {THEIRS.name}
    [notice] = messages
    assert all(words in notice for words in ("B200", "compiled, never run", "torch-cutlass verify"))
    assert gpu.plans[0].kernel == THEIRS.name
    assert gpu.plans[0].rejected == dict.fromkeys((OURS.name, OTHER.name), UNVERIFIED)


def test_forcing_needs_no_result(gpu):
    with options(family="dsl"):
        assert candidates() == {OURS.name, OTHER.name}
    with options(kernel=OTHER.name):
        assert candidates() == {OTHER.name}


def test_verify_admits_only_what_passed_and_a_failure_withdraws_it(gpu):
    verified(gpu, OURS)
    assert candidates() == {OURS.name, THEIRS.name}
    verified(gpu, OURS, passes=False)
    assert candidates() == {THEIRS.name}
    assert gpu.plans[-1].rejected == {OURS.name: FAILED, OTHER.name: UNVERIFIED}
    with options(family="dsl"):
        assert candidates() == {OTHER.name}


def test_a_result_holds_for_one_build_on_one_model(gpu, monkeypatch):
    verified(gpu, OURS)
    first, gpu.build = gpu.build, "rebuilt"
    assert candidates() == {THEIRS.name}
    verified(gpu, OTHER)
    gpu.build = first
    assert candidates() == {OURS.name, THEIRS.name}
    monkeypatch.setattr(devices, "describe", lambda index: replace(GPUS["B200"], name="GB200"))
    assert candidates() == {THEIRS.name}


def test_the_notice_ends_once_every_kernel_has_been_tried(gpu):
    assert main(["verify"]) == 0
    notices._given.clear()
    with warned(NeverRunWarning) as messages:
        multiply()
    assert messages == []


def test_a_call_that_needs_a_withheld_kernel_says_what_to_do(gpu):
    verified(gpu, THEIRS, passes=False)
    with pytest.raises(PlanError, match=r'run `torch-cutlass verify`, .* options\(family="dsl"\)'):
        multiply()
    with options(family="cutlass"), pytest.raises(PlanError, match=f"failed .*'{THEIRS.name}'"):
        multiply()
    with options(kernel=THEIRS.name):
        multiply()
    with pytest.raises(PlanError, match="torch-cutlass build"):
        gemm(A.half(), A.half())


def test_the_gpu_tests_skip_only_what_an_architecture_cannot_have(gpu):
    with options(family="dsl"):
        with pytest.raises(PlanError) as not_built:
            gemm(A.half(), A.half())
        with pytest.raises(PlanError, match=NO_SUCH_KERNEL):
            explain("gemm", A.double(), A.double(), gpu="B200")
    assert not NO_SUCH_KERNEL.search(str(not_built.value))


def test_a_tuning_entry_admits_nothing(gpu):
    key, _ = choices_of(multiply)
    with options(family="dsl"):
        choice = next(choices_of(multiply)[1])
    tuning.save("B200", {key: choice})
    with warned(tuning.TuningWarning) as messages:
        multiply()
    assert (gpu.plans[-1].kernel, messages) == (THEIRS.name, [])
    assert main(["verify"]) == 0
    multiply()
    assert (gpu.plans[-1].kernel, gpu.plans[-1].is_tuned) == (choice.kernel, True)


def document(table, version=verify_results.FORMAT_VERSION):
    return json.dumps({"version": version, "gpus": {"B200": table}})


PASSED = {"pack-launcher": {OURS.name: True}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (document(PASSED)[:-9], "cut short"),
        (document(PASSED, version=99), "version is 99"),
        (document(PASSED | {"other": []}), "true or false"),
        (document({"pack-launcher": {OURS.name: "false"}}), "true or false"),
    ],
    ids=["cut", "newer", "list", "string"],
)
def test_a_damaged_record_warns_once_admits_nothing_and_stays(gpu, record, capsys, text, cause):
    record.write_text(text)
    with warned(verify_results.RecordWarning) as messages:
        assert candidates() == candidates() == {THEIRS.name}
    [message] = messages
    assert cause in message
    assert main(["verify"]) == 1
    assert cause in capsys.readouterr().err
    assert record.read_text() == text


def test_racing_writers_lose_nothing(record):
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda i: verify_results.save("B200", "build", str(i), i % 2 == 0), range(16))
        )
    assert verify_results.read_table(record, "B200") == {
        "build": {str(i): i % 2 == 0 for i in range(16)}
    }


def test_hopper_neither_reads_nor_writes_the_record(monkeypatch, record):
    shrink_cases(monkeypatch)
    record.write_text("damaged")
    spec = next(iter(Manifest(include=["dsl_sm90_gemm_bf16_rc_*"])))
    with EmulatedGpu(monkeypatch, [spec], verify) as gpu, warnings.catch_warnings():
        warnings.simplefilter("error")
        verified(gpu, spec, passes=False)
        assert candidates() == {spec.name}
    assert record.read_text() == "damaged"


def test_a_named_gpu_has_no_results_and_no_notice(gpu):
    assert main(["verify"]) == 0
    notices._given.clear()
    x = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    with warned(NeverRunWarning) as messages:
        plan = explain("gemm", x, x.T, gpu="B200")
        with options(family="dsl"):
            assert explain("gemm", x, x.T, gpu="B200").family == "dsl"
    assert (plan.family, plan.rejected[OURS.name], messages) == ("cutlass", UNVERIFIED, [])


def test_replace_all_leaves_pytorch_what_would_raise(gpu, monkeypatch):
    monkeypatch.setattr(policy, "installed_launcher", lambda: None)
    monkeypatch.setattr(packs, "kernels", lambda: [OURS])

    def reason():
        return policy.why_keep_pytorch(A.dtype, torch.device("cuda", 0), replace_all=True)

    assert "has passed `torch-cutlass verify`" in reason()
    verified(gpu, OURS)
    assert reason() is None


def test_info_counts_the_results(gpu, monkeypatch, capsys):
    verified(gpu, OURS)
    verified(gpu, THEIRS, passes=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert main(["info"]) == 0
    assert capsys.readouterr().out.count("B200: 1 of 3 kernels passed, 1 failed; run `") == 1


def test_the_report_has_every_kernel_and_no_folder(gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")

    def run(plan, *arguments):
        if plan.spec == OURS:
            raise RuntimeError(f"cannot load {Path.home()}/lib/a or /srv/ada/b")
        if plan.spec == OTHER:
            raise KeyboardInterrupt
        return run_plan(plan, *arguments)

    gpu.run, path = run, tmp_path / "new" / "report.json"
    assert main(["verify", "--report", str(path)]) == 130
    assert str(path) in capsys.readouterr().err
    report = json.loads(path.read_text())
    assert report["kernels"] == {
        THEIRS.name: {"build": gpu.build, "outcome": "passed", "faults": []},
        OURS.name: {
            "build": gpu.build,
            "outcome": "failed",
            "faults": ["cannot load a or b"],
        },
        OTHER.name: {"build": None, "outcome": "untried", "faults": []},
    }
    assert (report["gpu"]["name"], report["versions"]["torch"]) == ("B200", torch.__version__)
    expected = {THEIRS.name: True, OURS.name: False, OTHER.name: None}
    assert verification.results_for(packs.kernels(), GPUS["B200"]) == expected


def test_a_bad_path_for_the_report_is_refused_before_any_case(gpu, tmp_path, capsys):
    assert main(["verify", "--report", str(tmp_path)]) == 1
    assert ("Is a directory" in capsys.readouterr().err, gpu.plans) == (True, [])


def test_verifying_in_this_process_records_nothing(gpu, record):
    assert list(verify.verify([OURS], CPU)) == [(OURS, [])]
    assert not record.exists()


@pytest.mark.parametrize("action", ["always", "error"])
def test_the_notice_passes_through_the_launcher_once(launcher, monkeypatch, action):
    monkeypatch.setattr(devices, "describe", lambda index: GPUS["B200"])
    monkeypatch.setattr(packs, "kernels", lambda: [OURS, THEIRS])
    op, launcher.status = launcher.twin("gemm"), 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action, NeverRunWarning)
        if action == "error":
            with pytest.raises(RuntimeError, match="compiled, never run"):
                op(A, A.T)
        op(A, A.T)
        op(A[:8], A.T)
    assert [each.category for each in caught] == [NeverRunWarning] * (action == "always")
    assert launcher.launched == [THEIRS.name] * 2
