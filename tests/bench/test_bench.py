"""The benchmark's logic on CPU tensors, with a timer that always finds us twice as fast."""

import json

import pytest
import torch

import torch_cutlass
from bench import command, measure, overheads, suites
from bench.results import Result, format_summary, summarize
from tests.support.emulator.gpu import CPU, EmulatedGpu
from torch_cutlass.catalog.manifest import Manifest


class Timer:
    def __init__(self, operands):
        self.operands = operands

    def capture(self, contender):
        return contender(*self.operands)

    def seconds_per_call(self, graphs, rounds, turn_seconds):
        return [1e-6, 2e-6]


@pytest.fixture(autouse=True)
def small_shapes(monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "Timer", Timer)
    monkeypatch.setattr(torch, "compile", lambda function, **settings: function)
    monkeypatch.setattr(command, "current_gpu", lambda name: CPU)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "No GPU")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shapes.txt").write_text("24 40 32")
    (tmp_path / "shapes.json").write_text('{"batched": {"shapes": [[3, 24, 40, 32]]}}')


def bench(line):
    return command.main(line.split())


def saved(tmp_path):
    return json.loads((tmp_path / "out.json").read_text())


@pytest.mark.parametrize(
    ("suite", "products"),
    [
        ("train", [1, 1, 1]),
        ("prefill", [1]),
        ("decode", [1]),
        ("batched", [3]),
        ("unaligned", [1, 1, 1]),
        ("fused", [1, 2]),
        ("mlp", [6, 9]),
        ("head", [3]),
        ("int8", [1]),
        ("precision", [1, 1, 1]),
    ],
)
def test_each_suite_agrees_with_pytorch_and_counts_its_work(tmp_path, suite, products):
    shapes = "shapes.json" if suite == "batched" else "shapes.txt"
    assert bench(f"{suite} --shapes {shapes} --json out.json") == 0
    report = saved(tmp_path)
    assert [r["flops"] for r in report["results"]] == [2 * 24 * 40 * 32 * p for p in products]
    assert report["summaries"][suite]["geometric_mean"] == pytest.approx(2)
    assert (report["gpu"], report["versions"]["torch"]) == ("No GPU", torch.__version__)
    assert suites.suite_shapes(suite, suites.SHAPES_FILE)


def test_training_times_the_three_products_of_a_linear_layer():
    operands = [case.operands for case in suites.training(2, 3, 5, CPU)]
    assert [[(x.shape, x.stride()) for x in pair] for pair in operands] == [
        [((2, 5), (5, 1)), ((5, 3), (1, 5))],
        [((2, 3), (3, 1)), ((3, 5), (5, 1))],
        [((3, 2), (1, 3)), ((2, 5), (5, 1))],
    ]


def test_the_table_names_the_kernels_that_the_options_allow(monkeypatch, capsys):
    with EmulatedGpu(monkeypatch, list(Manifest())) as gpu:
        assert bench("prefill --shapes shapes.txt --family cutlass") == 0
    assert gpu.plans[0].family == "cutlass"
    assert gpu.plans[0].kernel in capsys.readouterr().out


@pytest.mark.parametrize("error", [8, torch.nan])
def test_a_wrong_result_is_not_timed(monkeypatch, tmp_path, capsys, error):
    def gemm(a, b):
        product = a @ b
        product[-1, -1] += error
        return product

    monkeypatch.setattr(torch_cutlass, "gemm", gemm)
    assert bench("prefill --shapes shapes.txt --json out.json") == 1
    assert "FAILED: output 0" in capsys.readouterr().out
    assert saved(tmp_path)["results"][0]["seconds"] is None


def test_saved_results_give_the_same_table_and_a_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert bench("train decode --shapes shapes.txt --json out.json") == 0
    table = capsys.readouterr().out
    assert bench("--json out.json --plot out.png") == 0
    assert capsys.readouterr().out == table
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_the_summary_is_a_geometric_mean_the_worst_case_and_the_share_that_loses():
    results = [Result("s", "fast", 1, 8), Result("s", "slow", 2, 1), Result("s", "bad", fault="")]
    expected = {"geometric_mean": 2, "worst": 0.5, "worst_case": "slow", "failed": 1}
    assert summarize(results) == pytest.approx(expected | {"losing_share": 0.5})
    repeated = [Result("s", "same", 1, theirs) for theirs in (0.96, 0.97, 1, 2)]
    assert format_summary(repeated).endswith("worst 0.960 (same), 25.0% under 0.97")


def test_the_overheads_are_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(overheads, "CALLS", 1)
    assert bench("host startup --rounds 1 --json out.json") == 0
    results = saved(tmp_path)["results"]
    assert [result["suite"] for result in results] == ["host", "host", "startup", "startup"]
    assert all(result["seconds"] > 0 for result in results)


@pytest.mark.parametrize(
    ("line", "content", "cause"),
    [
        ("", "", "name a suite"),
        ("fft", "", "not fft"),
        ("batched --shapes shapes.txt", "", "batched takes `batch M N K`"),
        ("train --shapes shapes.json", "", 'has no {"train"'),
        ("train --shapes file.json", '{"train": {"sha', "is not JSON"),
        ("train --shapes file.json", '{"train": {"shapes": [[8, 0, 8]]}}', "all positive"),
        ("train --shapes file.txt", "8 8 8 f16", "names a dtype or a layout"),
        ("random_decode --shapes file.json", '{"models": {"shapes": []}}', "has no models"),
        ("random_decode --shapes file.json", '{"models": {"shapes": [[8]]}}', "takes `hidden"),
        ("bert-lengths --rounds 28", "", "at most 27 rounds"),
        ("--json file.json", "{}", "is not what --json writes"),
    ],
)
def test_an_error_is_one_line(tmp_path, capsys, line, content, cause):
    for name in ("file.json", "file.txt"):
        (tmp_path / name).write_text(content)
    assert bench(line) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message


def test_the_epilogues_agree_with_their_functions_beside_each_rival(tmp_path):
    assert bench("epilogues --shapes shapes.txt --json out.json") == 0
    assert [r["flops"] for r in saved(tmp_path)["results"]] == [2 * 24 * 40 * 32] * 12
    assert suites.suite_shapes("epilogues_gemm", suites.SHAPES_FILE) == [(8192, 4096, 1024)]
