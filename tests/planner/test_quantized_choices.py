"""Which kernels, copies and slices the quantized ops get, and what they say when none will do."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support import plan_calls
from tests.support.plan_cases import A100, H100, SHIPPED
from tests.support.quantized_cases import BF16, E4M3, E5M2, F16, F32
from torch_cutlass import explain
from torch_cutlass.catalog.quantized import BLOCKWISE, GROUPWISE, MAX_INTEGER_K
from torch_cutlass.planner.gpus import GPUS, MIB
from torch_cutlass.planner.plan import PlanError
from torch_cutlass.planner.planning import candidate_plans, tuning_key
from torch_cutlass.planner.problem import Options

scaled = partial(plan_calls.scaled, device="meta")
mixed = partial(plan_calls.mixed, device="meta")
INT8 = (torch.int8, torch.int8)
PLAIN = [spec for spec in SHIPPED if spec.op == "gemm"]
ROWS = (1, 16, 100, 256, 257, 5000)


def candidates(call, **options):
    return [
        plan.spec for _, plan in candidate_plans(call.problem, SHIPPED, H100, Options(**options))
    ]


def launches(plan, entry=None):
    return [step.arguments for step in plan.steps if step.entry == (entry or plan.kernel)]


def expanded_bytes(plan):
    return sum(2 * buffer.shape[0] for buffer in plan.workspace if buffer.name == "expanded")


def shipped(**fields):
    fields = {"arch": 90, "family": "dsl", "dtype_out": "bf16", **fields}
    return next(s for s in SHIPPED if all(getattr(s, name) == x for name, x in fields.items()))


@pytest.mark.parametrize("m", [16, 8192])
@pytest.mark.parametrize("recipe", [("tensor", "tensor"), ("row", "row"), ("block", "block")])
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_a_linear_layer_is_one_kernel_with_no_copy(m, recipe, dtype):
    call = scaled(m, 6144, 4096, recipe, bias=dtype, activation="silu", out_dtype=dtype)
    plan = explain("scaled_gemm", **call.arguments, gpu="H100")
    assert [step.entry for step in plan.steps if step.entry != "clear"] == [plan.kernel]
    assert (plan.spec.op, plan.copies) == ("scaled_gemm", ())


def test_kernels_apply_scales_at_least_as_finely_as_the_recipe():
    def blocks(*recipe):
        return {spec.scale_block for spec in candidates(scaled(512, 512, 512, recipe))}

    assert blocks("tensor", "tensor") == {None, BLOCKWISE, GROUPWISE}
    assert blocks("row", "row") == {None, GROUPWISE}
    assert blocks("block", "block") == blocks("block", "tensor") == {BLOCKWISE, GROUPWISE}
    assert blocks("block", "group") == blocks("block", "row") == {GROUPWISE}


def test_fast_accumulation_needs_permission():
    assert not any(spec.fast_accum for spec in candidates(scaled(512, 512, 512)))
    assert any(spec.fast_accum for spec in candidates(scaled(512, 512, 512, fast_accum=True)))


def test_int32_sums_are_used_only_where_they_cannot_overflow():
    def blocks(k):
        return {spec.scale_block for spec in candidates(scaled(512, 512, k, dtypes=INT8))}

    assert None in blocks(MAX_INTEGER_K)
    assert blocks(MAX_INTEGER_K + 1) == {GROUPWISE}


def test_only_what_a_kernel_cannot_read_is_copied():
    call = scaled(64, 256, 512, bias=F16)
    call.arguments["b"] = call.arguments["b"].contiguous()
    plan = call.plan()
    assert set(plan.copies) == {"b", "bias"}
    assert {buffer.name: buffer.shape for buffer in plan.workspace}["bias_copy"] == (256,)
    assert mixed((8,), 256, 512, 128, zeros=True, bias=True).plan().copies == ()
    wide_scales = mixed((8,), 256, 512, 128, (BF16, torch.uint8, F32), zeros=True)
    assert wide_scales.plan().copies == ("scales", "zeros")


@pytest.mark.parametrize("rows", [(1,), (256,), (4, 64)])
def test_few_rows_multiply_by_the_packed_weight(rows):
    plan = mixed(rows, 28672, 4096, 128).plan()
    assert [step.entry for step in plan.steps if step.entry != "clear"] == [plan.kernel]
    assert plan.spec.op == "mixed_gemm"


@pytest.mark.parametrize(("n", "k"), [(28672, 4096), (1001, 1152), (500, 1 << 16)])
@pytest.mark.parametrize(
    ("backward", "where"),
    [(True, {}), (False, {"gpu": A100}), (False, {"specs": PLAIN})],
)
def test_few_rows_never_expand_more_than_a_quarter(n, k, backward, where):
    plan = mixed((256,), n, k, 32, backward=backward, zeros=True).plan(**where)
    assert expanded_bytes(plan) <= 2 * n * k / 4
    assert sum(each.k * each.n for each in launches(plan, "expand")) == n * k


@pytest.mark.parametrize("backward", [False, True])
def test_many_rows_expand_in_slices_of_bounded_size(backward):
    plan = mixed((2000,), 4096, 4096, 128, backward=backward).plan(specs=PLAIN)
    assert len(launches(plan, "expand")) == 1
    plan = mixed((2000,), 128256, 8192, 128, backward=backward).plan(specs=PLAIN)
    assert 200 * MIB < expanded_bytes(plan) <= 256 * MIB
    assert sum(each.n for each in launches(plan)) == (8192 if backward else 128256)


@pytest.mark.parametrize("rows", [257, 400, 512, 1000])
def test_a_large_weight_stays_packed_for_some_hundred_rows(rows):
    assert mixed((rows,), 4096, 14336, 128).plan().spec.op == "mixed_gemm"


def test_a_weight_stays_packed_under_a_margin():
    assert mixed((256,), 28672, 4096, 32).plan(sm_margin=130).spec.schedule == "swapped"


def test_a_mixed_kernel_can_be_forced_at_any_m():
    name = shipped(op="mixed_gemm").name
    assert mixed((5000,), 512, 512, 128).plan(kernel=name).kernel == name


def arithmetic(plan):
    spec = plan.spec
    splits = {
        (each.n, each.schedule.cluster_split, each.schedule.stream_k_workers)
        for each in launches(plan)
    }
    return spec.family, spec.op, spec.scale_block is None, spec.fast_accum, frozenset(splits)


@pytest.mark.parametrize("options", [{}, {"sm_margin": 8}, {"family": "cutlass"}], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        lambda m: scaled(m, 256, 8192, fast_accum=True),
        lambda m: scaled(m, 6144, 4096, ("block", "block")),
        lambda m: scaled(m, 1024, 4096, dtypes=INT8),
        lambda m: mixed((m,), 512, 8192, 128),
        lambda m: mixed((m,), 4096, 4096, 32, zeros=True),
        lambda m: mixed((m,), 4096, 4096, 128, backward=True),
    ],
    ids=["fast", "blocks", "int8", "narrow int4", "zeros", "backward"],
)
def test_batch_invariant_plans_do_the_same_arithmetic_for_every_m(make, options):
    assert len({arithmetic(make(m).plan(batch_invariant=True, **options)) for m in ROWS}) == 1


def test_tuning_keys_tell_recipes_types_and_accumulation_apart():
    size = (256, 256, 512)
    calls = [
        *(
            scaled(*size, (a, b))
            for a in ("tensor", "row", "block")
            for b in ("row", "block", "group")
        ),
        *(scaled(*size, dtypes=pair) for pair in ((E4M3, E5M2), (E5M2, E4M3), INT8)),
        scaled(*size, fast_accum=True),
        scaled(*size, out_dtype=F16),
        *(mixed((256,), 256, 512, group) for group in (None, 32, 128)),
        mixed((256,), 256, 512, dtypes=(BF16, torch.int8, BF16)),
        mixed((256,), 256, 512, zeros=True),
        mixed((256,), 512, 256, backward=True),
    ]
    assert len({tuning_key(call.problem, Options()) for call in calls}) == len(calls)


@pytest.mark.parametrize(
    ("call", "fields", "reason"),
    [
        (lambda: scaled(8, 8, 512), {"fast_accum": True}, "fast_accum=True"),
        (lambda: scaled(8, 8, 512), {"scale_block": BLOCKWISE}, "one scale for each 128 x 128"),
        (lambda: scaled(8, 8, 512, out_dtype=F16), {"op": "scaled_gemm"}, "rounds to bfloat16"),
        (
            lambda: scaled(8, 8, 512, dtypes=(E4M3, E5M2)),
            {"op": "scaled_gemm"},
            "by e4m3, not e5m2",
        ),
        (
            lambda: scaled(8, 8, 512, dtypes=INT8),
            {"dtype_out": "s32", "family": "cutlass"},
            "computes gemm",
        ),
        (
            lambda: scaled(8, 8, 512, ("block", "row")),
            {"op": "scaled_gemm", "scale_block": None},
            "change along K",
        ),
        (
            lambda: mixed((8,), 8, 512, 64),
            {"dtype_b": "u4", "scale_block": (1, 1, 128)},
            "each 128 x 1",
        ),
        (lambda: mixed((8,), 8, 512, backward=True), {"op": "mixed_gemm"}, "not mixed_grad"),
        (lambda: mixed((8,), 8, 512), {"op": "gemm", "layout": "rr"}, "an expanded weight"),
        (
            lambda: mixed((8,), 8, 512, zeros=True),
            {"dtype_b": "u4", "family": "cutlass"},
            "zero points",
        ),
        (lambda: mixed((8,), 8, 200), {"dtype_b": "u4", "family": "cutlass"}, "multiple of 128"),
    ],
)
def test_a_forced_kernel_that_cannot_run_gives_its_reason(call, fields, reason):
    with pytest.raises(PlanError, match=f"cannot run: .*{reason}"):
        call().plan(kernel=shipped(**fields).name)


@pytest.mark.parametrize(
    ("where", "advice"),
    [
        ({"specs": PLAIN}, "run `torch-cutlass build --arch 90 --op scaled_gemm`"),
        ({"gpu": A100}, r"on the A100 \(sm_80\); use an sm_90 or sm_100 GPU"),
        ({"gpu": replace(A100, arch=52)}, "no kernels for the architecture"),
        ({"family": "cutlass"}, "no cutlass kernel .* leave the family option unset"),
    ],
)
def test_a_missing_kernel_says_what_would_work(where, advice):
    with pytest.raises(PlanError, match=f"scaled_gemm: .*{advice}"):
        scaled(64, 256, 512, ("block", "group"), (E5M2, E5M2)).plan(**where)


@pytest.mark.parametrize(("scales", "is_expanded"), [(torch.float16, False), (torch.float32, True)])
def test_wide_scales_of_8_bit_values_are_not_rounded_to_fp16(scales, is_expanded):
    a = torch.empty(8, 4096, dtype=torch.float16, device="meta")
    weight = torch.empty(4096, 64, 64, dtype=torch.int8, device="meta")
    plan = explain("mixed_gemm", a, weight, a.new_empty(1, 4096, dtype=scales), gpu="H100")
    assert ("mixed" not in plan.kernel) == is_expanded


@pytest.mark.parametrize("gpu", ["H100", "H200"])
def test_int32_results_of_a_short_k_leave_beside_a_main_loop(gpu):
    a, b = (torch.empty(rows, 1280, dtype=torch.int8, device="meta") for rows in (6144, 9216))
    plan = plan_calls.Call("gemm", {"a": a, "b": b.T}).plan(gpu=GPUS[gpu])
    assert plan.spec.schedule == "pingpong"
