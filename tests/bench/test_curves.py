"""Training on real text in bf16 and in FP8."""

import json
from math import log

import pytest
import torch

from bench import curves
from tests.support.emulator.gpu import CPU
from torch_cutlass import conversion_report

TINY = curves.Settings(64, 1, context=16, batch=4, steps=20, held_out_batches=2, learning_rate=3e-3)


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(curves, "current_gpu", lambda name: CPU)
    monkeypatch.setattr(curves, "SETTINGS", TINY)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "No GPU")


def test_the_recipes_start_as_bf16_does_and_learn_with_it(on_cpu, tmp_path, capsys):
    saved, picture = tmp_path / "new" / "curves.json", tmp_path / "curves.png"
    assert curves.main(["--seeds", "2", "--json", str(saved), "--plot", str(picture)]) == 0
    runs = json.loads(saved.read_text())["runs"]
    names = [(run["precision"], run["seed"]) for run in runs]
    assert names == [("bf16", 0), ("fp8", 0), ("fp8_block", 0)] + [(x, 1) for x, _ in names[:3]]
    bf16, *recipes, reseeded = runs[:4]
    for run in recipes:
        assert run["losses"] != bf16["losses"]
        assert run["losses"] == pytest.approx(bf16["losses"], rel=0.02)
    assert reseeded["losses"][0] != bf16["losses"][0]
    for run in runs:
        assert run["training_loss"] == pytest.approx(sum(run["losses"][-2:]) / 2)
        assert run["held_out_loss"] < 0.8 * log(curves.VOCABULARY)
    losses = [run["held_out_loss"] for run in runs]
    gap = sum(losses[2::3]) / sum(losses[::3]) - 1
    assert capsys.readouterr().out.endswith(f"{gap:+.2%}\n")
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("precision", curves.RECIPES)
def test_every_layer_but_the_head_is_in_fp8(precision):
    report = conversion_report(curves.build(TINY, precision, 0, CPU))
    assert (len(report.names("fp8")), report.names("kept")) == (7, ["lm_head"])


def test_the_text_lasts_for_all_steps_and_hardly_repeats():
    windows = curves.text_batches(curves.SETTINGS).flatten(0, 1).byte().numpy()
    assert len(windows) == (1000 + 32) * 16
    assert len({x.tobytes() for x in windows}) > 0.99 * len(windows)


def test_more_steps_than_the_text_lasts_are_refused(on_cpu, capsys):
    assert curves.main(["--steps", "1000000"]) == 1
    assert "the steps take 4000008 windows of text" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_thousand_steps_in_each_recipe_end_within_one_percent_of_bf16():
    runs = list(curves.train_all(curves.SETTINGS, curves.SEEDS, torch.device("cuda")))
    bf16, *recipes = curves.means(runs)
    print(*(curves.format_run(run, bf16) for run in (bf16, *recipes)), sep="\n")
    assert len(bf16.losses) == 1000
    assert bf16.held_out_loss < 0.4 * bf16.losses[0]
    for run in recipes:
        assert run.training_loss == pytest.approx(bf16.training_loss, rel=0.01)
        assert run.held_out_loss == pytest.approx(bf16.held_out_loss, rel=0.01)
