"""Plans of the quantized ops, run from their launch arguments, give exact values."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.emulator.steps import extent
from tests.support.plan_calls import mixed, scaled
from tests.support.plan_cases import A100, H100, SHIPPED
from tests.support.quantized_cases import A_BLOCKS, B_BLOCKS, BF16, E4M3, E5M2, F16, F32
from torch_cutlass.catalog.manifest import PACKS
from torch_cutlass.catalog.quantized import GROUPWISE
from torch_cutlass.catalog.shipped.rows import Row, expand
from torch_cutlass.planner.gemm import expansion, requirements
from torch_cutlass.testing.operands import torch_dtype

RECIPES = list(product(A_BLOCKS, B_BLOCKS))
PAIRS = [*product((E4M3, E5M2), repeat=2), (torch.int8, torch.int8)]
WEIGHTS = (torch.uint8, torch.int8, E4M3, E5M2)
SIZES = st.sampled_from([16, 1, 3, 128, 129, 272] * 3 + [0])
# CUTLASS's kinds of kernel that a default build lacks.
UNSHIPPED = [
    *expand(
        Row(
            "cutlass",
            "scaled_gemm",
            "rc",
            "cooperative",
            "128x128",
            (("e4m3", "e4m3", "f32"),),
            GROUPWISE,
        )
    ),
    *expand(
        Row(
            "cutlass",
            "mixed_gemm",
            "rc",
            "cooperative",
            "128x128",
            (("bf16", "s8", "bf16"),),
            (1, 1, 64),
        )
    ),
]
KERNELS = SHIPPED + UNSHIPPED
drawn = settings(
    deadline=None, derandomize=True, suppress_health_check=list(HealthCheck), max_examples=50
)


@pytest.fixture(autouse=True)
def no_weight_is_tiny(monkeypatch):
    monkeypatch.setattr(expansion, "TINY_BYTES", 0)


def moved(tensor, style):
    """The same values in another layout, with NaN or -1 in the gaps."""
    if style == "as it is" or not tensor.numel():
        return tensor
    axes = range(tensor.dim())
    strides, step = [0] * tensor.dim(), 2 if style == "spread" else 1
    for axis in axes if style == "reversed" else reversed(axes):
        strides[axis] = step
        step = step * tensor.shape[axis] + {"padded": -step * tensor.shape[axis] % 64}.get(style, 0)
    offset = int(style == "shifted")
    size = (offset + extent(tensor.shape, strides)) * tensor.itemsize
    storage = torch.full((size,), 0xFF, dtype=torch.uint8).view(tensor.dtype)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


def in_any_layout(draw, call):
    styles = st.sampled_from(["as it is"] * 3 + ["reversed", "spread", "padded", "shifted"])
    call.arguments |= {name: moved(x, draw(styles)) for name, x in call.tensors.items()}
    return call


def check_each_kind(call, gpu=H100):
    return call.check_each_kind(KERNELS, gpu)


@drawn
@given(st.data())
def test_scaled_products_in_any_layout(data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    call = scaled(
        *(data.draw(SIZES) for _ in range(3)),
        one_of(*RECIPES),
        one_of(*PAIRS[:1] * 4, *PAIRS),
        bias=one_of(None, BF16, F16, F32),
        activation=one_of(None, "relu"),
        out_dtype=one_of(BF16, BF16, F16, F32),
        fast_accum=one_of(False, True),
    )
    check_each_kind(in_any_layout(data.draw, call))


@drawn
@given(st.data())
def test_mixed_products_in_any_layout(data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    group = one_of(None, 32, 64, 128)
    call = mixed(
        one_of((5,), (), (1,), (2, 3), (2, 1, 130), (0,)),
        data.draw(SIZES),
        group * one_of(1, 3, 4) if group else data.draw(SIZES),
        group,
        (one_of(BF16, BF16, F16), one_of(*WEIGHTS[:2], *WEIGHTS), one_of(BF16, F16, F32)),
        **{feature: one_of(False, True) for feature in ("zeros", "bias", "backward")},
    )
    check_each_kind(in_any_layout(data.draw, call), one_of(H100, H100, A100))


@pytest.mark.parametrize("recipe", RECIPES, ids="-".join)
def test_every_recipe_under_every_kind_of_kernel(recipe):
    call = scaled(70, 136, 1040, recipe, bias=BF16, fast_accum=True)
    plans = check_each_kind(call)
    assert {plan.spec.schedule for plan in plans} >= {"cooperative", "decode"}
    assert {plan.family for plan in plans} == {"dsl", "cutlass"}


@pytest.mark.parametrize("weight", WEIGHTS[:2], ids=str)
@pytest.mark.parametrize("group", [None, 128])
def test_cutlass_takes_a_in_the_order_of_the_packed_weight(weight, group):
    call = mixed((2, 3), 21, 256, group, (BF16, weight, BF16), bias=True)
    call.arguments["a"] = moved(call.arguments["a"], "reversed")
    plan = call.plan(KERNELS, family="cutlass")
    assert (plan.spec.op, plan.copies[0]) == ("mixed_gemm", "a")
    call.check(plan)


@pytest.mark.parametrize("weight", WEIGHTS, ids=str)
@pytest.mark.parametrize("backward", [False, True])
def test_slices_start_at_their_own_scales_and_bias(weight, backward):
    call = mixed((3,), 101, 608, 32, (F16, weight, F32), zeros=True, bias=True, backward=backward)
    for options in ({"family": "cutlass"}, {"gpu": A100}):
        plan = call.plan(**options)
        assert sum(step.entry == "expand" for step in plan.steps) >= 4
        call.check(plan)


def test_scales_that_repeat_through_strides_of_zero():
    call = scaled(9, 130, 260, ("tensor", "tensor"))
    call.arguments["scale_a"] = call.arguments["scale_a"].expand(9, 3)
    call.arguments["scale_b"] = call.arguments["scale_b"].expand(3, 130)
    assert not any("scale" in name for plan in check_each_kind(call) for name in plan.copies)


@pytest.mark.parametrize(
    "make",
    [
        lambda: scaled(300, 520, 144, ("block", "block"), bias=F32),
        lambda: scaled(300, 520, 144, ("row", "row")),
        lambda: mixed((200,), 520, 192, 64, zeros=True, bias=True),
    ],
    ids=["blocks", "rows", "mixed"],
)
def test_a_product_beyond_a_kernels_limits_splits_its_scales_too(make, monkeypatch):
    def limited(spec):
        return replace(requirements.requirements(spec), limits=(1, 128, 256))

    monkeypatch.setattr("torch_cutlass.planner.gemm.candidates.requirements", limited)
    call = make()
    plan = call.plan()
    assert sum(step.entry == plan.kernel for step in plan.steps) >= 6
    call.check(plan)


def test_every_shipped_kernel_can_be_forced_on_ragged_sizes():
    for spec in (spec for spec in SHIPPED if spec.op in PACKS["quantized"]):
        a, b, out = map(torch_dtype, (spec.dtype_a, spec.dtype_b, spec.dtype_out))
        if spec.op == "mixed_gemm":
            call = mixed((19,), 21, 384, spec.scale_block[2], (a, b, a), bias=True)
        else:
            recipe = ("block", "block") if spec.scale_block else ("row", "row")
            call = scaled(19, 133, 137, recipe, (a, b), out, out_dtype=out, fast_accum=True)
        call.check(call.plan([spec], kernel=spec.name))
