"""Plans for a B200, run from their launch arguments, and what the planner chooses there."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from tests.support.cases import integers
from tests.support.emulator.steps import run_plan
from tests.support.microscaled_cases import FORMATS, MXFP8, NAN, NVFP4, laid_out, swizzled
from tests.support.plan_calls import Call, mixed, ragged_k, ragged_m, ragged_n, scaled
from tests.support.plan_cases import H100, Case, meta
from tests.support.quantized_cases import BF16, E4M3, E5M2, F16, F32
from torch_cutlass import explain, options
from torch_cutlass.catalog.manifest import Manifest
from torch_cutlass.catalog.shipped.rows import Row, expand
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.plan import PlanError
from torch_cutlass.planner.planning import candidate_plans
from torch_cutlass.planner.problem import Options

B200 = GPUS["B200"]
BOTH = list(Manifest(archs=(90, 100)))
each_family = pytest.mark.parametrize("family", ["dsl", "cutlass"])


def in_layout(x, letter):
    return x if letter == "r" else x.mT.contiguous().mT


def microscaled(recipe, m, n, k, **others):
    tensors, exact = recipe.problem(m, n, k)
    arguments = dict(zip(("a", "b", "scale_a", "scale_b"), tensors, strict=True)) | others
    return Call("scaled_gemm", arguments, [exact * others.get("global_scale", 1)])


@each_family
@pytest.mark.parametrize("layout", ["rc", "rr", "cr", "cc"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_aligned_halves_are_never_copied(family, layout, dtype):
    for m, n, k in [(8, 8, 8), (16, 28672, 4096), (8192, 6144, 4096), (264, 136, 65536)]:
        a, b = (
            in_layout(meta(*s, dtype=dtype), x)
            for s, x in zip([(m, k), (k, n)], layout, strict=True)
        )
        with options(family=family):
            plan = explain("gemm", a, b, gpu="B200")
        assert (plan.family, plan.spec.arch, plan.copies) == (family, 100, ())
        assert plan.spec.is_blackwell or m == 8
        with options(family=family):
            assert explain("gemm", a, b, out_dtype=F32, gpu="B200").copies == ()


@each_family
@pytest.mark.parametrize("dtype", [BF16, torch.float16, F32, torch.int8, torch.uint8], ids=str)
def test_a_product_is_right_in_any_layout_and_alignment(family, dtype):
    wide = dtype if dtype.is_floating_point else torch.int32
    specs = [spec for spec in BOTH if spec.is_blackwell]
    for layout, (m, n, k) in product(["rc", "rr", "cr", "cc"], [(48, 32, 64), (37, 29, 13)]):
        tensors = {
            "a": in_layout(integers(2, m, k, dtype=dtype), layout[0]),
            "b": in_layout(integers(2, k, n, dtype=dtype), layout[1]),
            "bias": integers(n, dtype=wide),
            "c": integers(m, n, dtype=wide),
        }
        case = Case(tensors, out_dtype=wide, scalars={"alpha": 2, "beta": -3})
        case.check(case.plan(specs, B200, family=family, allow_tf32=True))


@each_family
def test_fused_operations_and_accumulation_in_place(family):
    a, b, other, saved = integers(40, 24), integers(24, 48), integers(24, 48), integers(40, 48)
    for case in (
        Case({"a": a, "b": b, "b_up": other}, "gated_gemm", activation="relu", saves_pre=True),
        Case({"a": a, "b": b, "pre": saved}, "activation_grad", activation="relu", sums_rows=True),
        Case({"a": a, "b": b, "pre": saved, "pre_up": -saved}, "gate_grad", activation="relu"),
        Case(
            {"a": in_layout(a, "c"), "b": b, "out": saved.float()}, scalars={"beta": 1, "alpha": 1}
        ),
    ):
        case.check(case.plan(BOTH, B200, family=family))


@each_family
@pytest.mark.parametrize("recipe", FORMATS, ids=str)
def test_microscaled_products(family, recipe):
    for sizes, dtype in product([(131, 93, 70), (128, 256, 512), (8, 16, 0)], [BF16, F32, E4M3]):
        call = microscaled(recipe, *sizes, out_dtype=dtype)
        call.check(call.plan(BOTH, B200, family=family))
    assert microscaled(recipe, 128, 256, 512).plan(BOTH, B200, family=family).copies == ()


@each_family
@pytest.mark.parametrize("recipe", FORMATS, ids=str)
def test_nan_in_the_padding_of_scales_is_overwritten_in_a_copy(family, recipe):
    for blocks in (1, 6, 7):
        sizes = 131, 264, blocks * recipe.block - 2
        call = microscaled(recipe, *sizes)
        for name, rows in (("scale_a", 131), ("scale_b", 264)):
            own = recipe.scales(call.arguments[name], rows, sizes[2]).to(recipe.scale_dtype)
            call.arguments[name] = swizzled(own, NAN)
        call.check(call.plan(BOTH, B200, family=family))
        assert call.arguments["scale_a"].float().isnan().any()


@each_family
@pytest.mark.parametrize("layout", ["unaligned", "strided"])
def test_atoms_that_tma_cannot_read_are_copied(family, layout):
    call = microscaled(NVFP4, 130, 136, 128, global_scale=torch.tensor([0.25]))
    call.arguments["scale_b"] = laid_out(call.arguments["scale_b"], layout)
    plan = call.plan(BOTH, B200, family=family)
    assert plan.copies == ("scale_b",)
    call.check(plan)


@pytest.mark.parametrize("recipe", FORMATS, ids=str)
@pytest.mark.parametrize("m", [0, 8])
def test_hopper_names_the_recipes_that_it_runs(recipe, m):
    with pytest.raises(PlanError, match=f"{recipe} needs Blackwell.*each tensor.*row.*128x128"):
        microscaled(recipe, m, 16, 64).plan(BOTH, H100)


@pytest.mark.parametrize(("gpu", "family"), [(H100, "dsl"), (B200, "dsl"), (B200, "cutlass")])
@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.int8], ids=str)
@pytest.mark.parametrize("k", [0, 400])
def test_an_8_bit_result_saturates_and_is_rounded_once(gpu, family, dtype, k):
    operands = (torch.int8 if dtype == torch.int8 else E4M3,) * 2
    call = scaled(21, 37, k, dtypes=operands, bias=BF16, out_dtype=dtype)
    call.arguments["scale_a"] *= 16.5
    exact = 16.5 * (call.exact[0] - call.arguments["bias"]) + call.arguments["bias"]
    limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    exact = (exact if dtype.is_floating_point else exact.round()).clamp(limits.min, limits.max)
    [result] = run_plan(call.plan(BOTH, gpu, family=family), call.tensors)
    assert torch.equal(result.double(), exact.to(dtype).double())


@pytest.mark.parametrize(
    "recipe", [("tensor", "tensor"), ("row", "row"), ("block", "block"), ("block", "group")]
)
def test_every_fp32_recipe_has_a_kernel_in_the_default_family(recipe):
    for dtypes in product((E4M3, E5M2), repeat=2):
        call = scaled(130, 264, 300, recipe, dtypes, bias=BF16)
        call.check(call.plan(BOTH, B200, family="cutlass"))


@each_family
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_mxfp8_takes_every_pair_of_types(family, dtype):
    for first, second in product((E4M3, E5M2), repeat=2):
        call = microscaled(MXFP8, 40, 48, 64, out_dtype=dtype)
        for name, element in (("a", first), ("b", second)):
            call.arguments[name] = call.arguments[name].to(element)
        call.check(call.plan(BOTH, B200, family=family))


@each_family
@pytest.mark.parametrize("form", [ragged_m, ragged_n, ragged_k])
def test_groups_may_have_an_fp32_result(family, form):
    call = form([8, 8, 37], 40, 48, 56, out_dtype=F32)
    call.check(call.plan(BOTH, B200, family=family))


def test_the_error_names_a_kernel_that_could_be_built():
    grouped = ragged_m([8, 37], 40, 48, 256, recipe=("block", "block"), out_dtype=F16)
    with pytest.raises(PlanError, match=r"in a default build; run .*--level 0 --include") as error:
        grouped.plan(BOTH, B200)
    specs = list(Manifest([100], level="0", include=[str(error.value).split()[-1].strip("`")]))
    grouped.check(grouped.plan(specs, B200))
    with pytest.raises(PlanError, match=r"\(sm_100\); call gemm on operands converted"):
        scaled(130, 264, 300, ("block", "block"), (torch.int8,) * 2).plan(BOTH, B200)


@each_family
def test_a_packed_weight_is_expanded(family):
    call = mixed((5,), 72, 256, 64, zeros=True, bias=True)
    call.check(call.plan(BOTH, B200, family=family))


LARGE = Case({"a": meta(8192, 4096), "b": meta(8192, 4096).T})


def test_the_cost_model_follows_the_tensor_cores_and_then_the_memory():
    plan = LARGE.plan(BOTH, B200, family="dsl")
    assert (plan.spec.schedule, plan.spec.tile[:2]) == ("2sm", (256, 256))
    # The datasheet has 2.25e15 operations, and 8e12 bytes, a second.
    assert 0.8 < 2 * 8192 * 8192 * 4096 / 2.25e15 / plan.seconds < 1.1
    decode = Case({"a": meta(8, 8192), "b": meta(28672, 8192).T}).plan(BOTH, B200, family="dsl")
    assert 0.5 < 2 * 28672 * 8192 / 8e12 / decode.seconds < 1


@each_family
def test_a_margin_keeps_to_static_schedules(family):
    plans = list(candidate_plans(LARGE.problem, BOTH, B200, Options(family, sm_margin=20)))
    assert plans
    for choice, plan in plans:
        assert (choice.schedule.is_dynamic, plan.spec.scheduler) == (False, None)
        assert choice.schedule.workers * plan.spec.cluster_size <= B200.sms - 20


def test_stream_k_runs_only_when_forced():
    [spec] = expand(Row("cutlass", "gemm", "rc", "1sm", "128x128", ("bf16",), scheduler="streamk"))
    case, gpu = Case({"a": integers(40, 64), "b": integers(48, 64).T}), replace(B200, sms=4)
    assert "only when forced" in case.plan([*BOTH, spec], gpu).rejected[spec.name]
    case.check(case.plan([spec], gpu, kernel=spec.name))


def test_a_kernel_without_a_source_never_gets_c():
    [spec] = expand(Row("cutlass", "gemm", "rc", "1sm", "128x128", ("bf16",), no_source=True))
    case = Case({"a": meta(40, 64), "b": meta(48, 64).T, "c": meta(40, 48)})
    with pytest.raises(PlanError, match="without the source operand"):
        case.plan([spec], B200, kernel=spec.name)


def test_mx_scales_reach_no_other_kernel():
    rejected = microscaled(MXFP8, 8, 16, 64).plan(BOTH, B200).rejected
    assert "its scales are f32, not e8m0" in rejected.values()
