"""The suites whose shapes are new in each run, on CPU tensors."""

import json
from collections import Counter
from math import prod
from types import SimpleNamespace

import pytest
import torch.nn.functional as F

import torch_cutlass
from bench import command, draws, new_tokens
from bench.suites import FRESH, SHAPES_FILE, suite_shapes
from tests.bench.test_bench import bench, saved, small_shapes  # noqa: F401


@pytest.fixture(autouse=True)
def small_model(tmp_path):
    (tmp_path / "model.json").write_text('{"models": {"shapes": [[16, 24, 2, 1, 8]]}}')


def cases(tmp_path):
    return [result["case"] for result in saved(tmp_path)["results"]]


@pytest.mark.parametrize(
    ("name", "listed", "drawn", "least", "most"),
    [
        ("random", 0, 450, 16, 32768),
        ("random_prefill", 0, 100, 129, 4096),
        ("random_decode", 0, 100, 1, 128),
        ("random_int4", 0, 100, 129, 2048),
        ("thin", 7, 20, 4096, 1 << 20),
        ("thin_tf32", 7, 20, 4096, 1 << 20),
        ("tiny_batches", 5, 25, 4096, 1 << 18),
    ],
)
def test_a_seed_decides_the_draw(name, listed, drawn, least, most):
    shapes = suite_shapes(name, SHAPES_FILE, 1)
    assert len(shapes) == listed + drawn
    assert all(least <= shape[0] <= most and min(shape) > 0 for shape in shapes)
    assert suite_shapes(name, SHAPES_FILE, 1, count=3) == shapes[: listed + 3]
    other = suite_shapes(name, SHAPES_FILE, 2)
    assert other[:listed] == shapes[:listed]
    assert other[listed:] != shapes[listed:]


def test_random_layers_have_round_widths_and_any_number_of_tokens():
    shapes = suite_shapes("random", SHAPES_FILE)
    assert max(map(prod, shapes)) <= 3e11
    assert {width for shape in shapes for width in shape[1:]} <= set(range(128, 16385, 64))
    assert {m % 8 for m, _, _ in shapes} == set(range(8))


def test_a_model_gives_its_layers_apart_and_merged():
    widening = [(n, 2560) for n in (4096, 1024, 6144, 9728, 19456)]
    assert draws.weights(2560, 9728, 32, 8, 128) == [*widening, (2560, 4096), (2560, 9728)]


def test_the_printed_seed_repeats_a_run(tmp_path, capsys):
    line = "--shapes model.json --count 3 --batch-invariant --json out.json"
    assert bench(f"random_prefill random_int4 random_decode {line}") == 0
    seed, first = saved(tmp_path)["settings"]["seed"], cases(tmp_path)
    assert f"seed={seed}," in capsys.readouterr().out
    assert len(first) == 9
    assert bench(f"random_decode {line} --seed {seed}") == 0
    assert cases(tmp_path) == first[6:]
    assert bench(f"random_decode {line} --seed 0") == 0
    assert "seed=0," in capsys.readouterr().out


def test_random_takes_the_products_in_turn_and_thin_takes_all(tmp_path):
    (tmp_path / "four.txt").write_text("".join(f"{m} 8 16\n" for m in (1, 2, 3, 4)))
    assert bench("random thin --shapes four.txt --json out.json") == 0
    products = [case.split(maxsplit=1)[1] for case in cases(tmp_path)]
    three = ["forward", "input grad", "weight grad"]
    assert products == [*three, "forward", *three * 4]


def test_all_leaves_out_what_is_drawn():
    assert command._selection(["fresh"])[0] == list(FRESH)
    assert set(command.NAMES) - set(command._selection(["all"])[0]) == set(FRESH)


def test_a_report_without_a_seed_or_a_losing_share_opens(tmp_path, capsys):
    report = {
        "gpu": "H200",
        "versions": {"torch": "2.11.0"},
        "settings": {"family": None, "batch_invariant": False, "rounds": 8},
        "results": [{"suite": "decode", "case": "a", "seconds": 2e-6, "torch_seconds": 1e-6}],
        "summaries": {"decode": {"geometric_mean": 0.5, "worst": 0.5, "worst_case": "a"}},
    }
    (tmp_path / "old.json").write_text(json.dumps(report))
    assert bench("--json old.json") == 0
    title, *_, summary = capsys.readouterr().out.splitlines()
    assert title == "H200: torch 2.11.0, rounds=8"
    assert summary == "geometric mean 0.500, worst 0.500 (a), 100.0% under 0.97"


def test_new_tokens_times_each_m_when_it_is_new_and_when_it_is_known(monkeypatch, tmp_path):
    """The clock counts 100 for a shape that a side meets first, and 1 for one that it knows."""
    sizes = {"N": 40, "K": 32, "N_STEP": 8, "MOST_TOKENS": 20, "CALLS": 3, "RESERVED_BYTES": [1]}
    for name, value in sizes.items():
        monkeypatch.setattr(new_tokens, name, value)
    seen = {"ours": Counter(), "theirs": Counter()}
    clock = [0]

    def charging(side, op):
        def call(*operands):
            out = op(*operands)
            clock[0] += 1 if seen[side][out.shape] else 100
            seen[side][out.shape] += 1
            return out

        return call

    for name in ("linear", "gated_gemm", "scaled_gemm", "mixed_gemm"):
        monkeypatch.setattr(torch_cutlass, name, charging("ours", getattr(torch_cutlass, name)))
    monkeypatch.setattr(new_tokens, "F", SimpleNamespace(linear=charging("theirs", F.linear)))
    monkeypatch.setattr(new_tokens, "perf_counter", lambda: clock[0])
    assert bench("new_tokens --rounds 2 --json out.json") == 0
    times = [(r["seconds"], r["torch_seconds"]) for r in saved(tmp_path)["results"]]
    assert times == [(100, 100), (100, None), (1, None), (100, None)] * 4
    assert len(seen["theirs"]) == 4 * (1 + 2 * 3)
    assert seen["theirs"].keys() <= seen["ours"].keys()
