"""`nn.Experts` in FP8, against FP64 and against the same recipe in PyTorch's ops."""

import pickle
from copy import deepcopy
from itertools import product

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.cases import Calls, normal
from tests.support.compiling import compiled, interpreted
from tests.support.emulator.gpu import EmulatedGpu
from tests.support.experts_cases import as_function, errors_in_float8, layer, routed, step
from tests.support.plan_cases import SHIPPED
from torch_cutlass import conversion_report, convert, options, reuse_fp8_weights
from torch_cutlass.catalog.epilogues.activations import FORMULAS
from torch_cutlass.runtime import policy
from torch_cutlass.runtime.settings import forget_plans

WIDTH, INNER = 208, 128
pytestmark = pytest.mark.parametrize("precision", ["fp8", "fp8_block"])


def build(precision, device="cpu", dtype=torch.bfloat16, inner=INNER, activation="silu"):
    module = convert(layer(4, WIDTH, inner, activation, dtype, device), precision)
    assert conversion_report(module).names("fp8") == [""]
    return module


def batch(module, count=40):
    tokens, ids, weights = routed(module, count)
    return tokens, ids, weights, normal(*tokens.shape, dtype=tokens.dtype, device=tokens.device)


@pytest.fixture
def one_arithmetic():
    """For calls whose products differ in size or type, and so might take other kernels."""
    with options(batch_invariant=True):
        yield


def assert_same_bits(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def assert_follows_recipe(module, *inputs):
    errors = errors_in_float8(module, *inputs)
    # Too small an error would mean that a product was not in FP8.
    assert [pair for pair in errors if not 0.7 * pair[1] <= pair[0] <= 1.3 * pair[1]] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_it_errs_as_its_recipe_does(precision, dtype, device):
    """One expert gets no token, another several blocks, and some choices are dropped."""
    module = build(precision, device, dtype, inner=256 if precision == "fp8_block" else 144)
    tokens, ids, weights, grad = batch(module, 250)
    ids[ids == 1], ids[::7, 0] = 2, -1
    assert_follows_recipe(module, tokens, ids, weights, grad)
    _, _, grad_weights, *grads = step(module, tokens, ids, weights, grad)
    assert not any(x.any() for x in (grad_weights[::7, 0], grads[0][1], grads[1][1]))


@pytest.mark.parametrize("activation", [name for name in FORMULAS if name != "silu"])
def test_each_activation(precision, activation, device):
    module = build(precision, device, activation=activation)
    assert_follows_recipe(module, *batch(module, 100))


def test_a_gate_that_is_far_below_zero_spoils_no_other(precision, device):
    """Its hidden value is 0, so no operand of the recipe has an outlier."""
    module = build(precision, device)
    tokens, ids, weights, grad = batch(module, 100)
    tokens[:, 0], module.gate_up_proj.data[:, 5, 0] = 1, -100
    assert_follows_recipe(module, tokens, ids, weights, grad)


def test_no_scale_spans_two_groups(precision, device):
    """Beside tokens a million times as large, the others would all round to zero."""
    module = build(precision, device)
    tokens, _, weights, grad = batch(module, 30)
    ids = (torch.arange(30, device=device) % 2)[:, None]
    before = step(module, tokens, ids, weights[:, :1], grad)
    tokens[::2] *= 1e6
    grad[::2] *= 1e6
    after = step(module, tokens, ids, weights[:, :1], grad)
    assert_same_bits([x[1] for x in after[3:]], [x[1] for x in before[3:]])


def test_rows_of_zeros_stay_zeros(precision, device):
    module = build(precision, device)
    tokens, ids, weights, grad = batch(module)
    tokens[3], grad[5] = 0, 0
    out, grad_tokens, grad_weights, *grads = step(module, tokens, ids, weights, grad)
    assert not any(x.any() for x in (out[3], grad_tokens[5], grad_weights[3], grad_weights[5]))
    assert all(x.isfinite().all() for x in (out, grad_tokens, *grads))
    assert not any(x.any() for x in step(module, 0 * tokens, ids, weights, 0 * grad))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("place", range(5))
def test_what_is_not_finite_reaches_the_result_and_the_gradients(precision, place, bad, device):
    module = build(precision, device)
    tokens, ids, weights, grad = batch(module)
    ids[0] = torch.tensor([0, 1])
    (tokens, weights, *module.parameters(), grad)[place].detach().view(-1)[0] = bad
    out, grad_tokens, _, grad_gate_up, grad_down = step(module, tokens, ids, weights, grad)
    spoiled = [not x[0].isfinite().all() for x in (out, grad_tokens, grad_gate_up, grad_down)]
    assert spoiled == [place != 4, True, True, place != 3]
    assert all(x[2:].isfinite().all() for x in (grad_gate_up, grad_down))


def test_a_dropped_choice_passes_no_nan(precision, device):
    module = build(precision, device)
    tokens, ids, weights, grad = batch(module)
    ids[2], tokens[2], weights[2], grad[2] = 4, torch.nan, torch.nan, torch.nan
    assert all(x.isfinite().all() for x in step(module, tokens, ids, weights, grad))


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.usefixtures("one_arithmetic")
def test_any_number_of_tokens(precision, count, device):
    module = build(precision, device)
    tokens, ids, weights, grad = batch(module, 3)
    ids[count:] = -1
    whole = step(module, tokens, ids, weights, grad)
    few = step(module, *(x[:count] for x in (tokens, ids, weights, grad)))
    assert_close(few, [*(x[:count] for x in whole[:3]), *whole[3:]])


@pytest.mark.usefixtures("one_arithmetic")
def test_any_inputs_may_be_frozen(precision, device):
    module = build(precision, device)
    tokens, ids, weights, grad = batch(module, 10)
    out, *expected = step(module, tokens, ids, weights, grad)
    for needs in product((False, True), repeat=4):
        given = zip((tokens, weights, *module.parameters()), needs, strict=True)
        leaves = [x.detach().requires_grad_(need) for x, need in given]
        assert_same_bits(result := as_function(module, ids)(*leaves), out)
        if any(needs):
            result.backward(grad)
        wanted = [x if need else None for x, need in zip(expected, needs, strict=True)]
        assert_same_bits([x.grad for x in leaves], wanted)


def test_it_saves_the_products_and_a_byte_for_each_weight(precision):
    module = build(precision)
    (tokens, ids, weights, _), saved = batch(module), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        module(tokens.requires_grad_(), ids, weights)
    large = [(x.itemsize, x.numel()) for x in saved if x.numel() >= tokens.numel()]
    expected = [(1, x.numel()) for x in module.parameters()]
    assert large == [(2, tokens.numel()), (2, ids.numel() * 2 * INNER), *expected]


@pytest.mark.usefixtures("one_arithmetic")
def test_fp32_parameters_under_autocast_are_never_cast(precision, device):
    module = build(precision, device, torch.float32)
    tokens, ids, weights, grad = batch(module)
    narrow = deepcopy(module).bfloat16()
    module.load_state_dict(narrow.state_dict())
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        results = step(module, tokens, ids, weights, grad.bfloat16())
        with torch.no_grad():
            assert_same_bits(module(tokens, ids, weights), results[0])
    expected = step(narrow, tokens.bfloat16(), ids, weights, grad.bfloat16())
    assert [x.dtype for x in results] == [torch.bfloat16, *[torch.float32] * 4]
    assert_same_bits([x.to(y.dtype) for x, y in zip(results, expected, strict=True)], expected)
    assert not torch.equal(results[3], results[3].bfloat16().float())


def test_transposed_parameters_get_gradients_in_their_layout(precision, device):
    module = build(precision, device)
    inputs = batch(module)
    expected = step(module, *inputs)
    for parameter in module.parameters():
        parameter.data = parameter.data.mT.contiguous().mT
    results = step(module, *inputs)
    assert_close(results, expected)
    assert all(x.mT.is_contiguous() for x in results[3:])


def test_leading_axes_a_summed_result_and_checkpointing(precision, device):
    module = build(precision, device)
    tokens, ids, weights = routed(module, 2, 9)
    expected = step(module, *(x.flatten(0, 1) for x in (tokens, ids, weights, tokens * 0 + 1)))
    checkpoint(module, tokens, ids, weights, use_reentrant=False).sum().backward()
    assert_same_bits([x.grad for x in module.parameters()], expected[3:])


@pytest.mark.parametrize(("count", "is_invariant"), [(150, False), (1, True)])
def test_its_plans_give_the_references_values(precision, count, is_invariant, monkeypatch):
    module = build(precision)
    tokens, ids, weights, grad = batch(module, count)
    expected = step(module, tokens, ids - 1, weights, grad)
    with EmulatedGpu(monkeypatch, SHIPPED) as gpu, options(batch_invariant=is_invariant):
        results = step(module, tokens, ids - 1, weights, grad)
    assert_close(results, expected)
    products = [plan for plan in gpu.plans if plan.kernel]
    assert ["e4m3" in plan.kernel for plan in products] == [True] * 6
    # Only gathered rows are copied.
    assert {name for plan in products for name in plan.copies} <= {"a", "scale_a"}
    assert sum(bool(plan.copies) for plan in products) == 1 + (precision == "fp8")


def test_the_backend_gives_the_same_bits_from_one_graph(precision):
    module = build(precision)
    with interpreted() as graphs:
        function = compiled(module, dynamic=True)
        for count in (9, 150):
            inputs = batch(module, count)
            assert_same_bits(step(function, *inputs), step(module, *inputs))
    assert len(graphs) == 2  # Forward and backward.


def test_weights_are_reused_only_inside_the_scope(precision):
    module = build(precision)
    inputs = batch(module)
    expected = step(module, *inputs)
    with reuse_fp8_weights():
        step(module, *inputs)
        with Calls() as calls:
            assert_same_bits(step(module, *inputs), expected)
        assert "_quantize_experts" not in calls.names
        with torch.no_grad():
            module.down_proj.mul_(2)
        assert_same_bits(module(*inputs[:3]), 2 * expected[0])


def test_copies_keep_the_recipe_and_the_state_dict_does_not(precision):
    module = build(precision)
    inputs = batch(module)
    for copy in (deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same_bits(step(copy, *inputs), step(module, *inputs))
    assert list(module.state_dict()) == ["gate_up_proj", "down_proj"]


def test_higher_derivatives_and_transforms_raise(precision):
    module = build(precision)
    tokens, ids, weights, _ = batch(module)
    out = module(tokens, ids, weights)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(out.sum(), module.down_proj, create_graph=True)
    with pytest.raises(RuntimeError, match=r"takes no torch\.func transform"):
        torch.func.grad(lambda x: module(x, ids, weights).sum())(tokens)


def test_without_the_kernels_it_stays_in_high_precision_and_says_so(precision, monkeypatch):
    module = build(precision)
    inputs = batch(module)
    plain = layer(4, WIDTH, INNER, dtype=torch.bfloat16)
    plain.load_state_dict(module.state_dict())
    with monkeypatch.context() as patch:
        patch.setattr(policy, "_why_keep", lambda *_, **__: "no kernel is built")
        forget_plans()
        assert_same_bits(step(module, *inputs), step(plain, *inputs))
        (entry,) = conversion_report(module).entries
    forget_plans()
    assert entry[1:] == ("kept", "in high precision, as no kernel is built")
    assert conversion_report(module.double()).names("kept") == [""]
