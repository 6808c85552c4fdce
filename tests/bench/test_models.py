"""The benchmark of whole models, at a tiny size on the CPU."""

import json
import multiprocessing
from dataclasses import replace

import pytest
import torch

from bench import command, models
from bench.results import Result, format_row
from bench.routes import BACKEND, COMPILE, COMPILE_LAYERS, CONVERT, EAGER, FP8, TORCHAO
from bench.rows import ROWS
from bench.side import Side
from bench.workloads import build
from tests.support.compiling import interpreted
from tests.support.emulator.gpu import CPU
from torch_cutlass.runtime import choice_tables

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32, "num_key_value_heads": 1, "vocab_size": 61, "image_size": 32}
FP8_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "head_dim": 32, "intermediate_size": 64}
FP8_SIZES |= {"moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2}


def tiny(name, **changes):
    row = ROWS[name]
    sizes = SIZES | FP8_SIZES if name.endswith("fp8") else SIZES
    return replace(row, config=row.config | sizes, batch=2, length=24, steps=2, **changes)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command on these rows, and returns its status and results."""
    monkeypatch.setattr(command, "current_gpu", lambda name: CPU)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "No GPU")

    def run(words, rows):
        monkeypatch.setattr(command, "ROWS", rows)
        status = command.main([*words, "--rounds", "2", "--json", str(tmp_path / "out.json")])
        return status, json.loads((tmp_path / "out.json").read_text())["results"]

    return run


@pytest.fixture
def make_side(monkeypatch, tmp_path):
    """Sides in this process, whose settings are put back afterwards."""
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(choice_tables, "SWEEP_SECONDS", choice_tables.SWEEP_SECONDS)
    locks = tmp_path / "timing", tmp_path / "memory"
    with (
        torch._inductor.config.patch(compile_threads=1),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=False),
    ):
        yield lambda row, route: Side(row, route, CPU, {}, tmp_path, *locks, 1, 5)


@pytest.mark.parametrize(
    "name", ["gpt2-convert", "vit-backend", "bert-backend", "llama1b-lora", "llama1b-fp32"]
)
def test_both_sides_of_a_row_take_the_same_first_step(name, make_side):
    ours, theirs = (make_side(tiny(name), x).warm_up()[0] for x in (CONVERT, EAGER))
    assert models.disagreement(ours, theirs) is None
    for wrong in (2 * ours["loss"][0], torch.nan):
        assert "in its loss" in models.disagreement(ours | {"loss": [wrong]}, theirs)


@pytest.mark.parametrize("name", ["llama1b-trainer", "llama1b-sft"])
def test_a_trainer_is_timed(name, make_side, monkeypatch):
    monkeypatch.setattr("gc.collect", int)  # Late in the suite, each takes a second.
    ours, theirs = (make_side(tiny(name), route) for route in (CONVERT, EAGER))
    try:
        assert models.disagreement(ours.warm_up()[0], theirs.warm_up()[0]) is None
        assert ours.seconds_per_step() > 0
    finally:
        ours.workload.trainer.accelerator.state._reset_state(True)


@pytest.mark.parametrize(
    ("name", "route", "count"),
    [
        ("gpt2-backend", BACKEND, 2),
        ("decode1-backend", COMPILE, 1),
        ("llama8b-fp8", COMPILE_LAYERS, 6),
        ("llama8b-fp8", TORCHAO[0], 6),
        ("llama8b-fp8", TORCHAO[1], 6),
        ("llama1b-fp8", FP8[0], 0),
        ("llama1b-fp8", FP8[1], 6),
        ("qwen3-moe-fp8", FP8[2], 0),
        ("qwen3-moe-fp8", FP8[3], 6),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_a_side_compiles_before_it_runs_and_sleeps_until_its_turn(name, route, count, make_side):
    if route in TORCHAO:
        pytest.importorskip("torchao")
    row = tiny(name)
    side, eager = make_side(row, route), make_side(row, EAGER)
    torch.compiler.reset()
    with interpreted() as graphs:
        compiled_at_wake = []
        side.wake = lambda: compiled_at_wake.append(len(graphs)) or Side.wake(side)
        side.prepare()
        assert not any(x.numel() for x in side.workload.model.parameters())
        side.wake()
        assert all(map(torch.equal, side.workload.model.parameters(), build(row, CPU).parameters()))
        assert models.disagreement(side.warm_up()[0], eager.warm_up()[0]) is None
        assert side.seconds_per_step() > 0
        costs = side.costs()
    assert {*compiled_at_wake, len(graphs)} == {count}
    assert bool(costs["compile_seconds"]) == bool(count)
    if name == "llama1b-fp8":
        assert costs["fp8_weight_bytes"] == 2 * 6 * 64 * 64


@pytest.mark.parametrize(("name", "updates"), [("llama1b-fp8", True), ("llama8b-fp8", False)])
def test_only_a_whole_step_changes_the_weights(name, updates, make_side):
    side = make_side(tiny(name), EAGER)
    side.warm_up()
    weights = (x.lm_head.weight for x in (side.workload.model, build(side.row, CPU)))
    assert torch.equal(*weights) != updates


def test_the_faster_of_torchaos_recipes_is_reported_and_so_is_one_that_fails():
    tensorwise, rowwise = TORCHAO
    row = replace(ROWS["llama1b-fp8"], routes=(FP8[0], COMPILE_LAYERS, *TORCHAO))

    def outcome(seconds, loss=1, fault=None):
        costs = dict.fromkeys(models.COMPARED_COSTS, seconds)
        return models.Outcome(fault, [seconds], ({"loss": [loss]}, []), costs)

    def lines(changes):
        outcomes = dict(zip(row.routes, map(outcome, (1, 2, 4, 3)), strict=True)) | changes
        return {
            x.case.removeprefix("row convert-fp8/"): (x.torch_saved_bytes, x.refusal, bool(x.fault))
            for x in models.compare("row", row, outcomes)
        }

    assert lines({}) == {"compile-layers": (2, None, False), "torchao-rowwise": (3, None, False)}
    assert lines({rowwise: outcome(3, fault="gone"), COMPILE_LAYERS: outcome(2, fault="gone")}) == {
        "compile-layers": (None, None, True),
        "torchao-rowwise": (None, "gone", False),
        "torchao-tensorwise": (4, None, False),
    }
    assert lines({tensorwise: outcome(0.5, loss=2)})["torchao-tensorwise"] == (None, None, True)


@pytest.mark.parametrize("name", ["llama-lengths", "bert-lengths"])
def test_both_sides_meet_the_same_lengths_and_none_twice(name, make_side, monkeypatch):
    switched = []
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", switched.append)
    row = tiny(name, shortest=4)

    def run(route):
        side, lengths = make_side(row, route), []
        side.prepare()
        with torch.nn.modules.module.register_module_forward_pre_hook(
            lambda module, inputs: (
                lengths.append(inputs[0].shape[1])
                if getattr(module, "num_embeddings", None) == SIZES["vocab_size"]
                else None
            )
        ):
            values, _ = side.warm_up()
            assert min(side.seconds_per_step() for _ in range(2)) > 0
        return values, lengths

    (ours, our_lengths), (theirs, their_lengths) = run(CONVERT), run(EAGER)
    assert models.disagreement(ours, theirs) is None
    assert our_lengths == their_lengths == [4, 24, 23, *row.timed_lengths(5)[:4]]
    assert switched == [False, False]


@pytest.mark.parametrize("name", ["llama-lengths", "bert-lengths"])
def test_the_lengths_are_all_new_and_the_turns_are_alike(name):
    row = ROWS[name]
    timed = row.timed_lengths(1)
    lengths = row.untimed_lengths() + timed
    assert len(set(lengths)) == len(lengths)
    assert (min(lengths), max(lengths)) == (row.shortest, row.length)
    assert timed != row.timed_lengths(2)
    totals = torch.tensor(timed).view(-1, row.steps).sum(1)
    assert totals.max() < 1.1 * totals.min()


def test_a_row_may_be_named_alone():
    assert command._selection(["host", "vit-backend"]) == (
        ["host", "models"],
        {"vit-backend": ROWS["vit-backend"]},
    )
    assert command._selection(["models"]) == (["models"], ROWS)


def test_the_table_has_memory_and_compile_time_beside_the_baselines():
    result = Result("models", "row", 1, 2, None, ["k"], None, 3e9, 4e9, 10, 8)
    costs = "1 of ours, memory 3.00 / 4.00 GB (0.750x), compile 10.00 / 8.00 s (1.250x)"
    assert format_row(result).endswith(costs)
    line = format_row(replace(result, saved_bytes=1e9, torch_saved_bytes=2e9, fp8_weight_bytes=5e8))
    assert "saved 1.00 / 2.00 GB (0.500x)" in line
    assert line.endswith("FP8 weights 0.50 GB")


def test_a_failed_row_does_not_lose_the_next(bench, monkeypatch):
    fork = multiprocessing.get_context("fork")  # Spares each process its imports.
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: fork)
    rows = {"broken": tiny("gpt2-convert", model="Missing"), "good": tiny("decode1-convert")}
    rows["crowded"] = tiny("llama8b-fp8", routes=(FP8[0], CONVERT, EAGER))
    status, (broken, good, *crowded) = bench(["models"], rows)
    assert [x["case"] for x in crowded if x["seconds"]] == [
        "crowded convert-fp8/convert",
        "crowded convert/eager",
    ]
    assert status == 1
    assert "no attribute Missing" in broken["fault"]
    assert min(good["seconds"], good["torch_seconds"]) > 0
