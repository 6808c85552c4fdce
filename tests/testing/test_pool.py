"""`verify` with real child processes that pass, fail, crash and hang."""

import json
import os
import signal
from contextlib import closing

import pytest

from tests.support.emulator.gpu import EmulatedGpu
from tests.support.emulator.worker import FATAL, RIGHT, SPECS
from torch_cutlass.cli import main, verify
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.runtime.verification import results_for
from torch_cutlass.testing import pool, worker
from torch_cutlass.testing.results import Outcome, Setup
from torch_cutlass.testing.worker import verify_in_children

AMPLE_SECONDS = 600


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """The children, none of which may outlive the test."""
    processes, start = [], pool.subprocess.Popen

    def recorded(*arguments, **keywords):
        processes.append(start(*arguments, **keywords))
        return processes[-1]

    monkeypatch.setattr(worker, "WORKER", "tests.support.stand_in_worker")
    monkeypatch.setattr(pool.subprocess, "Popen", recorded)
    yield processes
    for process in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(process.pid, 0)


def check(*batches, time_limit=AMPLE_SECONDS, jobs=1):
    return verify_in_children(batches, Setup("cpu", 1), time_limit, jobs)


def test_one_child_serves_until_it_crashes(started):
    results = list(check(["passed 1", "failed", "crashed"], ["passed 2", "dies", "passed 3"]))
    assert [(result.outcome.value, *result.faults) for result in results] == [
        ("passed",),
        ("failed", "1 element wrong"),
        ("crashed", "the second case: crashed: illegal address"),
        ("passed",),
        ("crashed", "the second case: crashed: the process ended on signal 9 (Killed)"),
        ("passed",),
    ]
    assert [int(x.build) for x in results] == [started[i].pid for i in (0, 0, 0, 1, 1, 2)]
    assert [process.returncode for process in started] == [0, -9, 0]


def test_a_hang_costs_one_kernel(monkeypatch):
    # The clock stands still until the kernel that hangs says so.
    steps, poll = [], pool.Child.poll

    def counting(job):
        result = poll(job)
        if job.step and job.step.case == "hanging":
            steps.append(job.step)
        return result

    monkeypatch.setattr(pool.Child, "poll", counting)
    monkeypatch.setattr(pool, "monotonic", lambda: 10.0 * len(steps))
    first, hung, last = check(["passed 1", "hangs", "passed 2"], time_limit=5)
    assert (first.outcome, last.outcome) == (Outcome.PASSED, Outcome.PASSED)
    assert hung.outcome is Outcome.HUNG
    assert hung.faults == ["hanging: hung: no answer in 5 s"]


def test_jobs_share_the_batches_and_keep_each_whole(started):
    batches = [[f"passed {batch} {i}" for i in range(3)] for batch in range(4)]
    results = list(check(*batches, jobs=2))
    builds = {result.kernel: result.build for result in results}
    assert len(results) == len(builds) == 12
    assert set(builds.values()) == {str(process.pid) for process in started}
    assert [len({builds[kernel] for kernel in batch}) for batch in batches] == [1] * 4
    assert len(started) == 2


def test_a_child_that_ends_between_kernels_blames_none():
    _, lost, last = check(["passed 1", "exits-early", "passed 2"])
    assert (lost.outcome, lost.build, last.outcome) == (Outcome.UNTRIED, None, Outcome.PASSED)


def test_a_child_that_cannot_start_ends_the_run(started):
    with pytest.raises(RuntimeError, match=r"before it ran any kernel: .* status 5"):
        list(check(["exits-early", "passed"]))
    assert len(started) == 1


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_ends_every_child(started, capfd):
    with pytest.raises(KeyboardInterrupt):
        list(check(["hangs"], ["interrupts"], jobs=2))
    assert [process.returncode for process in started] == [-9, -9]
    assert capfd.readouterr().err == ""


def test_a_reader_that_leaves_early_ends_every_child(started):
    with closing(check(["hangs"], ["passed 1", "passed 2"], jobs=2)) as results:
        next(results)
    assert [process.returncode for process in started] == [-9, -9]


def test_the_real_worker_feeds_the_record_and_the_report(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TORCH_CUTLASS_VERIFIED", str(tmp_path / "verified.json"))
    monkeypatch.setattr(worker, "WORKER", "tests.support.emulator.worker")
    EmulatedGpu(monkeypatch, SPECS, verify, gpu="B200")
    monkeypatch.setattr(verify, "verify_in_children", verify_in_children)
    assert main(["verify", "--verbose"]) == 1
    assert capsys.readouterr().out.splitlines() == [
        f"ok {RIGHT.name}",
        f"FAILED {FATAL.name}",
        "  gemm(a, b) at 40x48x24: crashed: the process ended with status 7",
        "B200: 1 kernel passed, 1 failed",
    ]
    assert results_for(SPECS, GPUS["B200"]) == {RIGHT.name: True, FATAL.name: False}
    report = json.loads((tmp_path / "verify-report.json").read_text())
    assert report["outcomes"] == {"passed": 1, "crashed": 1}
