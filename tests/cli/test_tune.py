import shlex
import sys

import pytest
import torch

import torch_cutlass
from tests.support.emulator.gpu import CPU, EmulatedGpu
from tests.support.plan_calls import Call, gate_grad, mixed, ragged_k, ragged_m, ragged_n, scaled
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.cli import main, tune
from torch_cutlass.cli.tuning.workloads import from_calls
from torch_cutlass.planner.planning import tuning_key
from torch_cutlass.runtime import tuning
from torch_cutlass.runtime.dispatch import record_plans
from torch_cutlass.runtime.options import current_options

SPECS = [
    *Manifest(include=["cutlass_*_bf16_rc_*", "*_tf32_*"]),
    *Manifest(include=["dsl_*_e4m3_e4m3_*", "dsl_*_bf16_u4_*", "dsl_*_gemm_bf16_rr_128x128*"]),
    *Manifest(level="0", include=["dsl_*_gemm_bf16_rc_128x128x64_1x1x1_cooperative"]),
    *Manifest(include=["dsl_*_grouped_*_bf16_*"]),
]
SCRIPT = """
import sys, torch, torch_cutlass
assert __name__ == "__main__" and sys.argv[1] == "--rows"
x, weight = torch.ones(int(sys.argv[2]), 32).bfloat16(), torch.ones(48, 32).bfloat16()
for _ in range(3):
    torch_cutlass.linear(x, weight)
torch_cutlass.linear(x[:0], weight)
sys.exit(0)
"""


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A kernel takes a second, unless `gpu.seconds` says otherwise."""
    gpu = EmulatedGpu(monkeypatch, SPECS, tune)
    gpu.seconds = {}

    class Timer:
        def __init__(self, operands):
            self.operands = operands

        def capture(self, contender):
            contender(*self.operands)
            return gpu.plans[-1].kernel

        def seconds_per_call(self, kernels, *settings):
            return [gpu.seconds.get(kernel, 1.0) for kernel in kernels]

    monkeypatch.setattr(tune, "Timer", Timer)
    monkeypatch.setenv("TORCH_CUTLASS_TUNING", str(tmp_path / "tuning.json"))
    monkeypatch.chdir(tmp_path)
    with gpu:
        yield gpu


def plan_of_linear(gpu, rows):
    torch_cutlass.linear(torch.ones(rows, 32).bfloat16(), torch.ones(48, 32).bfloat16())
    return gpu.plans[-1]


def a_loser(plan):
    return next(name for name, why in plan.rejected.items() if why.startswith("estimated"))


@pytest.mark.parametrize(("seconds", "wins"), [(0.8, True), (0.995, False)])
def test_a_clear_winner_is_stored_and_used(gpu, tmp_path, seconds, wins):
    before = plan_of_linear(gpu, 24)
    gpu.seconds[a_loser(before)] = seconds
    (tmp_path / "shapes.csv").write_text("M,N,K,dtype\n24,48,32\n8,8,8,tf32\n")
    assert main(["tune", "shapes.csv"]) == 0
    assert plan_of_linear(gpu, 24).kernel == (a_loser(before) if wins else before.kernel)
    _, tf32 = sorted(tuning.tuned_choices("H100").values(), key=lambda c: "tf32" in c.kernel)
    assert "_tf32_" in tf32.kernel
    assert not tuning.tuned_choices("H200")


def test_a_script_is_run_with_its_arguments(gpu, tmp_path, capsys):
    loser = a_loser(plan_of_linear(gpu, 40))
    gpu.seconds[loser] = 0.5
    (tmp_path / "train.py").write_text(SCRIPT)
    argv = list(sys.argv)
    assert main(["tune", "--script", "train.py", "--", "--rows", "40"]) == 0
    assert "Stored 1 winner for H100" in capsys.readouterr().out
    assert plan_of_linear(gpu, 40).kernel == loser
    assert sys.argv == argv


def test_a_replaced_winner_is_named(gpu, tmp_path, capsys):
    (tmp_path / "shapes.txt").write_text("24 48 32")
    first = plan_of_linear(gpu, 24)
    assert main(["tune", "shapes.txt"]) == 0
    assert "in place of" not in capsys.readouterr().out
    gpu.seconds[a_loser(first)] = 0.5
    assert main(["tune", "shapes.txt"]) == 0
    assert f"in place of the stored {first.kernel}\n" in capsys.readouterr().out


def test_an_awkward_output_stays_where_it_was_named_and_is_quoted(gpu, tmp_path, capsys):
    name = """-it's $(a) "b".json"""
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "train.py").write_text(f"import os; os.chdir('elsewhere'){SCRIPT}")
    assert main(["tune", f"--output={name}", "--script", "train.py", "--", "--rows", "8"]) == 0
    advice = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert advice[1] == f"TORCH_CUTLASS_TUNING={tmp_path / name}"
    assert len(tuning.STORE.open(tmp_path / name).value["gpus"]["H100"]) == 1


def test_options_enter_the_key(gpu, tmp_path):
    (tmp_path / "shapes.txt").write_text("24 48 32")
    assert main(["tune", "shapes.txt", "--sm-margin", "8", "--family", "cutlass"]) == 0
    [key] = tuning.tuned_choices("H100")
    assert key.endswith("sm_margin=8 cutlass")
    assert current_options().sm_margin == 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [("raise SystemExit(3)", "exited with 3"), ("1 / 0", "raised ZeroDivision"), ("", "nothing")],
)
def test_a_script_that_fails_stores_nothing(gpu, tmp_path, capsys, source, cause):
    (tmp_path / "train.py").write_text(source)
    assert main(["tune", "--script", "train.py"]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not tuning.tuning_path().exists()


def test_a_recorded_call_is_repeated_as_the_same_problem(gpu):
    def keys(calls):
        return {tuning_key(call.problem, current_options()) for call in calls}

    x = torch.randn(2 * 8 * 16 + 1).bfloat16()[1:].view(2, 8, 16)
    with record_plans() as calls:
        for module in (torch_cutlass.nn.MLP, torch_cutlass.nn.GatedMLP):
            module(16, 32, dtype=x.dtype)(x).sum().backward()
        torch_cutlass.gemm(x, x.mT, c=x[0, :, :8], out_dtype=torch.float32)
        for beta in (0, 1):
            torch_cutlass.gemm_(torch.zeros(16, 16), x[0].T, x[1], beta=beta)
    with record_plans() as repeats:
        for workload in from_calls(calls, CPU):
            workload(*workload.operands)
    products = [call for call in calls if call.plan.spec]
    assert keys(repeats) == keys(products)
    assert len({call.problem.operation for call in products}) == 4


def test_a_grouped_call_is_timed_on_an_uneven_routing_of_all_its_rows(gpu):
    call = ragged_m([0] * 8, 400, 16, 16, index=(torch.int64, 50))
    with record_plans() as calls:
        torch_cutlass.grouped_gemm(**call.arguments)
    [workload] = from_calls(calls, CPU)
    _, _, offs, index = workload.operands
    lengths = offs.diff()
    assert offs[-1] == 400
    assert 0 <= 2 * lengths.min() < lengths.max()
    assert index.bincount().tolist() == [8] * 50


def test_recorded_quantized_and_grouped_calls_are_tuned(gpu):
    ends, operand = [3, 3, 20], torch.ones(3, 16, 16).bfloat16()
    batches = {"a": operand, "b": operand, "offs": None}
    calls = [
        ragged_m(ends, 24, 16, 32, index=(torch.int32, 5), gate=True, saves=True),
        ragged_m(ends, 24, 136, 256, recipe=("block", "block"), bias=True),
        *(make(ends, 24, 24, 24) for make in (ragged_n, ragged_k, gate_grad)),
        Call("grouped_gemm", {**batches, "bias": operand[:, 0]}),
        Call("_grouped_gated_gemm_saving", {**batches, "b_up": operand}),
        scaled(24, 136, 256, ("tensor", "tensor"), bias=torch.half, fast_accum=True),
        scaled(24, 136, 256, ("block", "block"), activation="relu", out_dtype=torch.half),
        mixed((2, 3), 48, 256, 128, zeros=True, bias=True),
        mixed((6,), 48, 256, 64, backward=True),
    ]

    def run_all():
        with record_plans() as recorded:
            torch_cutlass.quantize(torch.ones(4, 4), torch.int8, None)
            for call in calls:
                getattr(torch.ops.cutlass, call.op)(**call.arguments)
        return recorded

    winners = [tune.race(workload, 2) for workload in from_calls(run_all(), CPU)]
    with tuning.applied({winner.key: winner.choice for winner in winners}):
        assert [call.plan.is_tuned for call in run_all()] == [False, *[True] * len(calls)]
