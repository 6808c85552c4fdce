"""What the compile backend fuses, what it must not, and the values of both."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.cases import integers, normal
from tests.support.compiling import (
    REPLACE_ALL,
    assert_as_accurate,
    calls,
    compiled,
    fusions,
    interpreted,
)
from tests.support.reference import ACTIVATIONS
from torch_cutlass import compile_report

X, UP, BIAS, DOWN = (2, 8, 16), (32, 16), (32,), (16, 32)


@pytest.fixture(autouse=True)
def graphs():
    with interpreted() as graphs:
        yield graphs


def check(function, *shapes, trains=True, options=REPLACE_ALL, **keywords):
    arguments = [normal(*shape, scale=0.5).requires_grad_(trains) for shape in shapes]
    assert_as_accurate(compiled(function, options, **keywords), function, *arguments)


def reasons():
    return " ".join(reason for outcome in compile_report().outcomes for reason in outcome.unfused)


def mlp(activation):
    return lambda x, up, bias, down: F.linear(activation(F.linear(x, up, bias)), down)


def new_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


HAND_WRITTEN = {
    "gelu_tanh new": new_gelu,
    "gelu_tanh fast": lambda x: (
        0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))
    ),
    "gelu erf": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
    "silu sigmoid": lambda x: torch.sigmoid(x) * x,
}
LOOKALIKES = {
    "another constant": lambda x: new_gelu(x, cubic=0.0447),
    "almost quick gelu": lambda x: x * torch.sigmoid(1.7 * x),
    "clamped far away": lambda x: F.silu(x.clamp(max=1000)),
    "rounded by cancellation": lambda x: F.silu((x + 256) - 256),
    "rounded by a cast": lambda x: F.silu(x.to(torch.float8_e4m3fn).to(x.dtype)),
    "other elements": lambda x: x * torch.sigmoid(x.flip(-1)),
    "broadcast": lambda x: x * torch.sigmoid(x[..., :1]),
}


@pytest.mark.parametrize("name", [*ACTIVATIONS, *HAND_WRITTEN])
def test_an_activation_fuses_in_both_graphs(name, graphs):
    check(mlp((ACTIVATIONS | HAND_WRITTEN)[name]), X, UP, BIAS, DOWN)
    activation = name.split()[0]
    assert fusions("forward") == {f"bias + {activation}": 1}
    assert fusions("backward") == {f"{activation} gradient + bias gradient": 1}
    forward, backward = map(calls, graphs)
    # ReLU's gradient needs no more than its result.
    assert forward["_gemm_saving"] == (activation != "relu")
    assert backward["_activation_bias_grad"] == 1
    views = {None, "reshape", "permute"}
    assert all(name in views or name.startswith(("_", "gemm")) for name in forward + backward)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_not_fused(name):
    arguments = [normal(*shape) for shape in (X, UP, BIAS, DOWN)]
    function = mlp(LOOKALIKES[name])
    torch.testing.assert_close(compiled(function)(*arguments), function(*arguments))
    assert fusions("forward") == {"bias": 1}


def test_a_block_of_odd_sizes_fuses():
    check(mlp(F.silu), (3, 5, 7), (13, 7), (13,), (7, 13))
    assert fusions("forward") == {"bias + silu": 1}
    assert fusions("backward") == {"silu gradient + bias gradient": 1}


def test_inference_saves_no_pre_activation(graphs):
    check(mlp(F.gelu), X, UP, BIAS, DOWN, trains=False)
    assert fusions("forward") == {"bias + gelu": 1}
    assert calls(graphs[0])["gemm"] == 2


def test_a_bias_that_is_added_by_hand_fuses_in_training():
    check(lambda x, up, bias, down: F.gelu(x @ up.T + bias) @ down.T, X, UP, BIAS, DOWN)
    assert fusions("forward") == {"bias + gelu": 1}
    assert fusions("backward") == {"gelu gradient + bias gradient": 1}


def test_a_checkpointed_block_saves_only_when_it_is_recomputed(graphs):
    check(lambda *x: checkpoint(mlp(new_gelu), *x, use_reentrant=False), X, UP, BIAS, DOWN)
    assert fusions("backward") == {"bias + gelu_tanh": 1, "gelu_tanh gradient + bias gradient": 1}
    assert [calls(graph)["_gemm_saving"] for graph in graphs] == [0, 1]


def test_an_activation_that_inductor_never_writes_out_is_left_to_it():
    check(mlp(lambda x: F.gelu(x).flip(-1)), X, UP, BIAS, DOWN)
    assert fusions("forward") == {"bias": 1}
    assert "gelu: Inductor applies it in a later kernel" in reasons()


def test_an_activation_whose_middle_is_used_elsewhere_is_left():
    def function(x, weight):
        pre = F.linear(x, weight)
        gate = pre.sigmoid()
        return pre * gate, gate

    check(function, X, UP, trains=False)
    assert "silu: a value from the middle" in reasons()


def gated_mlp(activation):
    return lambda x, gate, up, down: F.linear(activation(F.linear(x, gate)) * F.linear(x, up), down)


def test_a_checkpointed_gate_fuses_again_when_it_is_recomputed():
    check(lambda *x: checkpoint(gated_mlp(F.silu), *x, use_reentrant=False), X, UP, UP, DOWN)
    assert fusions("backward") == {"silu gate": 2, "silu gate gradient": 1, "sum": 1}


@pytest.mark.parametrize(("name", "trains"), [("silu", False), ("gelu_tanh", True)])
def test_a_gate_of_two_weights_fuses(name, trains, graphs):
    check(gated_mlp(ACTIVATIONS[name]), X, UP, UP, DOWN, trains=trains)
    assert fusions("forward") == {f"{name} gate": 2}
    assert calls(graphs[0])["_gated_gemm_saving" if trains else "gated_gemm"] == 1
    assert fusions("backward") == ({f"{name} gate gradient": 1, "sum": 1} if trains else {})


def halved_mlp(halve):
    def block(x, down, *both):
        gate, up = halve(F.linear(x, *both))
        return F.linear(up * F.gelu(gate), down)

    return block


@pytest.mark.parametrize(
    ("halve", "trains"),
    [
        (lambda both: both.chunk(2, -1), False),
        (lambda both: both.split([32, 32], -1)[::-1], True),
        (lambda both: (both[..., :32], both[..., 32:]), False),
    ],
)
@pytest.mark.parametrize("bias", [[], [(64,)]], ids=["bare", "bias"])
def test_a_gate_of_two_halves_fuses(halve, trains, bias):
    check(halved_mlp(halve), X, DOWN, (64, 16), *bias, trains=trains)
    assert fusions("forward") == {"bias + " * len(bias) + "gelu gate": 2}
    assert not fusions("backward")


@pytest.mark.parametrize(("order", "bias", "dynamic"), [(1, [], False), (-1, [(64,)], True)])
def test_a_gate_of_two_chunks_fuses_its_gradient_too(order, bias, dynamic, graphs):
    block = halved_mlp(lambda both: both.chunk(2, -1)[::order])
    arguments = [normal(*shape, scale=0.5).requires_grad_() for shape in (X, DOWN, (64, 16), *bias)]
    torch._dynamo.mark_dynamic(arguments[0], [1] * dynamic)
    assert_as_accurate(compiled(block), block, *arguments)
    assert fusions("forward") == {"gelu gate": 1, "gelu gate gradient": 1}
    forward, backward = map(calls, graphs)
    assert forward["_hidden"] == backward["_recomputing_gate_grad"] == 1
    assert backward["cat"] == 0


def test_chunks_that_are_no_gate_leave_the_layers_as_they_were():
    check(halved_mlp(lambda both: [x.sin() for x in both.chunk(2, -1)]), X, DOWN, (64, 16), (64,))
    assert fusions("forward") == {"bias": 1}


@pytest.mark.parametrize(("trains", "has_up_bias"), [(False, True), (True, True), (True, False)])
def test_a_gate_with_biases_fuses(trains, has_up_bias, graphs):
    def block(x, gate, up, down, gate_bias, *up_bias):
        return F.linear(F.silu(F.linear(x, gate, gate_bias)) * F.linear(x, up, *up_bias), down)

    check(block, X, UP, UP, DOWN, BIAS, *[BIAS] * has_up_bias, trains=trains)
    assert fusions("forward")["bias + silu gate"] == 1 + has_up_bias
    assert calls(graphs[0])["_gated_gemm_saving" if trains else "gated_gemm"] == 1
    assert fusions("backward") == ({"silu gate gradient": 1, "sum": 1} if trains else {})


@pytest.mark.parametrize(
    "gated",
    [
        lambda x, y, w, v: F.silu(x @ w) * (y @ v),
        lambda x, y, w, v: F.silu(gate := x @ w) * (x @ gate),
        lambda x, y, w, v: F.silu(gate := x @ w) * torch.addmm(gate[0], x, v),
        lambda x, y, w, v: F.silu(x @ w) * (x @ v).T,
        lambda x, y, w, v: F.silu((both := x @ w)[:, ::2]) * both[:, 1::2],
    ],
    ids=["two inputs", "dependent", "dependent bias", "transposed", "interleaved"],
)
def test_products_that_are_no_gate_stay_apart(gated):
    check(gated, *4 * [(16, 16)], trains=False)
    assert not any("gate" in name for name in fusions("forward"))


def test_a_residual_fuses_where_it_saves_a_kernel():
    check(lambda x, *weights: x + mlp(F.gelu)(x, *weights), X, UP, BIAS, DOWN)
    assert fusions("forward") == {"bias + gelu": 1, "residual": 1}
    assert fusions("backward") == {"gelu gradient + bias gradient": 1, "residual": 1}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: F.layer_norm(x + x @ w, (16,)), "Inductor adds it in a later kernel"),
        (lambda x, w: x.float() + x @ w, "the addition has another dtype"),
        (lambda x, w: x.sin() + x @ w, "the addend would have to be written out"),
    ],
)
def test_a_residual_that_would_not_pay_is_left(function, reason):
    check(function, X, (16, 16), trains=False)
    assert not fusions("forward")
    assert f"residual: {reason}" in reasons()


def test_a_fusion_can_be_skipped():
    skipping = {**REPLACE_ALL, "cutlass.skip_fusions": ["gradient"]}
    check(mlp(F.silu), X, UP, BIAS, DOWN, options=skipping)
    assert fusions("forward") == {"bias + silu": 1}
    assert not fusions("backward")


def test_every_kind_of_product_is_replaced_exactly(graphs):
    def products(a, b, c, narrow):
        return (
            a[0] @ b[0],
            a @ b,
            torch.addmm(c[0, 0], a[0], b[0], alpha=2),
            torch.addmm(c[0, :1], a[0], b[0]),
            torch.addmm(c[0, 0], a[0], b[0], beta=-2),
            torch.addmm(c[0] / 0, a[0], b[0], beta=0),
            torch.baddbmm(c, a, b, alpha=3, beta=2),
            torch.baddbmm(c[..., :1], a, b),
            torch._int_mm(narrow, narrow.T),
        )

    arguments = integers(3, 8, 16), integers(3, 16, 8), integers(3, 8, 8)
    narrow = integers(32, 16, dtype=torch.int8)
    actual = compiled(products)(*arguments, narrow)
    exact = products(*(x.double() for x in arguments), narrow)
    torch.testing.assert_close(actual, exact, rtol=0, atol=0, check_dtype=False)
    assert len(compile_report().replaced) == calls(graphs[0])["gemm"] == len(exact)


def test_an_integer_mm_is_left():
    x = integers(8, 8, dtype=torch.int8)
    torch.testing.assert_close(compiled(lambda x: x @ x)(x), x @ x)
    (outcome,) = compile_report().left
    assert outcome.why_left == "no kernel takes torch.int8 and torch.int8 to torch.int8"


def test_sizes_that_vary_need_one_pair_of_graphs(graphs):
    def block(x, up, bias, down, gate):
        return gated_mlp(F.silu)(x + mlp(F.gelu)(x, up, bias, down), gate, up, down)

    ours = compiled(block, dynamic=True)
    weights = [normal(*shape, scale=0.3).requires_grad_() for shape in (UP, BIAS, DOWN, UP)]
    for batch, length in [(2, 5), (3, 17), (4, 8), (7, 64)]:
        assert_as_accurate(ours, block, normal(batch, length, 16).requires_grad_(), *weights)
    forward, backward = map(calls, graphs)
    assert forward["_gated_gemm_saving"] == backward["_gate_grad"] == 1
    assert forward["_gemm_saving"] == backward["_activation_bias_grad"] == 1


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_rows_that_depend_on_the_data():
    check(
        lambda x, *rest: mlp(F.silu)(x[x[:, 0] > 0], *rest), (16, 16), UP, BIAS, DOWN, trains=False
    )
    assert fusions("forward") == {"bias + silu": 1}
