"""A gradient that fp16 cannot hold, on its way to fp16 operands whose own gradients it can."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from tests.support.cases import integers, wide
from tests.support.emulator import steps as emulator
from tests.support.emulator.blas3 import STEPS
from tests.support.emulator.gpu import EmulatedGpu
from tests.support.reference import grouped_gemm as looped
from torch_cutlass import compress_2to4, gemm, grouped_gemm, sparse_gemm, symm, syr2k, syrk
from torch_cutlass.catalog.manifest import Manifest

F16, F32 = torch.float16, torch.float32
# The sizes of the gradient and of the operands.
RANGES = {"large": (2.0**20, 2.0**-14), "small": (2.0**-28, 2.0**14)}


@pytest.fixture(
    name="place", params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def place_fixture(request, monkeypatch):
    monkeypatch.setattr(emulator, "OTHER_STEPS", STEPS)
    is_emulated = request.param == "emulated"
    with EmulatedGpu(monkeypatch, Manifest([90])) if is_emulated else nullcontext():
        yield "cpu" if is_emulated else request.param


def gradients(function, tensors, grad):
    leaves = [x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(function(*leaves), leaves, grad)


def assert_gradients(ours, theirs, tensors, grad):
    expected = gradients(theirs, map(wide, tensors), wide(grad))
    for actual, exact in zip(gradients(ours, tensors, grad), expected, strict=True):
        assert exact.to(actual.dtype).isfinite().all()
        assert exact.to(actual.dtype).any()
        assert torch.equal(actual.cpu(), exact.to(actual.dtype))


def drawn(size, device, *shapes, dtype=F16):
    return [integers(*shape, dtype=dtype, device=device) * size for shape in shapes]


@pytest.mark.parametrize("sizes", RANGES)
@pytest.mark.parametrize(
    "shapes", [((9, 24), (24, 16)), ((2, 9, 24), (24, 16)), ((24,), (2, 24, 5)), ((9, 24), (24,))]
)
def test_gemm(place, sizes, shapes):
    of_grad, of_operands = RANGES[sizes]
    a, b = drawn(of_operands, place, *shapes)
    b = b.mT.contiguous().mT if a.dim() == 3 else b
    (grad,) = drawn(of_grad, place, (wide(a) @ wide(b)).shape, dtype=F32)
    assert_gradients(partial(gemm, out_dtype=F32), torch.matmul, [a, b], grad)


@pytest.mark.parametrize("power", [-40, 40])
def test_alpha_and_an_activation(place, power):
    ours = partial(gemm, alpha=2.0**power, activation="relu", out_dtype=F32)
    (grad,) = drawn(2.0**-power, place, (8, 8), dtype=F32)
    tensors = drawn(1, place, (8, 8), (8, 8))
    assert_gradients(ours, lambda a, b: (2.0**power * a @ b).relu(), tensors, grad)


def test_a_row_keeps_its_gradient_beside_a_far_larger_one(device):
    (b,), (grad,) = drawn(1, device, (8, 8)), drawn(2.0**-20, device, (5, 8), dtype=F32)
    grad[0], grad[1], grad[2], grad[3] = 1e38, torch.inf, torch.nan, 0
    (actual,) = gradients(lambda a: gemm(a, b, out_dtype=F32), drawn(1, device, (5, 8)), grad)
    assert torch.equal(wide(actual[3:]), wide(grad[3:]) @ wide(b).T)
    assert not actual[1:3].isfinite().any()


GROUPED = {
    "m": ((24, 16), (3, 16, 8)),
    "n": ((3, 8, 16), (16, 24)),
    "k": ((8, 24), (24, 16)),
    "batches": ((3, 8, 16), (3, 16, 8)),
}


@pytest.mark.parametrize("sizes", RANGES)
@pytest.mark.parametrize("form", GROUPED)
def test_grouped_gemm(place, sizes, form):
    of_grad, of_operands = RANGES[sizes]
    ends = None if form == "batches" else torch.tensor([7, 7, 20], dtype=torch.int32)
    offs = None if ends is None else ends.to(place)
    tensors = drawn(of_operands, place, *GROUPED[form])
    tensors += drawn(1, place, (3, 8), dtype=F32) if form == "m" else []
    (grad,) = drawn(of_grad, place, looped(*map(wide, tensors[:2]), ends).shape, dtype=F32)
    if form == "m":
        grad[20:] = 1e30
    assert_gradients(
        lambda a, b, *bias: grouped_gemm(a, b, offs, *bias, out_dtype=F32),
        lambda a, b, *bias: looped(a, b, ends, *bias),
        tensors,
        grad,
    )


@pytest.mark.parametrize(
    "backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("op", ["gemm", "grouped_gemm"])
def test_every_bit_of_fp16_counts_under_autocast_and_compiled(op, backend):
    device = "cuda" if backend == "inductor" else "cpu"
    a, b = (
        torch.randn(shape, device=device).mul(2**-12).half() for shape in [(32, 16), (1, 16, 8)]
    )
    grad = torch.randn(32, 8, device=device) * 2**20
    offs = torch.tensor([32], dtype=torch.int32, device=device)

    def ours(a, b):
        if op == "gemm":
            return gemm(a, b[0], out_dtype=F32)
        return grouped_gemm(a, b, offs, out_dtype=F32)

    torch.compiler.reset()
    function = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    expected = gradients(lambda a, b: a @ b[0], [wide(a), wide(b)], wide(grad))
    with torch.autocast(device, F16):
        results = [*gradients(function, [a, b], grad), *torch.func.vjp(ours, a, b)[1](grad)]
    for actual, exact in zip(results, 2 * expected, strict=True):
        assert (wide(actual) - exact).norm() < 2**-11 * exact.norm()


@pytest.mark.parametrize("sizes", RANGES)
def test_sparse_gemm(sizes):
    of_grad, of_operands = RANGES[sizes]
    a, b = drawn(of_operands, "cpu", (8, 16), (16, 8))
    a[:, ::2] = 0
    ours = partial(sparse_gemm, *compress_2to4(a), out_dtype=F32)
    assert_gradients(ours, wide(a).matmul, [b], *drawn(of_grad, "cpu", (8, 8), dtype=F32))


def test_blas3_adds_a_gradient_to_its_transpose_in_fp32(place):
    a, b = drawn(2.0**-6, place, (8, 8), (8, 8))
    grad = torch.full((8, 8), 2.0**15, dtype=F16, device=place)
    assert_gradients(syrk, lambda a: a @ a.T, [a], grad)
    assert_gradients(partial(syr2k, alpha=0.5), lambda a, b: (a @ b.T + b @ a.T) / 2, [a, b], grad)
    eye = torch.eye(8, dtype=F16, device=place)
    assert_gradients(lambda a: symm(a, eye), torch.tril, [a], grad * eye)


def test_second_derivatives():
    a, b, direction = drawn(2.0**-6, "cpu", (8, 8), (8, 8), (8, 8))
    (grad,) = drawn(2.0**17, "cpu", (8, 8), dtype=F32)
    leaves = [x.requires_grad_() for x in (a, b, grad)]
    (first,) = torch.autograd.grad(gemm(a, b, out_dtype=F32), a, grad, create_graph=True)
    of_b, of_grad = torch.autograd.grad(first, leaves[1:], direction)
    assert torch.equal(wide(of_b), wide(direction).T @ wide(grad))
    assert torch.equal(wide(of_grad), wide(direction) @ wide(b))


def test_an_fp16_addend_is_scaled_in_fp32():
    a, c = torch.zeros(8, 8, dtype=F16), torch.full((8, 8), 1024, dtype=F16)
    ours = partial(gemm, a, a, beta=1024, out_dtype=F32)
    assert torch.func.jvp(lambda c: ours(c=c), (c,), (c,))[1].eq(2**20).all()
    assert torch.func.vmap(lambda bias: ours(bias, c))(c).eq(2**20 + 1024).all()
