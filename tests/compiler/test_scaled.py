"""The compile backend on `_scaled_mm`, `_scaled_mm_v2` and scaled `_int_mm`."""

import pytest
import torch
import torch.nn.functional as F
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.utils import get_code
from torch.nn.functional import ScalingType

from tests.support.cases import assert_exact, integers, wide
from tests.support.compiling import REPLACE_ALL, calls, compiled, fusions, interpreted
from tests.support.microscaled_cases import E8M0, FP4
from tests.support.quantized_cases import E4M3, E5M2, Scaled, powers_of_two, small
from torch_cutlass import compile_report
from torch_cutlass.compiler import scaling

BF16, FP32 = torch.bfloat16, torch.float32
RECIPES = [("tensor", "tensor"), ("row", "row"), ("block", "block"), ("block", "group")]
V2_RECIPES = {
    "tensor": ScalingType.TensorWise,
    "row": ScalingType.RowWise,
    "block": ScalingType.BlockWise128x128,
    "group": ScalingType.BlockWise1x128,
}


@pytest.fixture
def graphs():
    with interpreted() as graphs:
        yield graphs


def the_call(graphs):
    (graph,) = graphs
    (call,) = graph.find_nodes(op="call_function", target=torch.ops.cutlass.scaled_gemm.default)
    return call


def scaled_mm_v2(a, b, scale_a, scale_b, recipes, bias=None):
    recipe_a, recipe_b = ([recipe] for recipe in recipes)
    return torch.ops.aten._scaled_mm_v2(
        a, b, [scale_a], recipe_a, [], [scale_b], recipe_b, [], bias, BF16
    )


def in_v2_form(case, scale_a, scale_b):
    """The recipes and the scales. Padding is NaN."""
    recipe_a, recipe_b = case.recipes
    recipes = V2_RECIPES["group" if recipe_a == "block" else recipe_a], V2_RECIPES[recipe_b]
    if recipe_a == "block":
        scale_a = scale_a.T.contiguous().T
    if recipe_b == "block":
        scale_b = F.pad(scale_b.T, (0, -len(scale_b) % 4), value=torch.nan).contiguous().T
    return [x.value for x in recipes], scale_a, scale_b.T if recipe_b == "group" else scale_b


@pytest.mark.parametrize("recipes", RECIPES, ids="-".join)
def test_scaled_mm_is_replaced_in_one_graph_for_every_m(recipes, device, graphs):
    def layer(a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b, scale_a, scale_b, bias, None, BF16, True)

    ours, bias = compiled(layer, dynamic=True), integers(144, device=device)
    for m in (8, 17, 512):
        case = Scaled(m, 144, 272, recipes, (E5M2, E4M3))
        tensors = case.tensors(device)
        assert_exact(ours(*tensors, bias), case.product(*tensors) + wide(bias))
    assert the_call(graphs).kwargs["fast_accum"]
    assert fusions("forward") == {"bias": 1}


@pytest.mark.parametrize("recipes", RECIPES, ids="-".join)
def test_scaled_mm_v2_is_replaced_in_one_graph_for_every_m(recipes, device, graphs):
    ours = compiled(scaled_mm_v2)
    for m in (8, 17, 512):
        case = Scaled(m, 256, 384, recipes)
        a, b, *scales = tensors = case.tensors(device)
        numbers, scale_a, scale_b = in_v2_form(case, *scales)
        for x in (a, scale_a):
            torch._dynamo.maybe_mark_dynamic(x, 0)
        assert_exact(ours(a, b, scale_a, scale_b, numbers), case.product(*tensors))
    assert not the_call(graphs).kwargs["fast_accum"]


def test_a_bias_a_conversion_and_an_activation_fuse_through_reshapes(device, graphs):
    def layer(a, b, scale_a, scale_b, bias):
        out = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=FP32).view(2, -1, 32)
        return F.relu((out + bias).to(BF16))

    case, bias = Scaled(16, 32, 64), integers(32, device=device)
    tensors = case.tensors(device)
    expected = F.relu(case.product(*tensors) + wide(bias)).view(2, 8, 32)
    assert_exact(compiled(layer)(*tensors, bias), expected)
    assert fusions("forward") == {"bias + relu": 1}
    assert the_call(graphs).kwargs["out_dtype"] == BF16
    assert not {"add", "relu", "convert_element_type"} & calls(graphs[0]).keys()


def test_a_product_that_is_used_twice_or_widened_stays_as_it_is(graphs):
    def layer(*tensors):
        out = torch._scaled_mm(*tensors, out_dtype=BF16)
        return F.relu(out), out.float() + 1

    case = Scaled(16, 32, 64)
    tensors = case.tensors("cpu")
    activated, widened = compiled(layer)(*tensors)
    assert_exact(activated, F.relu(case.product(*tensors)))
    assert_exact(widened, case.product(*tensors) + 1)
    assert the_call(graphs).kwargs == {"out_dtype": BF16, "fast_accum": False}
    assert compile_report().outcomes[0].unfused == ("relu: its input is used elsewhere too",)


def _ones(*shape, dtype=FP32):
    return torch.ones(shape).to(dtype)


LEFT = {
    "a result in torch.float8_e4m3fn": lambda a, b: torch._scaled_mm(a, b, _ones(), _ones()),
    "scale_result": lambda a, b: torch._scaled_mm(a, b, _ones(), _ones(), None, _ones(), BF16),
    "float8_e4m3fnuz": lambda a, b: torch._scaled_mm(
        a.view(torch.float8_e4m3fnuz), b, _ones(), _ones(), out_dtype=BF16
    ),
    "MX and NVFP4 kernels": lambda a, b: torch._scaled_mm(
        a, b, *2 * [_ones(2048, dtype=E8M0)], out_dtype=BF16
    ),
    "NVFP4 kernels have never run": lambda a, b: torch._scaled_mm(
        a.view(FP4), b.view(FP4), *2 * [_ones(8192, dtype=E4M3)], out_dtype=BF16
    ),
    "never run on a GPU": lambda a, b: torch.ops.aten._scaled_mm_v2(
        a, b, *2 * [[_ones(2048, dtype=E8M0)], [ScalingType.BlockWise1x32.value], [1]], None, BF16
    ),
    "scale_a has shape (2, 2)": lambda a, b: torch._scaled_mm(
        a, b, _ones(2, 2), _ones(2, 256), out_dtype=BF16
    ),
    "BlockWise128x128, BlockWise1x128": lambda a, b: scaled_mm_v2(
        a, b, _ones(2, 4).T, _ones(2, 256).T, (5, 4)
    ),
}


@pytest.mark.parametrize("reason", LEFT)
def test_other_products_are_left_with_a_reason(reason, graphs, monkeypatch):
    # PyTorch has no CPU kernel for most of them, so the graph is not run.
    monkeypatch.setattr(
        "tests.support.compiling.make_boxed_func", lambda run: make_boxed_func(lambda *_: [0])
    )
    compiled(LEFT[reason])(*Scaled(256, 256, 256).tensors("cpu")[:2])
    (outcome,) = compile_report().outcomes
    assert reason in outcome.why_left
    assert calls(graphs[0]).keys() & {"_scaled_mm", "_scaled_mm_v2"}


def test_the_cpu_keeps_pytorchs_product_by_default(graphs):
    case = Scaled(16, 32, 64, ("tensor", "tensor"))
    tensors = case.tensors("cpu")
    out = compiled(lambda *xs: torch._scaled_mm(*xs, out_dtype=BF16), options={})(*tensors)
    assert_exact(out, case.product(*tensors))
    assert "slow reference" in compile_report().left[0].why_left


# Each takes the int32 product, (M, 1) and (N,) scales and a bias. Then come the fusions.
INTEGER_TAILS = {
    "plain": (lambda c, r, s, bias: (c * r * s + bias).to(BF16), "scale + bias"),
    "outer product": (lambda c, r, s, bias: c.float() * (r * s), "scale"),
    "expanded, in 16 bits": (
        lambda c, r, s, bias: F.relu((c * r.to(BF16).expand(c.shape) * s.to(BF16)) + bias),
        "scale + bias + relu",
    ),
    "batched": (lambda c, r, s, bias: c.view(2, -1, 32) * s * r.view(2, -1, 1) * s[0], "scale"),
    "columns alone": (lambda c, r, s, bias: (c * s).half(), "scale"),
    "scaled after the bias": (lambda c, r, s, bias: (c * r + bias) * s, "scale + bias"),
    "other rows": (lambda c, r, s, bias: c.view(-1, 16) * s[:16], None),
    "rows of a batch": (lambda c, r, s, bias: c.view(2, -1, 32) * r.view(2, -1, 1)[0], None),
    "bias first": (lambda c, r, s, bias: (c + bias) * s, None),
    "elementwise": (lambda c, r, s, bias: c * (r + s), None),
    "FP64": (lambda c, r, s, bias: c.double() * s, None),
    "bare": (lambda c, r, s, bias: c.float(), None),
}


def integer_problem(m, device):
    a, weight = (small(rows, 24, dtype=torch.int8, device=device) for rows in (m, 32))
    scales = (powers_of_two(*shape, device=device) for shape in ((m, 1), (32,)))
    return a, weight.T, *scales, integers(32, device=device)


def assert_integer_tail_is_right(ours, tail, problem):
    a, b, *others = (x.cpu() for x in problem)
    torch.testing.assert_close(
        ours(*problem).cpu(), tail(a.int() @ b.int(), *others), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", INTEGER_TAILS)
def test_the_scaling_of_an_integer_product_fuses(name, graphs):
    tail, fused = INTEGER_TAILS[name]
    ours = compiled(lambda a, b, *others: tail(torch._int_mm(a, b), *others))
    assert_integer_tail_is_right(ours, tail, integer_problem(32, "cpu"))
    assert fusions("forward") == ({fused: 1} if fused else {})
    ops = calls(graphs[0])
    assert (ops["scaled_gemm"], ops["gemm"]) == ((1, 0) if fused else (0, 1))


@pytest.mark.parametrize("name", ["plain", "batched"])
def test_a_scaled_integer_product_needs_one_graph_for_every_m(name, device, graphs):
    tail, fused = INTEGER_TAILS[name]
    ours = compiled(lambda a, b, *others: tail(torch._int_mm(a, b), *others), dynamic=True)
    for m in (18, 40, 512):
        assert_integer_tail_is_right(ours, tail, integer_problem(m, device))
    assert the_call(graphs)
    assert fusions("forward") == {fused: 1}


def test_an_integer_product_stays_gemm_if_asked_or_if_no_kernel_is_built(graphs, monkeypatch):
    tail, _ = INTEGER_TAILS["plain"]
    for options in ({**REPLACE_ALL, "cutlass.skip_fusions": ["scale"]}, REPLACE_ALL):
        ours = compiled(lambda a, b, *others: tail(torch._int_mm(a, b), *others), options)
        assert_integer_tail_is_right(ours, tail, integer_problem(32, "cpu"))
        assert calls(graphs[-1])["gemm"] == 1
        monkeypatch.setattr(scaling, "why_keep_pytorch_scaled", lambda *_, **__: "not built")
    assert compile_report().outcomes[0].unfused == ("scale: not built",)


def _with_a_fresh_weight(a, weight, scale_a, scale_b):
    b = (2 * weight).to(E4M3).T.contiguous().T
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16)


def test_inductor_writes_a_weight_in_the_layout_that_needs_no_copy():
    a, b, *scales = Scaled(24, 48, 64, layouts=4 * ("rows",)).tensors("cpu")
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "force_disable_caches": True}):
        code, *_ = get_code(compiled(_with_a_fresh_weight), a, b.float(), *scales)
    assert "cutlass.scaled_gemm" in code
    assert "(64, 48), (1, 64)" in code


@pytest.mark.gpu
def test_a_weight_that_is_made_inside_the_graph_gives_the_eager_result():
    case = Scaled(24, 48, 64, layouts=4 * ("rows",))
    a, b, *scales = tensors = case.tensors("cuda")
    out = compiled(_with_a_fresh_weight, options={})(a, b.float(), *scales)
    assert_exact(out, 2 * case.product(*tensors))
    assert len(compile_report().replaced) == 1
