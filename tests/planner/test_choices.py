"""What a plan copies, launches and refuses. Nothing here runs a plan, so sizes may be huge."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.support.plan_cases import A100, H100, SHIPPED, Case, kernel, meta
from torch_cutlass.catalog.epilogues.definitions.mlp import ACTIVATION_GRAD
from torch_cutlass.catalog.layouts import LAYOUTS
from torch_cutlass.planner.gemm import candidates
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.plan import PlanError
from torch_cutlass.planner.planning import Config, candidate_plans, make_plan, tuning_key
from torch_cutlass.planner.problem import Options
from torch_cutlass.planner.schedules import Schedule

DSL = [kernel(layout=layout) for layout in LAYOUTS]
F32 = torch.float32
GIB = 1 << 30


def gemm(a, b, **others):
    return Case({"a": a, "b": b, **others})


def square(dtype=torch.bfloat16, size=256):
    return gemm(meta(size, size, dtype=dtype), meta(size, size, dtype=dtype).T)


def entries(plan):
    return ["gemm" if step.entry == plan.kernel else step.entry for step in plan.steps]


def sizes(step):
    return step.arguments.batch, step.arguments.m, step.arguments.n


def test_the_planner_does_not_import_torch():
    script = (
        "import sys, types\n"
        "package = sys.modules['torch_cutlass'] = types.ModuleType('torch_cutlass')\n"
        f"package.__path__ = {list(sys.modules['torch_cutlass'].__path__)}\n"
        "import torch_cutlass.planner.planning\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


COPIES = {
    "forward": (meta(64, 32), meta(48, 32).T, "rc", ()),
    "input gradient": (meta(64, 32), meta(32, 48), "rr", ()),
    "weight gradient": (meta(32, 64).T, meta(32, 48), "cr", ()),
    "ragged windows": (meta(64, 64)[:33, :35], meta(64, 64)[:35, :37], "rr", ()),
    "odd K": (meta(64, 33), meta(48, 33).T, "??", ("a", "b")),
    "odd N": (meta(64, 32), meta(32, 49), "r?", ("b",)),
    "odd address": (meta(2049)[1:].view(64, 32), meta(32, 48), "?r", ("a",)),
    "no unit stride": (meta(64, 64)[:, ::2], meta(32, 48), "?r", ("a",)),
    "repeated rows": (meta(1, 32).expand(64, 32), meta(32, 48), "?r", ("a",)),
    "one row": (meta(99).as_strided((1, 33), (7, 1)), meta(33, 48), "rr", ()),
    "one batch": (meta(2048).as_strided((1, 64, 32), (3, 32, 1)), meta(1, 32, 48), "rr", ()),
    "vectors": (meta(33), meta(33), "rc", ()),
    "shared a": (meta(64, 32), meta(5, 32, 48), "rr", ()),
    "heads": (meta(64, 4, 32).transpose(0, 1), meta(64, 4, 32).permute(1, 2, 0), "rc", ()),
    "two batch axes": (meta(3, 64, 4, 32).transpose(1, 2), meta(3, 4, 32, 8), "?r", ("a",)),
    "stride past TMA": (meta(1 << 40).as_strided((2, 8), (1 << 39, 1)), meta(8, 8), "?r", ("a",)),
}


@pytest.mark.parametrize(("a", "b", "layout", "copies"), COPIES.values(), ids=COPIES)
def test_only_what_tma_cannot_read_is_copied(a, b, layout, copies):
    plan = gemm(a, b).plan(DSL)
    assert plan.copies == copies
    assert all(want in ("?", got) for want, got in zip(layout, plan.spec.layout, strict=True))
    assert entries(plan) == ["copy"] * len(copies) + ["gemm"]


def test_a_batch_that_shares_weights_folds_into_m():
    assert sizes(gemm(meta(3, 5, 7, 32), meta(32, 8)).plan(DSL).steps[0]) == (1, 105, 8)
    assert sizes(gemm(meta(3, 9, 32)[:, -1:], meta(32, 8)).plan(DSL).steps[0]) == (1, 3, 8)
    assert sizes(gemm(meta(3, 9, 32)[:, :7], meta(32, 8)).plan(DSL).steps[0]) == (3, 7, 8)
    assert sizes(gemm(meta(3, 7, 32), meta(32, 8), c=meta(7, 8)).plan(DSL).steps[0]) == (3, 7, 8)


def test_a_copy_does_not_materialise_what_repeats():
    plan = gemm(meta(7, 33), meta(100, 33, 8), c=meta(9)[1:]).plan([kernel(layout="rr")])
    assert plan.copies == ("a", "c")
    assert [buffer.shape for buffer in plan.workspace] == [(7 * 40,), (8,)]


def test_a_column_major_out_gets_the_transposed_product():
    case = gemm(meta(64, 32), meta(32, 48), out=meta(48, 64, dtype=F32).T)
    plan = case.plan(DSL)
    assert (entries(plan), sizes(plan.steps[0]), plan.results) == (["gemm"], (1, 48, 64), ())
    invariant = case.plan(DSL, batch_invariant=True)
    assert entries(invariant) == ["copy", "gemm", "copy"]
    assert sizes(invariant.steps[1]) == (1, 64, 48)


@pytest.mark.parametrize(("n", "tma_stores"), [(48, 1), (49, 0)])
def test_a_ragged_result_is_written_in_place_without_tma(n, tma_stores):
    (step,) = gemm(meta(64, 32), meta(n, 32).T).plan(DSL).steps
    assert step.arguments.schedule.tma_stores == tma_stores


def test_empty_problems_need_no_kernel():
    assert gemm(meta(0, 8), meta(8, 4)).plan([]).steps == ()
    (step,) = gemm(meta(3, 0), meta(0, 4)).plan([]).steps
    assert (step.entry, step.arguments.terms) == ("finish", 0)


def test_a_narrow_kernel_adds_before_it_rounds():
    case = replace(gemm(meta(64, 32), meta(48, 32).T, bias=meta(48)), activation="gelu")
    plan = case.plan([kernel("cutlass")])
    product, finish = (step.arguments.epilogue for step in plan.steps)
    assert (product.bias.dtype, finish.bias.dtype) == (plan.spec.operand.code, 0)
    assert plan.workspace == ()


def test_huge_problems_are_sliced_with_64_bit_offsets():
    plan = gemm(meta(2 * GIB + 5, 8), meta(8, 8)).plan(DSL)
    assert [sizes(step) for step in plan.steps] == [(1, GIB, 8), (1, GIB, 8), (1, 5, 8)]
    offsets = [(s.arguments.a.data or 0, s.arguments.epilogue.out.data or 0) for s in plan.steps]
    assert offsets == [(0, 0), (16 * GIB, 16 * GIB), (32 * GIB, 32 * GIB)]

    plan = gemm(meta(8, 8), meta(GIB // 2 + 8, 8).T, bias=meta(GIB // 2 + 8)).plan([kernel()])
    assert [sizes(step) for step in plan.steps] == [(1, 8, GIB // 2), (1, 8, 8)]
    last = plan.steps[1].arguments
    assert (last.b.data, last.epilogue.bias.data) == (8 * GIB, GIB)


def test_strip_sums_follow_their_slice():
    m, spec = GIB + 17, kernel(op="activation_grad", layout="rr")
    found = {"a": meta(m, 8), "b": meta(8, 8), "pre": meta(m, 8)}
    *_, last, total = Case(found, "activation_grad", sums_rows=True).plan([spec]).steps
    assert ACTIVATION_GRAD.field(last.arguments.epilogue, "sums_rows").data == GIB // 16 * 8 * 4
    assert total.arguments.terms == GIB // 16 + 2


def test_a_wide_sm80_style_product_fits_its_grid():
    plan = gemm(meta(2, 1, dtype=F32), meta(1, 100_000_000, dtype=F32)).plan()
    columns = [step.arguments.n for step in plan.steps]
    assert sum(columns) == 100_000_000
    assert max(columns) <= 65535 * 8 * plan.spec.tile[1]


def test_a_long_fp32_product_is_split():
    case = gemm(meta(512, 1_000_001, dtype=F32), meta(1_000_001, 512, dtype=F32))
    plan = case.plan()
    assert entries(plan) == ["gemm", "gemm", "finish"]
    assert sum(step.arguments.batch * step.arguments.k for step in plan.steps[:2]) == 1_000_001
    assert sum(buffer.shape[0] * 4 for buffer in plan.workspace) < 64 << 20


def test_a_split_schedule_gets_workspace_and_cleared_counters(monkeypatch):
    split = Schedule(4, stream_k_workers=4, partial_floats=4096, counter_words=8)
    monkeypatch.setattr(candidates, "schedules", lambda *_: iter([split]))
    plan = square().plan([kernel()])
    assert entries(plan) == ["clear", "gemm"]
    assert plan.steps[0].arguments.count == 8
    assert {b.name: b.shape for b in plan.workspace} == {"partials": (4096,), "counters": (8,)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, F32, torch.float64])
@pytest.mark.parametrize(("gpu", "family"), [(H100, None), (H100, "cutlass"), (A100, None)])
def test_batch_invariant_candidates_share_their_arithmetic(dtype, gpu, family):
    options = Options(family=family, batch_invariant=True, allow_tf32=True)
    seen = set()
    for a in (meta(1, 512), meta(512, 9).T, meta(3, 700, 512)):
        b, bias = meta(64, 512, dtype=dtype).T, meta(64, dtype=dtype)
        case = replace(gemm(a.to(dtype), b, bias=bias), activation="gelu")
        for _, plan in candidate_plans(case.problem, SHIPPED, gpu, options):
            spec = plan.spec
            kind = (spec.family, spec.dtype_a) if spec.uses_tma else spec.name
            seen.add((kind, entries(plan).count("gemm"), "finish" in entries(plan)))
    assert len(seen) == 1


def test_batch_invariant_keeps_to_fused_kernels():
    specs = [kernel(), kernel(op="gated_gemm")]
    case = Case({**square().tensors, "b_up": meta(256, 256).T}, "gated_gemm")
    assert "batch_invariant" in case.plan(specs, batch_invariant=True).rejected[specs[0].name]


def test_tf32_needs_the_switch():
    case = square(F32, 4096)
    assert case.plan().spec.dtype_a == "f32"
    assert case.plan(allow_tf32=True).spec.dtype_a == "tf32"


@pytest.mark.parametrize(
    ("gpu", "options", "expected"),
    [
        (H100, {"family": "dsl"}, {"copy": 1, "gemm": 1}),
        (H100, {"family": "dsl", "sm_margin": 8}, {"copy": 0, "gemm": 0}),
        (H100, {"kernel": kernel("cutlass").name}, {"copy": 1, "gemm": 0}),
        (A100, {}, {"copy": 0, "gemm": 0}),
    ],
)
def test_dependent_launch(gpu, options, expected):
    specs = [kernel(), kernel("cutlass"), *(spec for spec in SHIPPED if spec.arch == 80)]
    plan = gemm(meta(64, 64)[:, ::2], meta(48, 32).T).plan(specs, gpu, **options)
    flags = [step.arguments.header.dependent_launch for step in plan.steps]
    assert dict(zip(entries(plan), flags, strict=True)) == expected


def test_code_runs_on_later_minor_versions():
    assert square().plan(gpu=GPUS["L40S"]).spec.arch == 80


TF32_KERNEL = next(spec.name for spec in SHIPPED if (spec.arch, spec.dtype_a) == (90, "tf32"))
WIDE = replace(square(), out_dtype=F32)
INT8 = replace(square(torch.int8), out_dtype=torch.int32)
ERRORS = {
    "long K": (gemm(meta(1, 2 * GIB), meta(2 * GIB, 1)), {}, "K must be at most 2147482624"),
    "margin": (square(), {"sm_margin": 132}, "sm_margin must be from 0 to 131"),
    "family": (square(), {"family": "triton"}, "one of .'dsl', 'cutlass'., not 'triton'"),
    "typo": (square(), {"kernel": TF32_KERNEL[:-1]}, f"the nearest are {TF32_KERNEL}"),
    "no such name": (square(), {"kernel": "fast"}, r"kernels\(\) lists"),
    "dtype": (square(), {"kernel": TF32_KERNEL}, "multiplies float32, not bfloat16"),
    "tf32": (square(F32), {"kernel": TF32_KERNEL}, "set_float32_matmul_precision"),
    "rounded": (
        WIDE,
        {"specs": [kernel("cutlass")], "kernel": kernel("cutlass").name},
        "rounds to bfloat16, and the result is float32",
    ),
    "no dsl": (square(F32), {"family": "dsl"}, "no dsl kernel for float32.*family option unset"),
    "not built": (square(), {"specs": []}, "torch-cutlass build --arch 90"),
    "other GPU": (square(), {"gpu": GPUS["B200"]}, "torch-cutlass build --arch 100"),
    "T4": (INT8, {"gpu": GPUS["T4"]}, "torch-cutlass build --arch 75"),
    "too old": (square(), {"gpu": replace(A100, arch=52)}, "no kernels for the architecture"),
}


@pytest.mark.parametrize(("case", "arguments", "message"), ERRORS.values(), ids=ERRORS)
def test_errors_say_what_would_work(case, arguments, message):
    with pytest.raises(PlanError, match=f"^gemm: .*{message}"):
        case.plan(**arguments)


def test_a_kernel_with_no_schedule_cannot_be_forced(monkeypatch):
    monkeypatch.setattr(candidates, "schedules", lambda *_: iter(()))
    with pytest.raises(PlanError, match="cannot run 1x256x256x256"):
        square().plan([kernel()], kernel=kernel().name)


def test_a_plan_explains_itself():
    plan = gemm(meta(4096, 4095), meta(4095, 4096)).plan()
    assert {plan.kernel, *plan.rejected} == {spec.name for spec in SHIPPED}
    nearest, why = next(iter(plan.rejected.items()))
    assert why.startswith("estimated")
    lines = str(plan).splitlines()
    assert lines[:2] == [f"kernel  {plan.kernel}", "copies  a"]
    assert lines[2] == "steps   copy 4096x4095 (a, a_copy)"
    assert f"losers  {nearest}: {why}" in lines
    assert repr(plan) == f"Plan(kernel='{plan.kernel}', copies=('a',), steps={len(plan.steps)})"


def test_a_tuned_choice_wins_only_if_it_is_a_candidate():
    problem, options = square().problem, Options()
    ranked = list(candidate_plans(problem, DSL, H100, options))
    assert [plan.seconds for _, plan in ranked] == sorted(plan.seconds for _, plan in ranked)
    (best, _), (worst, _) = ranked[0], ranked[-1]

    def chosen(choice):
        return make_plan(problem, DSL, H100, options, {tuning_key(problem, options): choice}).kernel

    assert chosen(worst) == worst.kernel != best.kernel
    assert chosen(replace(worst, schedule=Schedule(workers=10_000))) == best.kernel
    assert chosen(Config("gone", worst.schedule)) == best.kernel


def test_tuning_keys():
    def key(a, b, **options):
        return tuning_key(gemm(a, b).problem, Options(**options))

    a, b = meta(6, 32), meta(8, 32).T
    assert key(a, b) == key(a.view(2, 3, 32), b) == "gemm 1x6x8x32 a=bf16:r b=bf16:c out=bf16:r"
    keys = [key(a, b), key(a, b.contiguous()), key(meta(6, 33)[:, 1:], b), key(a.half(), b.half())]
    keys += [key(a, b, sm_margin=8), key(a, b, batch_invariant=True), key(a, b, family="dsl")]
    assert len(set(keys)) == len(keys)
