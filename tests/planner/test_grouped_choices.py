"""Which kernels and steps the planner picks for grouped problems, and what it says if none."""

from dataclasses import replace

import pytest
import torch

from tests.support.plan_calls import Call
from tests.support.plan_cases import A100, H100, SHIPPED, Case, meta
from tests.support.quantized_cases import E4M3, F32
from torch_cutlass.catalog.shipped.rows import Row, expand
from torch_cutlass.planner.plan import PlanError
from torch_cutlass.planner.planning import candidate_plans, tuning_key
from torch_cutlass.planner.problem import Options
from torch_cutlass.planner.schedules import Workload, tile_grid

GROUPED = [spec for spec in SHIPPED if spec.ragged]
DENSE = [spec for spec in SHIPPED if not spec.ragged]


def experts(m=8192, n=768, k=2048, groups=64, rows=None, dtype=torch.bfloat16, **others):
    """With `rows`, `a` has so many and comes through an index."""
    a, b = meta(rows or m, k, dtype=dtype), meta(groups, n, k, dtype=dtype).mT
    index = {"index": meta(m, dtype=torch.int64)} if rows else {}
    offs = meta(groups, dtype=torch.int32)
    return Call("grouped_gemm", {"a": a, "b": b, "offs": offs, **index, **others})


def weight_gradient():
    return experts(a=meta(8192, 768).T, b=meta(8192, 2048))


def entries(plan):
    return [step.entry if step.entry != plan.kernel else "gemm" for step in plan.steps]


def candidates(call, **options):
    return list(candidate_plans(call.problem, SHIPPED, H100, Options(**options)))


@pytest.mark.parametrize(
    "call",
    [
        experts(),
        experts(b=meta(64, 2048, 768), bias=meta(64, 768), activation="gelu"),
        experts(rows=1024, b_up=meta(64, 768, 2048).mT),
        experts(8, rows=1),
        weight_gradient(),
    ],
)
def test_the_usual_calls_are_a_route_and_a_product(call):
    plan = call.plan()
    assert (entries(plan), plan.copies) == (["route", "gemm"], ())
    assert [buffer.name for buffer in plan.workspace] == ["table"]


@pytest.mark.parametrize(("rows", "copies"), [(4, ("b",)), (31, ("b",)), (32, ())])
def test_a_ragged_k_is_copied_where_tma_would_read_past_a_small_operand(rows, copies):
    call = experts(a=meta(rows, 64).T, b=meta(rows, 2048))
    assert call.plan(family="dsl").copies == copies


def test_few_rows_an_expert_take_the_decode_kernel():
    assert experts(64).plan().spec.schedule == "decode"
    assert experts(65536).plan().spec.schedule != "decode"


@pytest.mark.parametrize(
    ("n", "k", "groups"), [(768, 2048, 128), (1024, 2048, 64), (14336, 4096, 8)]
)
def test_the_gate_gradient_avoids_the_tile_that_spills(n, k, groups):
    m, offs = 65536, meta(groups, dtype=torch.int32)
    saved = {"gate": meta(m, n), "up": meta(m, n), "weights": meta(m, dtype=F32)}
    operands = {"grad": meta(m, k), "b": meta(groups, k, n), "offs": offs, **saved}
    plan = Call("_grouped_gate_grad", operands | {"activation": "silu"}).plan()
    assert "gate_grad_bf16_rr_128x192" in plan.kernel


def test_grouped_and_dense_kernels_keep_to_their_own_problems():
    assert {plan.spec.ragged for _, plan in candidates(experts())} == {"m"}
    assert {plan.spec.ragged for _, plan in candidates(weight_gradient())} == {"k"}
    with pytest.raises(PlanError, match="it computes grouped_gemm, not gemm"):
        Case({"a": meta(8, 8), "b": meta(8, 8)}).plan(kernel=experts().plan().kernel)


def test_an_index_is_materialised_only_if_no_kernel_can_gather():
    assert all(plan.spec.gathers for _, plan in candidates(experts(rows=1024)))
    scales = {"scale_a": meta(1024, 16, dtype=F32), "scale_b": meta(64, 16, 6, dtype=F32)}
    for plan, copies in (
        (experts(rows=1024).plan(family="cutlass"), ("a",)),
        (experts(rows=1024, a=meta(1024, 2049)[:, 1:]).plan(), ("a",)),
        (experts(rows=1024, dtype=E4M3, **scales).plan(), ("a", "scale_a")),
    ):
        assert plan.copies == copies
        assert entries(plan) == [*["take"] * len(copies), "route", "gemm"]


def test_a_gathering_kernel_says_why_it_refuses_an_odd_k():
    with pytest.raises(PlanError, match="K must be a positive multiple of 8"):
        experts(k=100).plan(kernel=experts(rows=9).plan().kernel)


def test_batch_invariant_splits_no_k_and_keeps_to_one_family():
    assert any(choice.schedule.cluster_split > 1 for choice, _ in candidates(experts(2, 128)))
    for m in (2, 8192):
        found = candidates(experts(m, 128), batch_invariant=True)
        assert {(plan.family, choice.schedule.cluster_split) for choice, plan in found} == {
            ("dsl", 1)
        }


@pytest.mark.parametrize("m", [4, 64, 65536])
def test_a_margin_holds_for_the_worst_routing(m):
    for choice, plan in candidates(experts(m, rows=16), sm_margin=32):
        schedule = choice.schedule
        assert schedule.workers * schedule.cluster_split * plan.spec.cluster_size <= H100.sms - 32


def test_tuning_keys_tell_groups_and_an_index_apart():
    calls = [experts(), experts(groups=32), experts(rows=8192), weight_gradient()]
    problems = [call.problem for call in calls]
    problems.append(Case({"a": meta(8192, 2048), "b": meta(768, 2048).T}).problem)
    assert len({tuning_key(problem, Options()) for problem in problems}) == len(problems)


@pytest.mark.parametrize(("m", "groups"), [(1, 8), (64, 128), (3000, 64), (65536, 128), (999, 1)])
def test_the_expected_tiles_are_near_those_of_uneven_routings(m, groups):
    spec = replace(GROUPED[0], layout="rc", tile=(128, 128, 64), cluster=(1, 1, 1))
    picks = (torch.multinomial(torch.rand(groups) + 1, m, True) for _ in range(20))
    mean = sum((rows.bincount() / 128).ceil().sum().item() for rows in picks) / 20
    expected = tile_grid(spec, Workload(1, m, 128, 64, 2, groups=groups)).tiles
    assert expected == pytest.approx(mean, rel=0.1)


@pytest.mark.parametrize(
    ("call", "how", "advice"),
    [
        (experts(), {"specs": DENSE}, "run `torch-cutlass build --arch 90 --op grouped_gemm`"),
        (experts(), {"gpu": A100}, "use an sm_90 or sm_100 GPU, or call gemm for each group"),
        (experts(1 << 30, 8, 8), {}, "make smaller calls"),
        (experts(), {"sm_margin": 132}, "sm_margin must be"),
    ],
)
def test_errors_name_the_op_and_what_would_work(call, how, advice):
    with pytest.raises(PlanError, match=f"^grouped_gemm: .*{advice}"):
        call.plan(**how)


def test_cutlass_has_room_for_the_arrays_of_every_part_of_a_split_ragged_k():
    specs = expand(
        Row("cutlass", "grouped_gemm", "cr", "pingpong", "64x128", [("bf16", "bf16", "f32")])
    )
    plan = experts(groups=4, a=meta(1 << 18, 64).T, b=meta(1 << 18, 64)).plan(list(specs))
    (launch,) = (step.arguments for step in plan.steps if step.entry == plan.kernel)
    (arrays,) = (buffer for buffer in plan.workspace if buffer.name == "group_arrays")
    assert launch.batch > 4
    assert arrays.shape == (512 * launch.schedule.workers + 128 * launch.batch,)
