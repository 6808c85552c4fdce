"""`gemm`, `gemm_` and `linear` on complex tensors."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import torch_cutlass
from tests.ops.test_opinfo import NAMES
from tests.support.cases import run_python, wide
from tests.support.complex_cases import (
    COMPLEX_DTYPES,
    CONJUGATIONS,
    assert_exact,
    gaussian_integers,
    viewed,
)
from torch_cutlass import gated_gemm, gemm, gemm_, linear
from torch_cutlass.runtime.policy import why_keep_pytorch

SCALARS = [(1, 1), (2.0, -3.0), (2 + 1j, -1), (-2, 1 - 2j), (1j, 2j), (2 + 0j, 1 + 0j)]


@pytest.fixture
def make(device):
    if str(device) != "cpu" and not any(s.op == "complex_gemm" for s in torch_cutlass.kernels()):
        pytest.skip("`torch-cutlass build --op complex_gemm` builds the complex kernels")
    return lambda *shape, **keywords: gaussian_integers(*shape, device=device, **keywords)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", COMPLEX_DTYPES)
@pytest.mark.parametrize("bits", CONJUGATIONS)
def test_any_scalars_and_conjugations_are_exact(make, dtype, bits):
    a, b = map(viewed, (make(3, 37, 21, dtype=dtype), make(19, 21, dtype=dtype).T), bits)
    bias, c = make(19, dtype=dtype).conj(), make(37, 1, dtype=dtype).conj()
    for alpha, beta in SCALARS:
        ours = gemm(a, b, bias, c, alpha=alpha, beta=beta)
        assert ours.dtype == dtype
        assert ours.is_contiguous()
        assert_exact(ours, alpha * wide(a) @ wide(b) + beta * wide(c) + wide(bias))
    assert_exact(linear(a, b.T, bias), wide(a) @ wide(b) + wide(bias))


@pytest.mark.parametrize("bits", CONJUGATIONS)
@pytest.mark.parametrize("out_is_conjugate", [False, True])
def test_in_place_through_any_views(make, bits, out_is_conjugate):
    a, b = map(viewed, (make(9, 21), make(21, 13)), bits)
    for alpha, beta in SCALARS:
        for out in (make(9, 13), make(13, 9).T, make(9, 13)._neg_view()):
            view, version = viewed(out, out_is_conjugate), out._version
            exact = alpha * wide(a) @ wide(b) + beta * wide(view)
            assert_exact(gemm_(view, a, b, alpha=alpha, beta=beta), exact)
            assert out._version > version


@pytest.mark.parametrize("dtype", COMPLEX_DTYPES)
def test_awkward_operands_are_copied_with_their_conjugation(make, dtype):
    a, b = make(70, 40, 2, dtype=dtype)[..., 0].conj(), make(1, 50, dtype=dtype).expand(40, 50)
    assert_exact(gemm(a, b.conj()), wide(a) @ wide(b).conj())
    assert_exact(gemm(a[:, :0], b[:0], c=b[0], beta=2), 2 * wide(b[0]).expand(70, 50))
    long = make(5, 3000, dtype=dtype)
    assert_exact(gemm(long, long.mH, c=long[:, :1]), wide(long) @ wide(long).mH + wide(long[:, :1]))


@pytest.mark.parametrize("alpha", [2, 2j])
def test_c_is_not_read_when_beta_is_zero(make, alpha):
    a, b, c = make(4, 5), make(5, 6), make(4, 6) * torch.nan
    assert_exact(gemm(a, b, c=c, alpha=alpha, beta=0), alpha * wide(a) @ wide(b))
    assert_exact(gemm_(c, a, b, alpha=alpha, beta=0), alpha * wide(a) @ wide(b))


def test_conjugated_operands_are_not_copied_in_either_pass(make):
    a, b, grad = make(4, 5).requires_grad_(), make(6, 5).requires_grad_(), make(4, 6)
    with Calls() as calls:
        torch.autograd.grad(gemm(a, b.T), (a, b), grad)
        gemm_(grad, a.detach(), b.detach().mH)
        linear(a.detach().conj(), b.detach())
    assert calls.names.count("_conjugate_gemm") == 3
    assert calls.names.count("_conjugate_gemm_") == 1
    assert not {"clone", "copy_", "conj_physical", "_conj_physical"} & set(calls.names)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: gemm(a.conj(), b, c[0], c, alpha=0.5, beta=2),
        lambda a, b, c: gemm(a, b.conj(), c=c.conj(), alpha=1 + 2j, beta=3j),
        lambda a, b, c: linear(a, b.mH, c[0]),
        lambda a, b, c: gemm(a, b[:, 0], c=c[:, 0]),
    ],
)
def test_derivatives_in_both_modes(make, function):
    shapes = ((2, 3), (3, 2), (2, 2))
    inputs = [make(*shape, dtype=torch.complex128).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_transforms_see_through_conjugation(make):
    def loss(product):
        return lambda a, b: product(a.conj(), b).real.square().sum()

    a, b = make(3, 4, 5), make(5, 2)
    ours, theirs = (
        torch.vmap(torch.func.grad(loss(product), (0, 1)), (0, None))(*operands)
        for product, operands in ((gemm, (a, b)), (torch.matmul, (wide(a), wide(b))))
    )
    for pair in zip(ours, theirs, strict=True):
        assert_exact(*pair)
    with FlopCounterMode(display=False) as counter:
        gemm(a.conj(), b)
    assert counter.get_total_flops() == 2 * 3 * 4 * 5 * 2


def test_a_compiled_graph_has_the_right_gradients(make):
    def function(a, b):
        return gemm(a, b.mH, alpha=2j)

    leaves, grad = [make(4, 5).requires_grad_(), make(6, 5).requires_grad_()], make(4, 6)
    ours = torch.compile(function, backend="aot_eager", fullgraph=True)(*leaves)
    a, b = (wide(x).requires_grad_() for x in leaves)
    exact = 2j * a @ b.mH
    assert_exact(ours, exact)
    gradients = torch.autograd.grad(ours, leaves, grad)
    for pair in zip(gradients, torch.autograd.grad(exact, (a, b), wide(grad)), strict=True):
        assert_exact(*pair)


def test_a_compiled_graph_accumulates_without_a_mutating_op(make):
    graphs = []
    compiled = torch.compile(gemm_, backend=lambda graph, _: graphs.append(graph) or graph)
    out, a, b = make(4, 6), make(4, 5), make(6, 5).mH
    exact = 2j * wide(a) @ wide(b) + wide(out)
    compiled(out, a, b, alpha=2j)
    assert_exact(out, exact)
    assert ["cutlass.gemm_" in graph.code for graph in graphs] == [False]


@pytest.mark.parametrize("dtype", COMPLEX_DTYPES)
def test_the_error_is_at_most_twice_pytorchs(make, device, dtype):
    a, b = (torch.randn(shape, dtype=dtype, device=device) for shape in ((96, 80), (80, 72)))
    # The product of the leading bits is exact, and the rest is too small for its error to count.
    high, other = (wide(x.to(torch.complex64)).mul(1 << 16) for x in (a, b))
    high, other = (torch.complex(x.real.round(), x.imag.round()) / (1 << 16) for x in (high, other))
    rest = (wide(a) - high) @ wide(b) + high @ (wide(b) - other)
    ours, theirs = ((wide(x) - high @ other - rest).norm() for x in (gemm(a, b), a @ b))
    assert ours <= 2 * theirs


def test_bad_arguments_are_named(make):
    z, x = make(3, 3), make(3, 3).real.contiguous()
    for call, message in (
        (lambda: gemm(z, z, activation="relu"), "complex64 operands take none"),
        (lambda: gemm(z.conj(), z, activation="relu"), "complex64 operands take none"),
        (lambda: gated_gemm(z, z, z), "complex64 operands take none"),
        (lambda: gemm(z.conj(), z, out_dtype=torch.complex128), "operands give torch.complex64"),
        (lambda: gemm(z.conj(), x), "cast them to one dtype"),
        (lambda: gemm(z, z, x[0], alpha=1j), "bias is torch.float32"),
        (lambda: linear(z.conj(), z[:, :2]), "cutlass.linear: x has shape"),
        (lambda: gemm(x, x, alpha=1j), "alpha is 1j, but .* must be real"),
        (lambda: gemm_(x.clone(), x, x, beta=1j), "beta is 1j, but .* must be real"),
        (lambda: gemm_(z, z.conj(), z.clone(), alpha=1j), "out overlaps a"),
        (lambda: gemm_(z.clone(), z.clone().requires_grad_().conj(), z), "gradient is required"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()


def test_convert_and_the_backend_leave_complex_products_alone(device):
    for dtype in COMPLEX_DTYPES:
        assert "no faster" in why_keep_pytorch(dtype, torch.device(device), replace_all=True)


def test_opinfo_samples(make, device):
    assert set(run_python("opinfo_complex.py", str(device)).split()) == NAMES
