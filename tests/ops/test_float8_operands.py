"""What the operands of FP8 training promise. tests/support/operand_kernels.py tests the kernels."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.cases import Calls
from tests.support.operand_kernels import (
    BOTH,
    assert_nearest,
    assert_quantizes,
    every_recipe,
    exact_gate,
)
from tests.support.plan_calls import Call
from tests.support.quantized_kernels import bits, uneven
from torch_cutlass import explain
from torch_cutlass.ops.float8.operands import (
    GROUPS,
    STRAIGHT,
    TRANSPOSED,
    WIDE,
    of_hidden,
    of_pre_gradient,
    of_tokens,
    of_weights,
)
from torch_cutlass.planner.gpus import GPUS
from torch_cutlass.planner.plan import PlanError

BF16 = torch.bfloat16
GATE = "silu", "gate_first"


def pairs(forms):
    return [*forms.straight, *forms.transposed]


def every_operand(grad, pre, weight, recipe):
    of_pre, hidden_t = of_pre_gradient(grad, pre, *GATE, recipe, BOTH, True)
    others = of_tokens(grad, recipe, BOTH), of_hidden(pre, *GATE, recipe, BOTH), of_pre
    stack = of_weights([weight, weight], recipe, BOTH)
    return [x for forms in (*others, stack) for x in pairs(forms)] + [*hidden_t]


@every_recipe
@pytest.mark.parametrize("n", [128, 75])
def test_each_gives_what_quantize_would(device, recipe, n):
    grad, pre = uneven(131, n, BF16), torch.randn(131, 2 * n).to(BF16)
    of_hidden_values, of_gradient = exact_gate(grad, pre, *GATE)
    grad, pre, (block, weight_block) = grad.to(device), pre.to(device), GROUPS[recipe]
    assert_quantizes(pairs(of_tokens(grad, recipe, BOTH)), grad, block, BOTH)
    stack = of_weights(grad.split([100, 1, 30]), recipe, BOTH + WIDE)
    assert_quantizes(pairs(stack), grad, weight_block, BOTH)
    assert torch.equal(stack.wide, grad)

    hidden = of_hidden(pre, *GATE, recipe, BOTH + WIDE)
    gradient, hidden_t = of_pre_gradient(grad, pre, *GATE, recipe, BOTH + WIDE, True)
    for forms, exact in ((hidden, of_hidden_values), (gradient, of_gradient)):
        assert_nearest(forms.wide, *exact)
        assert_quantizes(pairs(forms), forms.wide, block, BOTH)
    assert_quantizes([*hidden.straight, *hidden_t], hidden.wide, block, BOTH)


@pytest.mark.parametrize("wanted", range(1, 2 * WIDE))
def test_each_is_one_call_and_gives_only_what_is_wanted(wanted):
    grad, pre = torch.ones(3, 4, requires_grad=True), torch.ones(3, 8, requires_grad=True)
    with Calls() as calls:
        gradient, hidden_t = of_pre_gradient(grad, pre, *GATE, "row", wanted, False)
        results = [gradient, of_hidden(pre, *GATE, "row", wanted)]
        results += of_tokens(grad, "row", wanted), of_weights([grad], "row", wanted)
    assert len(calls.names) == (2 if wanted == WIDE else 4)
    assert hidden_t is None
    for forms in results:
        assert [x is not None for x in forms] == [
            bool(wanted & x) for x in (STRAIGHT, TRANSPOSED, WIDE)
        ]
        assert not any(x.requires_grad for pair in forms[:2] for x in pair or ())


@every_recipe
@pytest.mark.parametrize("tokens", [1, 77, 256, 1001])
def test_scaled_gemm_copies_none_of_them(recipe, tokens):
    x, grad, weight = (
        torch.empty(shape, dtype=BF16, device="meta")
        for shape in ((tokens, 200), (tokens, 328), (328, 200))
    )
    x, grad = (of_tokens(each, recipe, BOTH) for each in (x, grad))
    weight = of_weights([weight], recipe, BOTH)
    products = (x[0], weight[0]), (grad[0], weight[1]), (grad[1], x[1])
    for (a, scale_a), (b, scale_b) in products:
        assert explain("scaled_gemm", a, b.T, scale_a, scale_b.T, gpu="H100").copies == ()


@every_recipe
def test_a_traced_graph_holds_for_any_number_of_tokens(recipe):
    def inputs(tokens):
        return uneven(tokens, 40, BF16), uneven(tokens, 80, BF16), uneven(24, 40, BF16)

    graph = make_fx(lambda *x: every_operand(*x, recipe), tracing_mode="symbolic")(*inputs(200))
    placeholders = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    for tokens in (256, 129, 1001):
        given = inputs(tokens)
        assert graph.shape_env.evaluate_guards_for_args(placeholders, given)
        for traced, eager in zip(graph(*given), every_operand(*given, recipe), strict=True):
            assert torch.equal(bits(traced), bits(eager))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: of_tokens(x, "tensor", 1), "recipe is 'tensor', but must be 'row' or 'block'"),
        (lambda x: of_tokens(x, "row", 9), "wanted is 9"),
        (lambda x: of_tokens(x[None], "row", 1), r"x has shape \(1, 4, 6\), but must be a matrix"),
        (lambda x: of_tokens(x.double(), "row", 1), "x is torch.float64"),
        (lambda x: of_weights([x, x.half()], "row", 1), "cast them to one dtype"),
        (lambda x: of_weights([x, x, x.T], "row", 1), "third has shape .* columns of the first"),
        (lambda x: of_hidden(x, "mish", None, "row", 1), "activation is 'mish'"),
        (lambda x: of_hidden(x, "silu", "both", "row", 1), "halves is 'both'"),
        (lambda x: of_hidden(x[:, :5], *GATE, "row", 1), "5 columns, but halves needs an even"),
        (lambda x: of_pre_gradient(x, x, *GATE, "row", 1, True), r"grad has shape .* \(4, 3\)"),
    ],
)
def test_bad_arguments_are_named(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(4, 6, device=device))


def test_a_gpu_without_fp8_products_is_refused():
    call = Call("_quantize_tokens", {"x": torch.ones(4, 6), "recipe": "row", "wanted": STRAIGHT})
    with pytest.raises(PlanError, match=r"needs Hopper or SM100, and the .*A100.* is sm_80"):
        call.plan(gpu=GPUS["A100"])
