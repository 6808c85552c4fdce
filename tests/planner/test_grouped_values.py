"""Plans of the grouped ops, run from their launch arguments, give exact values."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.planner.test_quantized_values import RECIPES, drawn, in_any_layout
from tests.support.plan_calls import gate_grad, ragged_k, ragged_m, ragged_n
from tests.support.plan_cases import H100, SHIPPED
from tests.support.quantized_cases import BF16, F16, F32
from torch_cutlass.catalog.shipped.rows import Row, expand

WIDE = (("bf16", "bf16", "f32"),)
KERNELS = [spec for spec in SHIPPED if spec.ragged]
KERNELS += expand(Row("cutlass", "grouped_gemm", "rc cr", "pingpong", "64x128", WIDE))
SIZES = st.sampled_from([16, 1, 3, 40, 136] * 3 + [0])
INDICES = list(product((torch.int32, torch.int64), (1, 7, 50)))


def ends_within(extent):
    """Half are in order. The others fall, and leave the range at either end."""
    good = st.lists(st.integers(0, extent), max_size=5).map(sorted)
    return good | st.lists(st.integers(-3, extent + 3) | st.just((1 << 31) - 1), max_size=5)


def chooser(data):
    return lambda *values: data.draw(st.sampled_from(values))


def check(data, call):
    in_any_layout(data.draw, call).check_each_kind(KERNELS, H100)


@settings(drawn, max_examples=60)
@given(st.data())
def test_a_ragged_m_in_any_layout(data):
    one_of, (m, n, k) = chooser(data), (data.draw(SIZES) for _ in range(3))
    extra = one_of({}, {"bias": True}, {"gate": True, "activation": "relu"})
    call = ragged_m(
        *(data.draw(ends_within(m)), m, n, k, one_of(BF16, BF16, F16)),
        index=one_of(*[None] * 4, *INDICES),
        saves=one_of(False, True),
        out_dtype=one_of(None, None, F32),
        **{"activation": one_of(None, "relu"), **extra},
    )
    check(data, call)


@settings(drawn, max_examples=40)
@given(st.data())
def test_scaled_groups_in_any_layout(data):
    one_of, (m, n, k) = chooser(data), (data.draw(SIZES) for _ in range(3))
    call = ragged_m(
        *(data.draw(ends_within(m)), m, n, k),
        index=one_of(*[None] * 4, *INDICES),
        recipe=one_of(*RECIPES),
        bias=one_of(False, True),
        activation=one_of(None, "relu"),
        out_dtype=one_of(BF16, F16, F32),
    )
    check(data, call)


@settings(drawn, max_examples=40)
@given(st.data())
def test_the_other_forms_in_any_layout(data):
    one_of, (m, n, k) = chooser(data), (data.draw(SIZES) for _ in range(3))
    form = one_of(ragged_n, ragged_k, gate_grad)
    others = {"activation": one_of(None, "relu"), "out_dtype": one_of(None, F32)}
    if form is ragged_k:
        others["bias"] = one_of(False, True)
    ends = data.draw(ends_within({ragged_n: n, ragged_k: k, gate_grad: m}[form]))
    check(data, form(ends, m, n, k, **({} if form is gate_grad else others)))


@pytest.mark.parametrize("make", [ragged_m, ragged_n, ragged_k, gate_grad])
@pytest.mark.parametrize(
    "ends", [[24, 24, 48], [8, 40], [0, 0], [30, 10, 200, 50], [-1], []], ids=str
)
def test_empty_groups_and_bad_ends_under_both_families(make, ends):
    plans = make(ends, 64, 64, 64).check_each_kind(KERNELS, H100)
    assert {plan.family for plan in plans} == ({"dsl", "cutlass"} if ends else set())


@pytest.mark.parametrize("recipe", [None, ("block", "block")], ids=str)
@pytest.mark.parametrize(("k", "index"), [(0, None), (16, (torch.int64, 0))], ids=["k", "rows"])
def test_without_a_product_each_row_keeps_the_bias_of_its_group(recipe, k, index):
    call = ragged_m([3, 3, 7], 9, 20, k, index=index, recipe=recipe, bias=True, activation="relu")
    assert call.exact[0][:7].any()
    assert call.check_each_kind(KERNELS, H100)


@pytest.mark.parametrize("k", [1, 2])
def test_the_zeros_of_a_short_ragged_k_come_from_memory_that_exists(k):
    call = ragged_k([k], 1024, 1032, k)
    call.check(call.plan(family="dsl"))


def test_an_empty_group_of_a_ragged_k_keeps_its_bias():
    call = ragged_k([0, 9, 9], 5, 11, 12, bias=True, activation="relu")
    assert call.exact[0][0].any()
    assert len(call.check_each_kind(KERNELS, H100)) > 2


@pytest.mark.parametrize("ends", [list(range(1, 1025)), [1023] * 1023 + [1024]], ids=["1", "most"])
def test_the_table_has_room_for_the_worst_routing(ends):
    call = ragged_m(ends, 1024, 8, 8)
    for schedule in ("decode", "cooperative"):
        call.check(call.plan([spec for spec in KERNELS if spec.schedule == schedule]))
