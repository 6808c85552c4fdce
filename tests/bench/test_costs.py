"""The tool that measures, fits and checks the cost model."""

from dataclasses import replace
from itertools import islice

import pytest
import torch

from bench import costs
from tests.support.emulator.gpu import EmulatedGpu
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.cli.shapes import Shape
from torch_cutlass.planner.cost.counts import count_work
from torch_cutlass.planner.cost.model import COSTS
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.problem import Options
from torch_cutlass.planner.schedules import Workload, schedules

SPECS = list(Manifest(include=["dsl_sm90_gemm_bf16_rc_*"]))[::3]


def test_the_check_compares_the_pick_with_the_best(monkeypatch, tmp_path, capsys):
    gpu = EmulatedGpu(monkeypatch, SPECS, costs)

    class Timer:
        """The planner's pick takes 11 seconds, and each other candidate 10."""

        def __init__(self, operands):
            self.operands, self.seconds = operands, iter([11] + [10] * 9)

        def capture(self, contender):
            contender(*self.operands)
            return next(self.seconds)

        def seconds_per_call(self, graphs, *settings):
            return graphs

    monkeypatch.setattr(costs, "Timer", Timer)
    monkeypatch.setattr(costs, "random_shapes", lambda seed: [Shape(8, 64, 72)] * 2)
    samples = tmp_path / "samples.jsonl"
    with gpu:
        assert costs.main(["measure", str(samples), "--candidates", "5"]) == 0
    assert [len(sample.timings) for sample in costs.read_samples([samples])] == [5, 5]
    assert costs.main(["check", str(samples)]) == 0
    assert "On 2 shapes the pick is slower than the best by 10.0%" in capsys.readouterr().out


def test_quantized_calls_cover_both_ops_at_their_stated_sizes():
    calls = list(islice(costs.quantized_calls(0, torch.device("meta")), 30))
    assert {call.op for _, call in calls} == {"scaled_gemm", "mixed_gemm"}
    assert all(call(*call.operands).shape == (shape.m, shape.n) for shape, call in calls)


def test_a_fit_finds_the_coefficient_that_made_the_timings():
    pytest.importorskip("scipy")
    gpu, truth = GPUS["H100"], (replace(COSTS[0], sent_element=2 * COSTS[0].sent_element), COSTS[1])
    samples = []
    for shape in islice(costs.random_shapes(0), 60):
        work = Workload(1, shape.m, shape.n, shape.k, epilogue_bytes=2)
        timings = [
            (
                spec.name,
                each,
                truth[spec.schedule == "decode"].seconds(count_work(spec, work, each, gpu)),
            )
            for spec in SPECS
            for each in schedules(spec, work, gpu, Options())
            if not each.stream_k_workers
        ]
        samples.append(costs.Sample(gpu, work, timings, slowdown=1))
    assert costs.fitted(samples)[0].sent_element == pytest.approx(truth[0].sent_element, rel=0.1)
