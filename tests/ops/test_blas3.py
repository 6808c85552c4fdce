"""syrk, syr2k, symm and trmm: their values on each device, and their place in PyTorch."""

from functools import partial

import muon
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import reference
from tests.support.blas3_cases import (
    BROADCAST,
    DTYPES,
    EDGES,
    STRIDES,
    Case,
    by_definition,
    integers,
    variants,
)
from tests.support.cases import wide
from torch_cutlass.ops import blas3

C128 = torch.complex128
SAMPLES = [
    Case("syrk", {"a": (2, 4, 3), "c": (4,)}, {"alpha": 2.0, "hermitian": True}),
    Case("syr2k", {"a": (4, 3), "b": (2, 4, 3), "c": (4, 4)}, {"beta": 2.0}),
    Case("symm", {"a": (3, 3), "b": (2, 4, 3)}, {"left": False, "hermitian": True}),
    Case("trmm", {"a": (2, 4, 4), "b": (4, 3)}, {"upper": True, "unit_diagonal": True}),
]
each_op = pytest.mark.parametrize("case", SAMPLES, ids=lambda case: case.op)


def function_of(case):
    return partial(getattr(blas3, case.op), **case.keywords)


def check(case, *arguments):
    tensors = case.tensors(*arguments)
    case.check(function_of(case)(**tensors), tensors)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_small_integers_are_exact(dtype, device):
    for case in (*variants(75, 24), *EDGES):
        check(case, dtype, "rows", device)


@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.complex64], ids=str)
def test_batches_broadcast_with_any_strides(dtype, strides, device):
    for case in variants(8, 5, BROADCAST):
        check(case, dtype, strides, device)


@each_op
def test_lazy_views_mean_what_they_show(case, device):
    tensors = case.tensors(C128, "rows", device)
    for view in (torch.conj, torch._neg_view):
        views = {name: view(x) for name, x in tensors.items()}
        case.check(function_of(case)(**views), views)


@pytest.mark.parametrize("beta", [0, 2, 1 - 1j])
def test_the_wrappers_take_complex_scalars(beta, device):
    for op, factors in (("syrk", "a"), ("syr2k", "ab")):
        for alpha in (2j, 3 + 0j):
            shapes = dict.fromkeys(factors, (4, 3)) | {"c": (4, 4)}
            case = Case(op, shapes, {"alpha": alpha, "beta": beta, "hermitian": True})
            check(case, C128, "rows", device)


@pytest.mark.parametrize("dtype", [torch.float64, C128], ids=str)
def test_gradients_and_tangents_are_those_of_the_definitions(dtype, device):
    for case in variants(4, 3, BROADCAST):
        inputs = tuple(integers(shape, dtype, device) for shape in case.shapes.values())

        def derivatives(function, inputs, case=case):
            def call(*tensors):
                return function(**dict(zip(case.shapes, tensors, strict=True)))

            out, pull = torch.func.vjp(call, *inputs)
            tangent = torch.func.jvp(call, inputs, tuple(x.flip(-1) for x in inputs))[1]
            return tangent, *pull(out.flip(-1))

        definition = partial(by_definition, case.op, **case.keywords)
        expected = derivatives(definition, tuple(map(wide, inputs)))
        actual = [x.cpu() for x in derivatives(function_of(case), inputs)]
        torch.testing.assert_close(
            actual, list(expected), rtol=0, atol=0, msg=f"{case}: {{}}".format
        )


@each_op
def test_second_derivatives_and_what_is_not_read(case):
    inputs = [torch.randn(shape, dtype=C128, requires_grad=True) for shape in case.shapes.values()]
    assert torch.autograd.gradgradcheck(function_of(case), inputs, fast_mode=True)
    with_nan = [x.requires_grad_() for x in case.tensors(C128).values()]
    gradients = torch.autograd.grad(function_of(case)(*with_nan).sum().real, with_nan)
    assert all(x.isfinite().all() for x in gradients)


@each_op
def test_vmap_maps_any_argument(case):
    tensors = list(case.tensors(torch.float32).values())
    for index, x in enumerate(tensors):
        samples = [[*tensors[:index], scale * x, *tensors[index + 1 :]] for scale in (1, 2, 3)]
        mapped = [*tensors[:index], torch.stack([x, 2 * x, 3 * x], -1), *tensors[index + 1 :]]
        axes = tuple(-1 if i == index else None for i in range(len(tensors)))
        expected = torch.stack([function_of(case)(*sample) for sample in samples])
        assert torch.equal(torch.vmap(function_of(case), axes)(*mapped), expected)


@each_op
def test_autocast_and_flops(case):
    tensors = case.tensors(torch.float32)
    with torch.autocast("cpu", torch.bfloat16), FlopCounterMode(display=False) as counter:
        result = function_of(case)(**tensors)
    case.check(result, {name: x.bfloat16() for name, x in tensors.items()})
    products = {"syrk": 10 * 3, "syr2k": 2 * 10 * 3, "symm": 9 * 4, "trmm": 10 * 3}
    assert counter.get_total_flops() == 2 * 2 * products[case.op]


class Chain(torch.nn.Module):
    def forward(self, a, b):
        return blas3.trmm(blas3.syr2k(a, b), blas3.symm(blas3.syrk(a), b), upper=True)


def test_compile_and_export_take_any_size_in_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(Chain(), backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in ((5, 3), (9, 4)):
        inputs = [integers(shape, torch.float64).requires_grad_() for _ in "ab"]
        with torch._dynamo.config.patch(error_on_recompile=True):
            outs = compiled(*inputs), Chain()(*inputs)
        ours, eager = ((out, *torch.autograd.grad(out.sum(), inputs)) for out in outs)
        torch.testing.assert_close(ours, eager, rtol=0, atol=0)
    assert torch.equal(torch.export.export(Chain(), tuple(inputs)).module()(*inputs), outs[1])


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("op", "shapes", "keywords", "message"),
    [
        ("syrk", [(3,)], {}, r"a has shape \(3,\), but must have at least two axes"),
        ("syrk", [(3, 2), (2, 2)], {}, r"c has shape \(2, 2\), but must broadcast"),
        ("syrk", [(3, 2)], {"alpha": 1j}, "alpha is 1j .* must be real"),
        ("syr2k", [(3, 2), (2, 3)], {}, r".* one N and one K"),
        ("syr2k", [(2, 3, 2), (3, 3, 2)], {}, ".* each pair of batch sizes"),
        ("symm", [(3, 2), (2, 3)], {}, r"a has shape \(3, 2\), but must be square"),
        ("trmm", [(3, 3), (3, 2)], {"left": False}, r".* with left=False .* \(\.\.\., M, N\)"),
    ],
)
def test_bad_shapes_are_named(op, shapes, keywords, message, where):
    with pytest.raises(RuntimeError, match=rf"cutlass\.{op}: {message}"):
        getattr(blas3, op)(*(torch.ones(shape, device=where) for shape in shapes), **keywords)


def test_bad_types_are_named():
    x = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match=r"a is torch\.int8, but must be torch\.bfloat16 or"):
        blas3.syrk(x.char())
    with pytest.raises(RuntimeError, match=r"b is torch\.float64 and a is torch\.float32"):
        blas3.symm(x, x.double())
    with pytest.raises(RuntimeError, match=r"c is torch\.float64, but must be torch\.float32"):
        blas3.syrk(x, x.double())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_data_is_as_accurate_as_with_pytorch_and_exactly_symmetric(dtype, device):
    for case in variants(72, 64)[::3]:
        tensors = {n: torch.randn(x, dtype=dtype, device=device) for n, x in case.shapes.items()}
        ours, exact = (
            function_of(case)(**tensors),
            reference.exact(case.op, tensors | case.keywords)[0],
        )
        if "c" not in tensors and case.op in ("syrk", "syr2k"):
            assert torch.equal(ours, ours.mH if case.keywords["hermitian"] else ours.mT)
        if dtype in (torch.float64, C128):
            torch.testing.assert_close(ours.cpu(), exact, rtol=1e-12, atol=1e-12)
            continue
        theirs = by_definition(case.op, **tensors, **case.keywords)
        assert (wide(ours) - exact).norm() <= 2 * (wide(theirs) - exact).norm(), case


@pytest.mark.parametrize("shape", [(24, 96), (2, 80, 16)])
def test_muon_brings_each_singular_value_near_one(shape, device):
    gradient = torch.randn(shape, device=device)
    left, values, right = torch.linalg.svd(wide(gradient), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    p, q, r = muon.COEFFICIENTS
    for _ in range(muon.STEPS):
        values = p * values + q * values**3 + r * values**5
    assert 0.6 < values.min() <= values.max() < 1.3
    expected = left * values[..., None, :] @ right
    # Five steps in bf16, each of which can magnify the rounding of those before.
    assert (wide(muon.orthogonalise(gradient)) - expected).norm() < 0.05 * expected.norm()


def test_the_muon_example_reports(capsys):
    muon.main(["--rows", "16", "--columns", "64"])
    words = capsys.readouterr().out.split()
    assert 0.6 < float(words[-3]) <= float(words[-1]) < 1.3
