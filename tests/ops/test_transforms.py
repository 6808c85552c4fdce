"""Every op under `torch.func` and autocast, against PyTorch's own ops in FP64."""

from itertools import product

import pytest
import torch
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

from tests.support.cases import HALF_DTYPES, Calls, assert_exact, integers, normal, wide
from tests.support.every_op import (
    GROUPED,
    QUANTIZED,
    SAMPLES,
    VARIANTS,
    VECTORS,
    WITHOUT_SAMPLES,
    loss_of,
    ops,
)
from torch_cutlass import gemm, gemm_, linear, nn

ALL = [*SAMPLES, *VARIANTS, *VECTORS]


@pytest.fixture(autouse=True)
def vmap_may_not_loop():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


def stacked(sample, in_dims, device, size=3):
    """Inputs with a mapped axis wherever `in_dims` has one."""
    batches = zip(*(sample.inputs(device) for _ in range(size)), strict=True)
    return [
        batch[0] if axis is None else torch.stack(batch, axis)
        for batch, axis in zip(batches, in_dims, strict=True)
    ]


def test_every_op_has_a_sample():
    defined = {name for name in torch._C._dispatch_get_all_op_names() if "cutlass::" in name}
    defined = {name for name in defined if "::_epilogue_" not in name}  # Made as calls need them.
    sampled = {sample.op for sample in (*SAMPLES, *QUANTIZED, *GROUPED)}
    assert defined == {f"cutlass::{name}" for name in sampled | WITHOUT_SAMPLES}


@pytest.mark.parametrize("sample", ALL, ids=str)
def test_vmap_over_any_arguments_adds_no_call(sample, device):
    def calls_and_results(function, inputs):
        with Calls() as calls:
            results = function(*inputs)
        return sum(hasattr(ops, name) for name in calls.names), results

    unmapped_calls, _ = calls_and_results(sample.ours, sample.inputs(device))
    choices = [(None, -(index % 2)) for index in range(len(sample.shapes))]
    for in_dims in list(product(*choices))[1:]:
        inputs = stacked(sample, in_dims, device)
        calls, results = calls_and_results(vmap(sample.ours, in_dims), inputs)
        assert calls == unmapped_calls
        assert_close(results, vmap(sample.theirs, in_dims)(*inputs))


@pytest.mark.parametrize("sample", ALL, ids=str)
def test_nested_vmaps_map_different_arguments(sample):
    count = len(sample.shapes)
    outer, inner = (0, *[None] * (count - 1)), (*[None] * (count - 1), 0)
    batches = (stacked(sample, inner, "cpu") for _ in range(2))
    inputs = [torch.stack(x) if i == 0 else x[0] for i, x in enumerate(zip(*batches, strict=True))]
    assert_close(*(vmap(vmap(f, inner), outer)(*inputs) for f in (sample.ours, sample.theirs)))


def _all_arguments(inputs):
    return tuple(range(len(inputs)))


def _per_sample_gradients(function, inputs):
    first, *rest = inputs
    mapped = vmap(grad(loss_of(function), _all_arguments(inputs)), (0, *[None] * len(rest)))
    return mapped(torch.stack([first, first.cos()]), *rest)


def _backward_through_vmap(function, inputs):
    leaves = [torch.stack([x, x.cos()]).requires_grad_() for x in inputs]
    return torch.autograd.grad(loss_of(vmap(function))(*leaves), leaves)


TRANSFORMS = {
    "grad": lambda f, xs: grad(loss_of(f), _all_arguments(xs))(*xs),
    "jvp": lambda f, xs: jvp(f, tuple(xs), tuple(x.cos() for x in xs)),
    "jacrev": lambda f, xs: jacrev(f, _all_arguments(xs))(*xs),
    "jacfwd": lambda f, xs: jacfwd(f, _all_arguments(xs))(*xs),
    "hessian": lambda f, xs: hessian(loss_of(f), _all_arguments(xs))(*xs),
    "per_sample_gradients": _per_sample_gradients,
    "backward_through_vmap": _backward_through_vmap,
}


@pytest.mark.parametrize("sample", ALL, ids=str)
def test_transforms_match_pytorch(sample, device):
    inputs = sample.inputs(device)
    for name, transform in TRANSFORMS.items():
        actual = transform(sample.ours, inputs)
        torch._C._functorch._set_vmap_fallback_enabled(True)  # Some of PyTorch's own ops loop.
        assert_close(actual, transform(sample.theirs, inputs), msg=lambda text, n=name: n + text)
        torch._C._functorch._set_vmap_fallback_enabled(False)


@pytest.mark.parametrize("module_type", [nn.Linear, nn.MLP, nn.GatedMLP])
def test_per_sample_gradients_of_a_module(module_type, device):
    module = module_type(4, 6, device=device, dtype=torch.float64)
    parameters, xs = dict(module.named_parameters()), normal(3, 4, dtype=torch.float64).to(device)

    def loss(parameters, x):
        return functional_call(module, parameters, x).sin().sum()

    gradients = vmap(grad(loss), (None, 0))(parameters, xs)
    for index, x in enumerate(xs):
        expected = torch.autograd.grad(module(x).sin().sum(), list(module.parameters()))
        assert_close([each[index] for each in gradients.values()], expected)


def test_batched_gradients_in_plain_autograd():
    torch._C._functorch._set_vmap_fallback_enabled(True)
    for sample in SAMPLES:
        inputs = tuple(sample.inputs())
        assert_close(
            *(
                torch.autograd.functional.jacobian(function, inputs, vectorize=True)
                for function in (sample.ours, sample.theirs)
            )
        )


@pytest.mark.parametrize("in_dims", [(0, 0, None), (1, None, 0), (2, None, None)], ids=str)
def test_vmap_writes_in_place(in_dims, device):
    out, a, b = (
        integers(*((8, 8) if axis is None else (8, 8, 8)), device=device) for axis in in_dims
    )
    expected = vmap(lambda out, a, b: 2 * out + a @ b, in_dims, in_dims[0])(*map(wide, (out, a, b)))
    vmap(gemm_, in_dims)(out, a, b, beta=2)
    assert_exact(out, expected)


def test_vmap_adds_a_mapped_integer_bias(device):
    a, b = (integers(8, 8, dtype=torch.int8, device=device) for _ in range(2))
    biases, c = (integers(rows, 8, dtype=torch.int32, device=device) for rows in (3, 8))
    out = vmap(lambda bias: gemm(a, b, bias, c, beta=2))(biases)
    assert_exact(out, wide(a) @ wide(b) + 2 * wide(c) + wide(biases)[:, None])


def test_errors_under_vmap_speak_of_one_sample():
    x = torch.ones(3, 4, 4)
    with pytest.raises(RuntimeError, match=r"gemm_: vmap maps a but not out.*map out too"):
        vmap(gemm_, (None, 0, None))(torch.ones(4, 4), x, x[0])
    with pytest.raises(RuntimeError, match=r"linear: x has shape \(4, 4\) and weight has shape"):
        vmap(linear, (0, None))(x, torch.ones(4, 5))
    with pytest.raises(RuntimeError, match="gemm: a has no axes"):
        vmap(gemm, (0, None))(torch.ones(4), x[0])


def test_vmap_compiles_to_one_graph():
    x, weights = integers(3, 5, 8), integers(3, 6, 8)
    compiled = torch.compile(vmap(linear), backend="aot_eager", fullgraph=True, dynamic=True)
    assert_exact(compiled(x, weights), wide(x) @ wide(weights).mT)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("sample", [x for x in SAMPLES if x.op != "_realign"], ids=str)
def test_autocast_is_a_cast_of_the_arguments(sample, dtype, device):
    first, *rest = sample.inputs(device, torch.float32)
    inputs = [first.to(dtype), *(torch.nn.Parameter(x) for x in rest)]
    in_dims = (0, *[None] * len(rest))

    def run(first, *others):
        with torch.no_grad():
            inference = sample.ours(first, *others)
        training = sample.ours(first, *others), vmap(sample.ours, in_dims)(first[None], *others)
        return inference, *training

    with torch.autocast(device, dtype):
        actual = run(*inputs)
    expected = run(*sample.cast(inputs, dtype))
    assert_close(actual, expected, rtol=0, atol=0)
    gradients = (torch.autograd.grad(x[1][0].sum(), inputs[1]) for x in (actual, expected))
    assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.gpu
def test_generation_under_autocast_casts_a_weight_once():
    weight = torch.nn.Parameter(integers(24, 24, dtype=torch.float32, device="cuda"))
    x = integers(8, 24, device="cuda")
    for _ in range(2):
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16), Calls() as calls:
            outs = [linear(x, weight) for _ in range(3)]
        assert calls.names.count("_to_copy") == 1
        assert_exact(outs[-1], wide(x) @ wide(weight).T)
        weight.data.neg_()  # The next region must not see the old cast.
    with torch.autocast("cuda", torch.bfloat16):
        with torch.no_grad():
            linear(x, weight)
        linear(x, weight).sum().backward()
    assert_exact(weight.grad, wide(x).sum(0).expand(24, 24))
