"""The tuning file, and its effect on real calls."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.support.emulator.launcher import GPU, SPECS, launcher_fixture  # noqa: F401
from torch_cutlass.planner.planning import Config, candidate_plans, tuning_key
from torch_cutlass.planner.problem import Options
from torch_cutlass.planner.schedules import Schedule
from torch_cutlass.runtime import tuning
from torch_cutlass.runtime.dispatch import record_plans
from torch_cutlass.runtime.settings import forget_plans
from torch_cutlass.runtime.stores import StoreError

CHOICE = Config("some_kernel", Schedule(4, along_m=True, whole_tiles=9))


class Tunable:
    """One call, the kernel that it runs by default, and a choice of another."""

    def __init__(self, launcher):
        self.gemm, self.launcher = launcher.twin("gemm"), launcher
        with record_plans() as planned:
            self.default = self.kernel()
        problem = planned[0].problem
        self.key = tuning_key(problem, Options())
        candidates = list(candidate_plans(problem, list(SPECS.values()), GPU, Options()))
        self.other = next(choice for choice, _ in candidates if choice.kernel != self.default)

    def kernel(self):
        a = torch.randint(-2, 3, (32, 32)).bfloat16()
        assert torch.equal(self.gemm(a, a.T).double(), a.double() @ a.double().T)
        return self.launcher.launched[-1]

    def warnings_of_two_plans(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                forget_plans()
                assert self.kernel() == self.default
        return [str(each.message) for each in caught if each.category is tuning.TuningWarning]


@pytest.fixture
def call(launcher):
    return Tunable(launcher)


@pytest.fixture
def path(call, tmp_path, monkeypatch):
    """A file that this process has not read yet."""
    monkeypatch.setenv("TORCH_CUTLASS_TUNING", str(tmp_path / "edited.json"))
    forget_plans()
    return tuning.tuning_path()


def document(entries, version=tuning.FORMAT_VERSION):
    return json.dumps({"version": version, "gpus": {GPU.name: entries}}, indent=1)


def test_applied_choices_last_for_the_block(call):
    with tuning.applied({call.key: call.other}):
        assert call.kernel() == call.other.kernel
    assert call.kernel() == call.default
    assert not tuning.tuning_path().exists()


def test_saved_choices_apply_to_their_gpu_model_only(call):
    tuning.save("another GPU", {call.key: call.other})
    assert call.kernel() == call.default
    tuning.save(GPU.name, {call.key: call.other})
    assert call.kernel() == call.other.kernel


def test_reads_a_byte_order_mark_and_crlf(call, path):
    path.write_text(document({call.key: tuning.entry_of(call.other)}), "utf-8-sig", newline="\r\n")
    assert call.kernel() == call.other.kernel


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (document({"key": tuning.entry_of(CHOICE)})[:-20], "cut short"),
        ("", "cut short"),
        (document({}, version=99), "version is 99"),
        ("[]", "version is None"),
        (document([]), '"gpus" must map'),
    ],
    ids=["cut", "empty", "newer", "list", "table"],
)
def test_an_unreadable_file_warns_once_and_is_never_overwritten(call, path, text, cause):
    path.write_text(text)
    (warning,) = call.warnings_of_two_plans()
    assert cause in warning
    with pytest.raises(StoreError, match=cause):
        tuning.save(GPU.name, {"key": CHOICE})
    assert path.read_text() == text


@pytest.mark.parametrize(
    "damage",
    [
        lambda choice: tuning.entry_of(replace(choice, kernel="a_kernel_that_is_gone")),
        lambda choice: tuning.entry_of(replace(choice, schedule=Schedule(workers=9999))),
        lambda choice: {"kernel": choice.kernel},
        lambda choice: {"kernel": choice.kernel, "schedule": {"workers": [1]}},
        lambda choice: {"kernel": choice.kernel, "schedule": {"threads": 1}},
        lambda choice: None,
    ],
)
def test_a_bad_entry_warns_once_and_runs_the_default(call, path, damage):
    path.write_text(document({call.key: damage(call.other)}))
    (warning,) = call.warnings_of_two_plans()
    assert call.key in warning
    assert "torch-cutlass tune" in warning


def test_racing_writers_lose_nothing(tmp_path):
    path = tmp_path / "tuning.json"
    path.write_text(document({"unknown": {"written by": "a later release"}}))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: tuning.save(GPU.name, {f"key {i}": CHOICE}, path), range(16)))
    assert tuning.STORE.open(path).value["gpus"][GPU.name] == {
        "unknown": {"written by": "a later release"},
        **{f"key {i}": tuning.entry_of(CHOICE) for i in range(16)},
    }


def test_an_unwritable_path_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=r"cannot write .*file/tuning\.json"):
        tuning.save(GPU.name, {"key": CHOICE}, tmp_path / "file" / "tuning.json")
