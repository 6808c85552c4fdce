"""The compile backend on `_grouped_mm` and `_scaled_grouped_mm`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.cases import assert_exact, integers
from tests.support.compiling import calls, compiled, fusions, interpreted
from tests.support.grouped_op_cases import (
    FORMS,
    Grouped,
    ScaledGrouped,
    ends_of,
    widened,
    with_gradients,
)
from tests.support.reference import grouped_gemm as looped
from torch_cutlass import compile_report

# PyTorch needs each group to be a multiple of 16 bytes long, where that is an inner axis.
aligned = partial(Grouped, sizes=(16, 0, 40), spare=8, m=16, n=24, k=32)


@pytest.fixture
def graphs():
    with interpreted() as graphs:
        yield graphs


def grouped_mm(a, b, offs):
    return torch._grouped_mm(a, b, offs)


def assert_same_with_gradients(ours, theirs, tensors):
    actual, expected = with_gradients(ours, tensors), with_gradients(theirs, widened(tensors))
    for x, exact in zip(actual, expected, strict=True):
        assert_exact(x, exact.cpu())


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_replaced_forward_and_backward(form, graphs):
    assert_same_with_gradients(compiled(grouped_mm), looped, aligned(form).tensors("cpu"))
    assert [calls(graph)["grouped_gemm"] for graph in graphs] == [1, 2]
    assert not any(calls(graph)["_grouped_mm"] for graph in graphs)
    assert len(compile_report().replaced) == 3


def test_one_pair_of_graphs_serves_every_row_count(device, graphs):
    ours = compiled(grouped_mm)
    for sizes in [(5, 0, 3), (0, 17, 0), (300, 1, 211)]:
        tensors = aligned(sizes=sizes, spare=0).tensors(device)
        torch._dynamo.mark_dynamic(tensors["a"].requires_grad_(), 0)
        out = ours(**tensors)
        a, b, offs = widened(tensors).values()
        assert_exact(out, looped(a, b, offs).cpu())
        (grad,) = torch.autograd.grad(out, tensors["a"], torch.ones_like(out))
        assert_exact(grad, looped(torch.ones_like(out).double(), b.mT, offs).cpu())
    assert [calls(graph)["grouped_gemm"] for graph in graphs] == [1, 1]


def _activated(product, x, up, down, offs):
    return product(F.relu(product(x, up.mT, offs)), down.mT, offs)


def _two_weights(product, x, gate, up, down, offs):
    return product(F.relu(product(x, gate.mT, offs)) * product(x, up.mT, offs), down.mT, offs)


def _two_halves(product, x, up, down, offs):
    gate, up = product(x, up.mT, offs).chunk(2, -1)
    return product(F.relu(gate) * up, down.mT, offs)


def _experts(layer, device):
    """Sparse, so that every sum stays among bf16's integers."""
    shapes = {"x": (64, 32), "up": (3, 32 if layer is _two_halves else 16, 32), "down": (3, 8, 16)}
    shapes |= {"gate": shapes["up"]} if layer is _two_weights else {}
    tensors = {
        name: integers(*shape, device=device) * (torch.rand(shape, device=device) < 0.4)
        for name, shape in shapes.items()
    }
    return tensors | {"offs": ends_of((16, 0, 40), device)}


@pytest.mark.parametrize(
    ("layer", "fused"),
    [(_activated, {"relu": 1}), (_two_weights, {"relu gate": 2}), (_two_halves, {"relu gate": 2})],
    ids=["activation", "two_weights", "two_halves"],
)
def test_activations_and_gates_fuse(layer, fused, graphs):
    tensors, theirs = _experts(layer, "cpu"), partial(layer, looped)
    assert_same_with_gradients(compiled(partial(layer, grouped_mm)), theirs, tensors)
    assert not compile_report().left
    assert fusions("forward") == fused
    assert fusions("backward") == ({"relu gate gradient": 1} if layer is _two_halves else {})
    assert calls(graphs[-1])["cat"] == 0
    assert_exact(compiled(partial(layer, grouped_mm))(**tensors), theirs(**widened(tensors)).cpu())
    assert fusions("forward") == fused
    assert calls(graphs[-1])["grouped_gemm"] == 2


def test_products_of_other_groups_make_no_gate_and_a_bias_stays_outside(graphs):
    def layer(product, a, b, offs, other_offs, bias):
        return F.relu(product(a, b, offs)) * product(a, b, other_offs), product(a, -b, offs) + bias

    tensors = aligned().tensors("cpu") | {"other_offs": ends_of((8, 8, 8)), "bias": integers(24)}
    actual = compiled(partial(layer, grouped_mm))(**tensors)
    for pair in zip(actual, layer(looped, **widened(tensors)), strict=True):
        assert_exact(*pair)
    assert fusions("forward") == {"relu": 1}


def test_a_padded_result_keeps_its_strides_unless_no_reader_sees_them(device, graphs, monkeypatch):
    def padded(a, b, offs, out_dtype):
        return a.new_empty_strided((len(a), 21), (24, 1))

    if device == "cpu":  # PyTorch's fake result is padded only in its CUDA builds.
        monkeypatch.setattr(torch._meta_registrations, "_create_grouped_mm_output_tensor", padded)

    def first_column(a, b, offs):
        return grouped_mm(a, b, offs).as_strided((64,), (24,)) + 1

    tensors = aligned(n=21).tensors(device)
    product = looped(**widened(tensors)).cpu()
    assert_exact(compiled(first_column)(**tensors), product[:, 0] + 1)
    assert_exact(compiled(lambda **tensors: grouped_mm(**tensors) + 1)(**tensors), product + 1)
    assert [calls(graph)["_realign"] for graph in graphs] == [1, 0]


def test_row_scaled_fp8_is_replaced(device, graphs):
    def layer(a, b, scale_a, scale_b, offs):
        scales = scale_a.flatten(), scale_b.flatten(1)
        return F.relu(torch._scaled_grouped_mm(a, b, *scales, offs, out_dtype=torch.bfloat16))

    case = ScaledGrouped(("row", "row"), n=48, k=32)
    tensors = case.tensors(device)
    assert_exact(compiled(layer)(**tensors), case.theirs(**tensors, activation="relu"))
    assert fusions("forward") == {"relu": 1}


def test_what_our_op_refuses_or_would_slow_is_left(graphs):
    many = aligned("k", sizes=(0,) * 1024 + (8,), spare=0, m=8, n=8, layouts=("columns", "rows"))
    compiled(grouped_mm)(**many.tensors("cpu"))
    (outcome,) = compile_report().left
    assert "offs has 1025 groups" in outcome.why_left
    compiled(grouped_mm, options={})(**aligned().tensors("cpu"))
    (outcome,) = compile_report().left
    assert "slow reference" in outcome.why_left


def test_inductor_generates_code_that_calls_the_op(device):
    assert_same_with_gradients(compiled(grouped_mm), looped, aligned().tensors(device))
    assert len(compile_report().replaced) == 3
