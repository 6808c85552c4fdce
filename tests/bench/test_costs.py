"""The tool that measures, fits and checks the cost model."""

from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

from bench.costs import command, fitting, problems, samples
from tests.support.emulator.gpu import EmulatedGpu
from tests.support.emulator.steps import run_plan
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.cli.shapes import Shape
from torch_cutlass.planner.cost import coefficients
from torch_cutlass.planner.cost.counts import count_work
from torch_cutlass.planner.cost.model import costs_of
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.problem import Options
from torch_cutlass.planner.schedules import Workload, schedules

SPECS = list(Manifest(include=["dsl_sm90_gemm_bf16_rc_*"]))[::3]


@pytest.fixture
def measure(monkeypatch, tmp_path):
    """The planner's pick takes 11 seconds, and each other candidate 10."""
    gpu, path = EmulatedGpu(monkeypatch, SPECS, command), tmp_path / "samples.jsonl"

    def timer(operands, graph_seconds):
        seconds = iter([11] + [10] * 9)
        graph = lambda *_: next(seconds)  # noqa: E731
        return SimpleNamespace(record=graph, capture=graph, seconds_in_turn=lambda x, _: x)

    def measure(error=0):
        def runner(plan, arguments, names):
            return lambda *x: run_plan(plan, zip(names, x, strict=True), arguments)[0] + error

        monkeypatch.setattr(samples, "PlanRunner", runner)
        with gpu:
            assert command.main(["measure", str(path), "--candidates", "5"]) == bool(error)
        return path

    monkeypatch.setattr(samples, "Timer", timer)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(problems, "random_shapes", lambda seed: [Shape(8, 64, 72)] * 2)
    monkeypatch.setattr(command, "PLAIN_KINDS", ("plain",))
    return measure


def test_the_check_compares_the_pick_with_the_best(measure, capsys):
    path = measure()
    assert [len(sample.timings) for sample in samples.read_samples([path])] == [5, 5]
    assert command.main(["check", str(path)]) == 0
    assert "On 2 shapes the pick is slower than the best by 10.0%" in capsys.readouterr().out


def test_a_wrong_candidate_is_not_timed(measure, capsys):
    assert measure(error=2).read_text() == ""
    assert "is wrong" in capsys.readouterr().err


def test_quantized_calls_cover_both_ops():
    calls = list(
        islice(problems.random_calls(0, problems.QUANTIZED_KINDS, torch.device("meta")), 30)
    )
    assert {call.op for call in calls} == {"scaled_gemm", "mixed_gemm"}
    for op, arguments, _ in calls:
        assert len(getattr(torch.ops.cutlass, op)(**arguments)) == len(arguments["a"])


def test_a_fit_finds_the_coefficient_that_made_the_timings():
    pytest.importorskip("scipy")
    gpu, present = GPUS["H100"], coefficients.PERSISTENT
    truth, found = replace(present, sent_element=2 * present.sent_element), []
    for shape in islice(problems.random_shapes(0), 40):
        work = Workload(1, shape.m, shape.n, shape.k, epilogue_bytes=2)
        timings = [
            samples.Timing(
                spec.name, work, x, 0, truth.seconds(count_work(spec, work, x, gpu), None)
            )
            for spec in SPECS
            for x in schedules(spec, work, gpu, Options())
            if costs_of(spec) is present and not x.stream_k_workers
        ]
        found.append(samples.Sample(gpu, timings, slowdown=1))
    fitted = fitting.fitted(found)["PERSISTENT"]
    assert fitted.sent_element == pytest.approx(truth.sent_element, rel=0.1)
