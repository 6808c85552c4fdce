"""Long sums: how finely the plans split K, and that the parts add up to the product."""

from dataclasses import replace

import pytest
import torch

from tests.support import plan_calls as grouped
from tests.support.cases import integers
from tests.support.plan_calls import Call, mixed
from tests.support.plan_cases import A100, H100, SHIPPED, Case, kernel, meta
from torch_cutlass.catalog.dtypes import DTYPES
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.planner.gemm import chunking, long_sums, split_k
from torch_cutlass.planner.planning import Config, candidate_plans, make_plan, tuning_key
from torch_cutlass.planner.problem import Options
from torch_cutlass.planner.schedules import Schedule

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
GROUPED = list(Manifest([90], ["grouped_gemm"]))
# Planning is quicker with few kernels.
FEW = [
    kernel(),
    kernel(layout="cr"),
    kernel(schedule="decode"),
    *(spec for spec in SHIPPED if spec.dtype_a in ("f32", "tf32") and spec.arch == 90),
]


def product(m, n, k, dtype=BF16, out_dtype=None, batch=(), make=meta):
    a, b = (make(*batch, rows, k, dtype=dtype) for rows in (m, n))
    return Case({"a": a, "b": b.mT}, out_dtype=out_dtype)


def launches(plan):
    return [step.arguments for step in plan.steps if step.entry == plan.kernel]


def chain(plan):
    """The most of K that one accumulator sums."""

    def parts(args):
        schedule, spec = args.schedule, plan.spec
        if not schedule.stream_k_workers or schedule.whole_tiles:
            return schedule.cluster_split
        down = -(-args.m // (spec.tile[0] * spec.cluster[0]))
        across = -(-args.n // (spec.block_columns * spec.cluster[1]))
        return schedule.stream_k_workers / (args.batch * down * across)

    return max(args.k / parts(args) for args in launches(plan))


def terms(plan):
    return max((s.arguments.terms for s in plan.steps if s.entry == "finish"), default=0)


@pytest.fixture
def _short_chains(monkeypatch):
    """A 16-bit result is split at a K that the emulator gets through."""
    monkeypatch.setattr(long_sums, "HIDDEN_CHAINS", {})
    monkeypatch.setattr(long_sums, "SHORTEST_CHAIN", 100)


def limit_workspace(monkeypatch, size):
    for module in (chunking, split_k):
        monkeypatch.setattr(module, "MAX_SPLIT_BYTES", size)


# With the parts that cuBLAS made on an H200.
@pytest.mark.parametrize(
    ("sizes", "dtype", "parts"),
    [
        ((1, 64, 20000), BF16, 15),
        ((8, 8, 1 << 26), BF16, 132),
        ((1, 4096, 1 << 18), BF16, 16),
        ((256, 256, 1 << 18), BF16, 66),
        ((512, 512, 4096), BF16, 2),
        ((1536, 1536, 1 << 16), BF16, 2),
        ((64, 64, 1 << 18), F32, 132),
        ((1024, 1024, 20000), F32, 4),
    ],
    ids=str,
)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_every_candidate_splits_about_as_finely_as_cublas(sizes, dtype, parts, batch_invariant):
    options = Options(batch_invariant=batch_invariant, allow_tf32=True)
    found = candidate_plans(product(*sizes, dtype, F32).problem, FEW, H100, options)
    chains = [chain(plan) for _, plan in found if plan.spec.uses_tma]
    assert 0 < max(chains) <= 1.6 * sizes[2] / parts


@pytest.mark.parametrize(
    ("sizes", "parts"),
    [((512, 512, 20000), 16), ((1536, 1536, 1 << 16), 33), ((4096, 4096, 20000), 2)],
    ids=str,
)
def test_so_does_fp32(sizes, parts):
    plan = product(*sizes, F32).plan()
    assert plan.spec.warp_tile == (64, 64, 8)
    assert chain(plan) <= 1.9 * sizes[2] / parts


def test_rounding_to_16_bits_hides_shorter_chains():
    assert chain(product(128, 4096, 4096).plan()) == 4096
    assert chain(product(128, 4096, 4096, out_dtype=F32).plan()) < 1500
    for dtype, longest in ((BF16, 1 << 17), (F16, 1 << 14)):
        for family in (None, "cutlass"):
            assert chain(product(64, 64, 1 << 20, dtype).plan(family=family)) <= longest


def test_products_with_a_vector_keep_off_the_tensor_cores():
    case = product(1, 1, 5000, out_dtype=F32, batch=(3,), make=integers)
    case.tensors["bias"] = integers(1)
    plan = case.plan(FEW)
    assert plan.spec.schedule == "gemv"
    case.check(plan)
    assert case.plan(FEW, family="dsl").family == "dsl"
    assert product(1, 4096, 64, F32).plan(allow_tf32=True).spec.dtype_a == "f32"


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_fp32_copies_are_made_of_any_strides(batch_invariant):
    case = product(5, 3, 129, out_dtype=F32, batch=(2, 3), make=integers)
    case.tensors["a"] = integers(3, 2, 5, 129).transpose(0, 1)
    plan = case.plan(FEW, batch_invariant=batch_invariant)
    assert plan.spec.dtype_a == "f32"
    case.check(plan)


def test_both_weights_of_a_gate_get_fp32_copies():
    case = product(5, 3, 129, out_dtype=F32, make=integers)
    case.tensors["b_up"] = integers(3, 129).T
    case = replace(case, operation="gated_gemm", activation="relu")
    plan = case.plan()
    assert plan.spec.dtype_a == "f32"
    case.check(plan)


def test_fast_fp8_sums_are_split_or_promoted():
    def spec_for(m, n, k):
        a, b = (meta(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
        scales = {"scale_a": meta(m, 1, dtype=F32), "scale_b": meta(1, n, dtype=F32)}
        return Call("scaled_gemm", {"a": a, "b": b.T, "fast_accum": True, **scales}).plan().spec

    assert spec_for(128, 256, 1 << 16).promotes
    assert spec_for(4096, 4096, 1 << 16).fast_accum


def test_a_tuning_entry_cannot_bring_a_long_chain_back():
    problem, options = product(64, 64, 1 << 21).problem, Options()
    unsplit = Config(FEW[0].name, Schedule(1, along_m=True, whole_tiles=1))
    short = product(64, 64, 1 << 14).problem
    assert make_plan(short, FEW, H100, options, {tuning_key(short, options): unsplit}).is_tuned
    assert not make_plan(
        problem, FEW, H100, options, {tuning_key(problem, options): unsplit}
    ).is_tuned
    choices = [choice for choice, _ in candidate_plans(problem, FEW, H100, options)]
    assert len(set(choices)) == len(choices)
    assert make_plan(
        problem, FEW, H100, options, {tuning_key(problem, options): choices[-1]}
    ).is_tuned


def test_a_forced_kernel_splits_if_it_can_and_runs_in_any_case():
    case, rounding = product(64, 64, 1 << 21), kernel("cutlass")
    assert chain(case.plan(FEW, kernel=FEW[0].name)) <= 1 << 17
    assert chain(case.plan([rounding], kernel=rounding.name)) == 1 << 21
    assert case.plan([rounding, *FEW]).rejected[rounding.name] == long_sums.DRIFTS


@pytest.mark.parametrize(
    ("dtype", "n", "k"),
    [(BF16, 4096, 4096), (BF16, 3000, 30001), (F32, 4096, 20000), (F32, 40, 700)],
    ids=str,
)
@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda gpu: gpu.name)
def test_under_batch_invariant_the_split_depends_on_n_and_k_alone(gpu, dtype, n, k):
    seen = set()
    for batch, m in (((), 1), ((), 1100), ((3,), 9), ((40,), 2)):
        plan = product(m, n, k, dtype, F32, batch).plan(gpu=gpu, batch_invariant=True)
        splits = frozenset((x.k, x.schedule.cluster_split) for x in launches(plan))
        seen.add((plan.family == "dsl" or plan.kernel, splits, terms(plan)))
        assert chain(plan) < k / 2
        assert sum(4 * x.shape[0] for x in plan.workspace if x.name == "product") < 64 << 20
    assert len(seen) == 1


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("batch", [(), (2,), (15,)], ids=str)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_chunks_add_up_to_the_product(dtype, batch, batch_invariant):
    case = product(9, 11, 17_001, dtype, F32, batch, integers)
    case.tensors |= {"bias": integers(11, dtype=dtype), "c": integers(9, 11, dtype=F32)}
    case = replace(case, scalars={"alpha": 2, "beta": -3}, activation="relu", saves_pre=True)
    plan = case.plan(FEW, batch_invariant=batch_invariant)
    assert terms(plan) > 1 or not batch_invariant
    case.check(plan)


@pytest.mark.usefixtures("_short_chains")
@pytest.mark.parametrize("operation", ["gated_gemm", "activation_grad", "gate_grad"])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_finish_does_what_the_fused_kernel_would(operation, batch_invariant):
    case = product(5, 24, 2000, make=integers)
    case.tensors["a"][:, 100:-100] = 0
    names = {"gated_gemm": [], "activation_grad": ["pre"], "gate_grad": ["pre", "pre_up"]}
    case.tensors |= {name: integers(5, 24) for name in names[operation]}
    if operation == "gated_gemm":
        case.tensors["b_up"] = integers(24, 2000).T
    case = replace(case, operation=operation, activation="relu")
    case.sums_rows, case.saves_pre = operation == "activation_grad", operation == "gated_gemm"
    plan = case.plan(batch_invariant=batch_invariant)
    assert chain(plan) <= 128
    case.check(plan)


@pytest.mark.usefixtures("_short_chains")
@pytest.mark.parametrize(("batch", "m", "n"), [((), 300, 290), ((5,), 20, 40)], ids=str)
def test_a_large_result_goes_through_the_workspace_in_pieces(monkeypatch, batch, m, n):
    limit_workspace(monkeypatch, size := 2 * 11 * m * n * max(batch, default=1))
    a, b = integers(*batch, 1300, m).mT, integers(*batch, 1300, n)
    out = integers(*batch, m, n, dtype=F32)
    case = Case({"a": a, "b": b, "out": out}, scalars={"alpha": -1, "beta": 2})
    plan = case.plan([kernel(layout="cr")], batch_invariant=True)
    assert sum(step.entry == "finish" for step in plan.steps) > 1
    assert sum(4 * x.shape[0] for x in plan.workspace if x.name == "product") < size
    case.check(plan)


def test_a_product_that_fills_the_gpu_adds_its_chunks_in_place(monkeypatch):
    limit_workspace(monkeypatch, 1 << 16)
    case = product(8, 24, 1700, F32, batch=(140,), make=integers)
    case.tensors["out"] = integers(140, 8, 24, dtype=F32)
    case.scalars = {"alpha": 3, "beta": -2}
    plan = case.plan(FEW)
    assert len(launches(plan)) == len(plan.steps) > 1
    assert not plan.workspace
    case.check(plan)


@pytest.mark.usefixtures("_short_chains")
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_packed_weight_is_split_once_expanded(backward, batch_invariant):
    n, k = (2304, 384) if backward else (384, 2304)
    call = mixed((3,), n, k, 128, backward=backward, bias=not backward)
    plan = call.plan(batch_invariant=batch_invariant)
    assert chain(plan) <= 128
    call.check(plan)


@pytest.mark.usefixtures("_short_chains")
@pytest.mark.parametrize(
    "make",
    [
        lambda: grouped.ragged_k([700, 700, 703, 1500], 16, 24, 1600, bias=True, activation="relu"),
        lambda: grouped.ragged_m([5, 5, 11], 14, 24, 1500, bias=True, out_dtype=F32),
        lambda: grouped.ragged_m([5, 11], 14, 24, 1504, index=(torch.int32, 6), bias=True),
        lambda: grouped.ragged_m([5, 11], 14, 24, 1500, gate=True, saves=True, activation="relu"),
        lambda: grouped.ragged_n([5, 5, 11], 24, 14, 1500),
        lambda: grouped.gate_grad([5, 11], 14, 24, 1500),
    ],
    ids=["ragged k", "ragged m", "index", "gate", "ragged n", "gate grad"],
)
def test_groups_are_split_too(make):
    call = make()
    plan = call.plan(GROUPED)
    assert terms(plan) > 8
    call.check(plan)


def test_the_limit_is_all_of_k_for_integers():
    [spec, *_] = (spec for spec in SHIPPED if spec.dtype_a == "s8" and spec.uses_tma)
    sums = long_sums.Sums(1, 8, 8, 1 << 24, DTYPES["s32"])
    assert long_sums.longest_chain(spec, sums, H100) == 1 << 24
