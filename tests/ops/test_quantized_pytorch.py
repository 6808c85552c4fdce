"""The quantized ops under autograd, `torch.func`, autocast, checkpointing and `torch.compile`."""

from functools import partial
from itertools import product

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from tests.support.cases import (
    HALF_DTYPES,
    Calls,
    assert_exact,
    integers,
    results_and_gradients,
    wide,
)
from tests.support.every_op import QUANTIZED, ops
from tests.support.quantized_cases import Scaled, Weight, powers_of_two, small
from torch_cutlass import MATMUL_OPS, mixed_gemm, pack_weight, scaled_gemm

WEIGHT = Weight(32, 6, 32, zeros="whole")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def _half_square(function):
    return lambda *xs: function(*xs).square().sum() / 2


def _second_order(function, a, bias):
    a = a.detach().requires_grad_()
    out = function(a, bias)
    seed = torch.ones_like(out, requires_grad=True)
    (first,) = torch.autograd.grad(out, a, seed, create_graph=True)
    return torch.autograd.grad(first, seed, a.detach())


# Each rounds at most once, so that it can be exact.
TRANSFORMS = {
    "grad": lambda f, *xs: grad(lambda *xs: f(*xs).sum(), (0, 1))(*xs),
    "jvp": lambda f, *xs: jvp(f, xs, tuple(x.flip(-1) for x in xs)),
    "jvp of a": lambda f, a, bias: jvp(lambda a: f(a, bias), (a,), (-a,)),
    "jvp of the bias": lambda f, a, bias: jvp(partial(f, a), (bias,), (-bias,)),
    "jacrev": lambda f, *xs: jacrev(f, (0, 1))(*xs),
    "jacfwd": lambda f, *xs: jacfwd(f, (0, 1))(*xs),
    "hessian": lambda f, *xs: hessian(_half_square(f))(*xs),
    "reverse hessian": lambda f, *xs: jacrev(jacrev(_half_square(f)))(*xs),
    "per sample": lambda f, *xs: vmap(grad(lambda *xs: f(*xs).sum()), (0, None))(*xs),
    "second order": _second_order,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_derivatives_of_mixed_gemm_are_those_of_the_product(name, device):
    packed, dense = WEIGHT.make(device)
    inputs = integers(2, 32, device=device), integers(6, device=device)
    actual = TRANSFORMS[name](lambda a, bias: mixed_gemm(a, *packed, bias), *inputs)
    expected = TRANSFORMS[name](lambda a, bias: a @ wide(dense) + bias, *map(wide, inputs))
    for pair in zip(actual, expected, strict=True):
        assert_exact(*pair)


def _constants(device):
    """Each op, its arguments, and the name and position of those that have no gradient."""
    mixed = [integers(2, 32, device=device), *WEIGHT.make(device)[0]]
    scaled = [*Scaled(8, 16, 32).tensors(device), integers(16, device=device)]
    for index, name in ((2, "scales"), (3, "zeros")):
        yield mixed_gemm, mixed, index, name
    for index, name in enumerate(("a", "b", "scale_a", "scale_b", "bias")):
        yield scaled_gemm, scaled, index, name


def _of_one(op, arguments, index):
    return lambda x: op(*arguments[:index], x, *arguments[index + 1 :])


def test_a_missing_derivative_raises_when_it_is_needed(device):
    for op, arguments, index, name in _constants(device):
        function, x = _of_one(op, arguments, index), arguments[index].contiguous()
        refused = partial(pytest.raises, RuntimeError, match=f"{op.__name__}: {name} has no grad")
        out = function(x.detach().requires_grad_())
        assert torch.equal(out, function(x))
        with refused():
            out.sum().backward()
        with refused():
            jvp(function, (x,), (x,))
        with refused():
            jacrev(function)(x)


def test_compiled_code_raises_only_in_the_backward_pass(device):
    for op, arguments, index, name in list(_constants(device))[::6]:
        function, x = _of_one(op, arguments, index), arguments[index]
        out = torch.compile(function, backend="aot_eager", fullgraph=True)(x.requires_grad_())
        assert torch.equal(out, function(x))
        with pytest.raises(RuntimeError, match=f"{op.__name__}: {name} has no gradient"):
            out.sum().backward()


@pytest.mark.parametrize("sample", QUANTIZED, ids=str)
def test_vmap_gives_each_sample_its_result(sample, device):
    samples = [sample.inputs(device) for _ in range(2)]
    count = len(samples[0])
    for mapped in [*({index} for index in range(count)), set(range(count))]:
        calls = [[xs[i] if i in mapped else samples[0][i] for i in range(count)] for xs in samples]
        stacked = [
            torch.stack(xs, -1) if i in mapped else xs[0]
            for i, xs in enumerate(zip(*calls, strict=True))
        ]
        in_dims = tuple(-1 if i in mapped else None for i in range(count))
        with Calls() as seen:
            (out,) = vmap(sample.ours, in_dims)(*stacked)
        assert_exact(out, torch.stack([sample.theirs(*xs)[0] for xs in calls]))
        is_one_call = mapped == {0} and sample.op != "scaled_gemm"
        assert seen.names.count(sample.op) == (1 if is_one_call else 2)


def test_nested_vmaps_map_different_arguments():
    packed, dense = WEIGHT.make("cpu")
    a, biases = integers(3, 5, 32), integers(2, 6)
    expected = (wide(a) @ dense)[:, None] + wide(biases)[:, None]

    def layer(a, bias):
        return mixed_gemm(a, *packed, bias)

    assert_exact(vmap(vmap(layer, (None, 0)), (0, None))(a, biases), expected)
    assert_exact(vmap(vmap(layer, (0, None)), (None, 0), 1)(a, biases), expected)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_autocast_casts_only_the_wide_operand_and_its_bias(dtype, device):
    packed, dense = Weight(32, 6, 32, torch.float8_e4m3fn, "whole").make(device, torch.float32)
    a, bias = (integers(*shape, dtype=torch.float32, device=device) for shape in ((5, 32), (6,)))
    case = Scaled(8, 6, 32)
    *operands, scale_b = case.tensors(device)
    tensors = *operands, scale_b * (1 + 2**-12)
    with torch.autocast(device, dtype), Calls() as calls:
        mixed = mixed_gemm(a.requires_grad_(), *packed, bias)
        scaled = scaled_gemm(*tensors, bias, out_dtype=torch.float32)
    assert calls.names == ["_to_copy", "_to_copy", "mixed_gemm", "scaled_gemm"]
    assert mixed.dtype == dtype
    assert_exact(mixed, wide(a) @ wide(dense) + wide(bias))
    assert_exact(scaled, case.product(*tensors) + wide(bias))
    assert_exact(torch.autograd.grad(mixed.sum(), a)[0].to(dtype), wide(dense).sum(1).expand(5, 32))


@pytest.mark.parametrize("sample", QUANTIZED, ids=str)
def test_flops_are_pytorchs(sample, device):
    inputs, counts = sample.inputs(device), []
    for function in (sample.ours, sample.theirs):
        with FlopCounterMode(display=False) as counter:
            function(*inputs)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_checkpointing_keeps_the_gradient_and_a_policy_keeps_the_product(device):
    packed, dense = WEIGHT.make(device)
    selective = partial(create_selective_checkpoint_contexts, MATMUL_OPS)
    for options, products in [
        ({"use_reentrant": True}, 3),
        ({"use_reentrant": False}, 3),
        ({"use_reentrant": False, "context_fn": selective}, 2),
    ]:
        a = integers(5, 32, device=device).requires_grad_()
        with FlopCounterMode(display=False) as counter:
            checkpoint(lambda a: mixed_gemm(a, *packed).relu(), a, **options).sum().backward()
        assert_exact(a.grad, (wide(a) @ wide(dense) > 0).double() @ wide(dense).T)
        assert counter.get_total_flops() == products * 2 * 5 * 32 * 6


@pytest.mark.parametrize("sample", QUANTIZED, ids=str)
def test_opcheck(sample, device):
    first, *others = sample.inputs(device)
    first.requires_grad_(sample.op != "scaled_gemm")
    # The test of the schema compares tensors by arithmetic that FP8 lacks.
    has_fp8 = any(x.itemsize == 1 and x.is_floating_point() for x in (first, *others))
    tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    tests += [] if has_fp8 else ["test_schema"]
    op = getattr(ops, sample.op).default
    outcome = torch.library.opcheck(op, (first, *others), sample.keywords, test_utils=tests)
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize("recipes", list(product(["tensor", "block"], ["row", "block"])), ids=str)
def test_one_graph_of_scaled_gemm_serves_every_m(recipes, device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(scaled_gemm, backend=counter, fullgraph=True, dynamic=True)
    for m in (8, 17, 3, 512):
        case = Scaled(m, 200, 300, recipes)
        tensors = case.tensors(device)
        assert_exact(compiled(*tensors), case.product(*tensors))
    assert counter.frame_count == 1


def test_one_pair_of_graphs_of_mixed_gemm_serves_every_m(device):
    packed, dense = Weight(192, 41, 64).make(device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda a: mixed_gemm(a, *packed), backend=counter, fullgraph=True, dynamic=True
    )
    for m in (8, 17, 512):
        a = integers(m, 192, device=device)
        expected = results_and_gradients(lambda a: a @ wide(dense), [wide(a)])
        for pair in zip(results_and_gradients(compiled, [a]), expected, strict=True):
            assert_exact(*pair)
    assert counter.frame_count == 1


def test_m_may_depend_on_the_data():
    def chosen_rows(a, b, scale_a, scale_b, mask):
        rows = mask.nonzero()[:, 0]
        return scaled_gemm(a.view(torch.int8)[rows].view(a.dtype), b, scale_a[rows], scale_b)

    case, mask = Scaled(9, 200, 300, ("block", "block")), torch.arange(9) % 2 == 0
    tensors = case.tensors("cpu")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        out = torch.compile(chosen_rows, backend="aot_eager", fullgraph=True)(*tensors, mask)
    assert_exact(out, case.product(*tensors)[mask])


def test_packing_compiles(device):
    q = small(64, 7, dtype=torch.uint8, device=device, low=0, high=15)
    scales = powers_of_two(2, 7, dtype=torch.bfloat16, device=device)
    compiled = torch.compile(pack_weight, backend="aot_eager", fullgraph=True)
    for zeros in (None, q[:2]):
        actual, expected = (f(q, scales, zeros) for f in (compiled, pack_weight))
        assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
