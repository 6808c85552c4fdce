from functools import partial
from itertools import count, pairwise

import pytest

from tests.support.emulator import groups as emulated_groups
from tests.support.emulator import quantized as emulated_narrow
from tests.support.emulator.gpu import CPU, EmulatedGpu
from tests.support.emulator.steps import run_plan
from tests.support.small_cases import shrink_cases
from torch_cutlass.catalog.manifest import PACKS, Manifest
from torch_cutlass.cli import main, verify
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.testing.cases import Case, cases_of, gemm
from torch_cutlass.testing.verifier import kind_of

SHIPPED = list(Manifest())
NARROW = list(Manifest(ops=PACKS["quantized"]))
DSL = next(spec for spec in SHIPPED if (spec.family, spec.op) == ("dsl", "gemm"))


@pytest.fixture
def gpu(monkeypatch):
    shrink_cases(monkeypatch)
    # The pairs and results left out differ from the others only in a dtype.
    rare = ["*_e5m2_e*", "*_e5m2_bf16*", "*scaled*_f16_rc*", "*_f16_[us]?_*", "*_f16_e4m3_*"]
    rare += ["*grouped*_f16_*"]
    one_of_each_kind = {kind_of(spec): spec for spec in reversed([*Manifest(exclude=rare)])}
    with EmulatedGpu(monkeypatch, list(one_of_each_kind.values()), verify) as gpu:
        yield gpu


def test_right_kernels_pass_and_read_their_operands_in_place(gpu, capsys):
    assert main(["verify", "--verbose"]) == 0
    *lines, summary = capsys.readouterr().out.splitlines()
    names = {spec.name for spec in verify.kernels()}
    assert set(lines) == {f"ok {name}" for name in names}
    assert summary == f"H100: {len(names)} kernels passed, 0 failed"
    assert {plan.kernel for plan in gpu.plans} == names
    # CUTLASS's mixed-width kernels always take a reordered `a`.
    plans = [plan for plan in gpu.plans if (plan.family, plan.spec.op) != ("cutlass", "mixed_gemm")]
    # No FP8 kernel gathers.
    plans = [plan for plan in plans if "take" not in (step.entry for step in plan.steps)]
    assert not {"a", "b", "b_gate", "b_up", "weight"} & {x for plan in plans for x in plan.copies}


def test_one_wrong_element_fails_its_kernel_alone(gpu, capsys):
    def run(plan, *arguments):
        results = run_plan(plan, *arguments)
        if plan.spec == DSL and results[0].shape == (9, 11):
            results[0][-1, -1] += 1
        return results

    gpu.run = run
    assert main(["verify", "--include", DSL.name, "--include", "*_f64_rc_*tensorop*"]) == 1
    assert capsys.readouterr().out.splitlines() == [
        f"FAILED {DSL.name}",
        "  gemm(a, b, bias, c, alpha=2.0, beta=-1.0) at 9x11x13: 1 element wrong",
        "H100: 1 kernel passed, 1 failed",
    ]


@pytest.mark.parametrize(
    ("include", "field"),
    [
        ("dsl*_e4m3_e4m3_bf16*decode*", "k_shift"),
        ("dsl*_s8_s8_bf16*decode*", "n_shift"),
        ("dsl*_bf16_u4_*b1x1x32", "k_shift"),
    ],
)
def test_a_kernel_that_reads_the_wrong_scale_fails(gpu, capsys, monkeypatch, include, field):
    def misread(memory, matrix, shape, row_shift, column_shift):
        shifts = (row_shift + (field == "k_shift"), column_shift * (1 + (field == "n_shift")))
        return right(memory, matrix, shape, *shifts)

    right = emulated_narrow.per_element
    monkeypatch.setattr(emulated_narrow, "per_element", misread)
    assert main(["verify", "--include", include]) == 1
    assert "-major scales of " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("rows_at", lambda right, *arguments: right(*arguments[:-1], arguments[-1].int())),
        ("narrowed", lambda right, spec, args, group, *span: right(spec, args, 0, *span)),
    ],
    ids=["half of an index", "the first group's weights"],
)
def test_a_grouped_kernel_that_misreads_fails(gpu, capsys, monkeypatch, name, fault):
    monkeypatch.setattr(emulated_groups, name, partial(fault, getattr(emulated_groups, name)))
    assert main(["verify", "--include", "*grouped_gemm_bf16_rc*decode*"]) == 1
    assert "groups along M: " in capsys.readouterr().out


@pytest.mark.parametrize("include", [DSL.name, "dsl*_e4m3_e4m3_bf16*fast", "dsl*bf16_u4*x128"])
def test_repeats_find_a_varying_order_of_sums(gpu, capsys, include):
    runs = count()

    def run(*arguments):
        # As with a real reduction, sums of integers, or of quarters, come out the same regardless.
        return [x + (4 * x).frac() * (next(runs) % 5) for x in run_plan(*arguments)]

    assert main(["verify", "--include", include, "--repeat", "3"]) == 0
    gpu.run = run
    assert main(["verify", "--include", include]) == 0
    assert main(["verify", "--include", include, "--repeat", "3"]) == 1
    assert "changed between runs" in capsys.readouterr().out


def test_an_empty_selection_is_no_success(gpu, capsys):
    assert main(["verify", "--exclude", "*"]) == 1
    assert "no built kernel for H100 is selected" in capsys.readouterr().err


def test_the_sizes_are_ragged_and_span_waves_for_every_shipped_tile():
    for spec in (spec for spec in SHIPPED if not (spec.ragged or spec.is_memory_bound)):
        size = (case := next(cases_of(spec))).size
        if spec.op == "heads_gemm":
            size = size._replace(m=size.m * size.batch[0], n=size.n * sum(case.heads))
        tile_m, tile_n, _ = spec.tile
        assert -(-size.m // tile_m) * -(-size.n // tile_n) > GPUS["H100"].sms, spec.name
        assert size.m % tile_m, spec.name
        assert size.n % tile_n, spec.name


def test_the_routings_span_waves_for_every_shipped_tile():
    for spec in (spec for spec in SHIPPED if spec.ragged):
        case = next(cases_of(spec))
        lengths = (end - start for start, end in pairwise((0, *case.ends)))
        rows = [case.size.m if spec.ragged == "k" else x for x in lengths if x]
        tiles = sum(-(-x // spec.tile[0]) for x in rows) * -(-case.size.n // spec.tile[1])
        assert tiles > GPUS["H100"].sms, spec.name


@pytest.mark.parametrize("sizes", [gemm.LARGE, gemm.DECODE])
def test_the_longest_sums_are_exact_in_bf16(sizes):
    case = Case("gemm", sizes.long_k, ("a", "b", "bias"))
    a, b, bias = (x.double() for x in case.operands(CPU).values())
    [(rounded,)] = case.expected(CPU)
    assert rounded.double().equal(a @ b + bias)
