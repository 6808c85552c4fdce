"""Derivatives of every order and mode, and the work that a backward pass does."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, jvp

from tests.support.cases import CASES, Calls, assert_exact_with_gradients, integers, normal
from tests.support.reference import ACTIVATIONS
from torch_cutlass import gated_gemm, gemm, gemm_, linear

ops = torch.ops.cutlass

# Each function, and the shapes of its arguments.
FUNCTIONS = {
    "plain": (gemm, [(2, 1, 3, 4), (2, 4, 2), (2,)]),
    "vectors": (gemm, [(4,), (4,)]),
    "scaled": (partial(gemm, alpha=0.7, beta=-1.3), [(2, 3, 4), (4, 2), (2,), (3, 1)]),
    "unread_c": (partial(gemm, beta=0), [(3, 4), (4, 2), (2,), (3, 2)]),
    "saving": (partial(ops._gemm_saving, activation="gelu"), [(3, 4), (4, 2), (2,)]),
    "linear": (linear, [(2, 3, 4), (2, 4), (2,)]),
    **{name: (partial(linear, activation=name), [(3, 4), (2, 4), (2,)]) for name in ACTIVATIONS},
    "gated": (gated_gemm, [(2, 3, 4), (4, 2), (4, 2)]),
    "gated_broadcast": (gated_gemm, [(2, 1, 3, 4), (2, 4, 2), (2, 4, 2)]),
    "gated_saving": (ops._gated_gemm_saving, [(3, 4), (4, 2), (4, 2)]),
    "activation_grad": (partial(ops._activation_grad, activation="silu"), [(3, 4), (4, 2), (3, 2)]),
    "activation_bias_grad": (
        partial(ops._activation_bias_grad, activation="gelu"),
        [(3, 4), (4, 2), (3, 2)],
    ),
    "gate_grad": (partial(ops._gate_grad, activation="silu"), [(3, 4), (4, 2), (3, 2), (3, 2)]),
    "realign": (ops._realign, [(3, 5)]),
}


def leaves(*shapes, dtype=torch.bfloat16, device="cpu"):
    return [normal(*shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_match_finite_differences(name, device):
    function, shapes = FUNCTIONS[name]
    inputs = leaves(*shapes, dtype=torch.float64, device=device)
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", ["plain", "scaled", "linear", "gelu", "gated"])
def test_each_input_alone_may_need_a_derivative(name):
    function, shapes = FUNCTIONS[name]
    for index in range(len(shapes)):
        inputs = [
            x.requires_grad_(i == index) for i, x in enumerate(leaves(*shapes, dtype=torch.double))
        ]
        assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_plain_gradients_are_exact(case, device):
    assert_exact_with_gradients(gemm, torch.matmul, case.operands(torch.bfloat16, device))


def _directional(function):
    return lambda x: jvp(function, (x,), (torch.ones_like(x),))[1]


def _summed_gradient(function):
    return lambda x: grad(function)(x).sum()


@pytest.mark.parametrize("outer", [_directional, _summed_gradient])
@pytest.mark.parametrize("inner", [_directional, _summed_gradient])
@pytest.mark.parametrize(
    ("ours", "reference"),
    [
        (lambda x: gemm(x, x), lambda x: x @ x),
        (lambda x: linear(x, x, x[0]), lambda x: F.linear(x, x, x[0])),
        (lambda x: linear(x, x, activation="silu"), lambda x: F.silu(F.linear(x, x))),
        (lambda x: gated_gemm(x, x, x.T), lambda x: F.silu(x @ x) * (x @ x.T)),
    ],
    ids=["gemm", "linear", "silu", "gated_gemm"],
)
def test_nested_transforms_lose_nothing(outer, inner, ours, reference):
    x = normal(3, 3, dtype=torch.float64)
    actual, expected = (outer(inner(lambda x, f=f: f(x).sum()))(x) for f in (ours, reference))
    assert expected != 0
    torch.testing.assert_close(actual, expected)


def test_gemm_in_place_refuses_to_be_differentiated():
    out, a = torch.zeros(3, 3), torch.ones(3, 3)
    (weight,) = leaves((3, 3), dtype=torch.float32)
    with pytest.raises(RuntimeError, match="gemm_: a gradient is required"):
        gemm_(out, a, weight)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="gemm_: a gradient"):
        gemm_(out, forward_ad.make_dual(a, a), a)
    with torch.no_grad():
        torch.testing.assert_close(gemm_(out, a, weight), a @ weight)


@pytest.mark.parametrize("call", [linear, lambda x, weight: gemm(x, weight.T)])
def test_backward_is_two_gemms_on_views(call):
    x, weight = leaves((2, 8, 16), (24, 16))
    out, output_grad = call(x, weight), integers(2, 8, 24)
    with Calls() as calls:
        grad_x, grad_weight = torch.autograd.grad(out, (x, weight), output_grad)
    assert calls.names == ["gemm", "gemm"]
    assert [a.shape for a, _ in calls.arguments] == [(2, 8, 24), (24, 16)]
    assert (grad_x.stride(), grad_weight.stride()) == (x.stride(), weight.stride())


@pytest.mark.parametrize(
    ("output_grad", "trains_x", "expected"),
    [
        (torch.ones(8, 21), True, ["_realign", "gemm", "gemm"]),
        (torch.ones(8, 21), False, ["gemm"]),
        (torch.ones(8, 24), True, ["gemm", "gemm"]),
        (torch.ones(1, 1), True, ["_realign", "gemm", "gemm"]),
    ],
    ids=["unaligned", "one_reader", "aligned", "expanded"],
)
def test_an_awkward_gradient_is_copied_once(output_grad, trains_x, expected):
    columns = max(output_grad.shape[1], 16)
    x, weight = leaves((8, 16), (columns, 16))
    out = linear(x.requires_grad_(trains_x), weight)
    output_grad = output_grad.bfloat16().expand(8, columns)
    with Calls() as calls:
        out.backward(output_grad)
    assert calls.names == expected


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_a_frozen_weight_does_not_keep_its_input_alive(activation):
    x, weight = leaves((8, 16), (24, 16))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        linear(x, weight.requires_grad_(False), activation=activation)
    assert saved
    assert all(tensor.shape != x.shape for tensor in saved)
