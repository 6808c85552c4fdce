from itertools import count

import pytest
from emulated_gpu import CPU, EmulatedGpu
from emulator import run_plan

from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.cli import main, trials, verify
from torch_cutlass.cli.trials import Size, Sizes
from torch_cutlass.planner.gpus import GPUS

SMALL = Sizes(Size(40, 48, 24), Size(9, 11, 13), Size(5, 16, 8, (3,)), Size(3, 8, 520))
SHIPPED = list(Manifest())
DSL = next(spec for spec in SHIPPED if (spec.family, spec.op) == ("dsl", "gemm"))


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(trials, "LARGE", SMALL)
    monkeypatch.setattr(trials, "DECODE", SMALL)
    one_of_each_kind = {verify._kind(spec): spec for spec in reversed(SHIPPED)}
    with EmulatedGpu(monkeypatch, list(one_of_each_kind.values()), verify) as gpu:
        yield gpu


def test_right_kernels_pass_and_read_their_operands_in_place(gpu, capsys):
    assert main(["verify", "--verbose"]) == 0
    *lines, summary = capsys.readouterr().out.splitlines()
    names = {spec.name for spec in verify.kernels()}
    assert set(lines) == {f"ok {name}" for name in names}
    assert summary == f"H100: {len(names)} kernels passed, 0 failed"
    assert {plan.kernel for plan in gpu.plans} == names
    assert not {"a", "b", "b_gate", "b_up"} & {name for plan in gpu.plans for name in plan.copies}


def test_one_wrong_element_fails_its_kernel_alone(gpu, capsys):
    def run(plan, *arguments):
        results = run_plan(plan, *arguments)
        if plan.spec == DSL and results[0].shape == (9, 11):
            results[0][-1, -1] += 1
        return results

    gpu.run = run
    assert main(["verify", "--include", DSL.name, "--include", "*_f64_rc_*"]) == 1
    assert capsys.readouterr().out.splitlines() == [
        f"FAILED {DSL.name}",
        "  gemm(a, b, bias, c, alpha=2.0, beta=-1.0) at 9x11x13: 1 element wrong",
        "H100: 1 kernel passed, 1 failed",
    ]


def test_repeats_find_a_varying_order_of_sums(gpu, capsys):
    runs = count()

    def run(*arguments):
        # As with a real reduction, sums of integers come out the same all the same.
        return [x + x.frac() * (next(runs) % 5) for x in run_plan(*arguments)]

    assert main(["verify", "--include", DSL.name, "--repeat", "3"]) == 0
    gpu.run = run
    assert main(["verify", "--include", DSL.name]) == 0
    assert main(["verify", "--include", DSL.name, "--repeat", "3"]) == 1
    assert "changed between runs" in capsys.readouterr().out


def test_an_empty_selection_is_no_success(gpu, capsys):
    assert main(["verify", "--exclude", "*"]) == 1
    assert "no built kernel for H100 is selected" in capsys.readouterr().err


def test_the_sizes_are_ragged_and_span_waves_for_every_shipped_tile():
    for spec in SHIPPED:
        size = next(trials.trials_of(spec)).size
        tile_m, tile_n, _ = spec.tile
        assert -(-size.m // tile_m) * -(-size.n // tile_n) > GPUS["H100"].sms, spec.name
        assert size.m % tile_m, spec.name
        assert size.n % tile_n, spec.name


@pytest.mark.parametrize("sizes", [trials.LARGE, trials.DECODE])
def test_the_longest_sums_are_exact_in_bf16(sizes):
    trial = trials.Trial("gemm", sizes.long_k, ("a", "b", "bias"))
    a, b, bias = (x.double() for x in trials.operands(trial, DSL, CPU).values())
    [rounded] = trials.expected(trial, DSL, CPU)
    assert rounded.double().equal(a @ b + bias)
