"""The 2:4-sparse kernels."""

import pytest
import torch

from tests.support.capabilities import built_kernels
from tests.support.quantized_cases import BF16, E4M3, F16
from tests.support.sparse_cases import SparseValues, assert_exact, integers, sparse_integers
from torch_cutlass import options
from torch_cutlass.ops.sparse import compress_2to4, sparse_gemm
from torch_cutlass.testing.operands import pruned

DEVICE = "cuda"


@pytest.fixture(autouse=True)
def _pack():
    if not any(spec.op == "sparse_gemm" for spec in built_kernels()):
        pytest.skip("needs Hopper and the sparse pack: torch-cutlass build --op sparse_gemm")


class TestOnTheGpu(SparseValues):
    device = DEVICE


def operands(m, n, k, dtype=BF16):
    return sparse_integers(dtype, m, k, DEVICE), integers(dtype, n, k, device=DEVICE).T


@pytest.mark.parametrize("dtype", [BF16, F16, E4M3], ids=str)
def test_the_error_is_at_most_twice_pytorchs(dtype):
    a = pruned(torch.randn(1000, 4096, device=DEVICE), 4).to(dtype)
    b = torch.randn(520, 4096, device=DEVICE).to(dtype).T
    ours = sparse_gemm(*compress_2to4(a), b)
    exact, theirs = a.double() @ b.double(), a.to(ours.dtype) @ b.to(ours.dtype)
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize("sm_margin", [0, 37])
@pytest.mark.parametrize("sizes", [(7168, 4096, 128), (1500, 12288, 64), (16384, 520, 64)], ids=str)
def test_every_order_reaches_every_tile(sizes, sm_margin):
    a, b = operands(*sizes)
    with options(sm_margin=sm_margin):
        assert_exact(sparse_gemm(*compress_2to4(a), b), a, b)


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_a_column_does_not_depend_on_the_others(dtype):
    compressed = compress_2to4(pruned(torch.randn(2048, 1024, device=DEVICE), 4).to(dtype))
    b = torch.randn(4096, 1024, device=DEVICE).to(dtype).T
    with options(batch_invariant=True):
        whole = sparse_gemm(*compressed, b)
        for n in (1, 16, 200):
            assert torch.equal(sparse_gemm(*compressed, b[:, :n]), whole[:, :n])


def test_inductor():
    a, b = operands(264, 200, 512)
    compressed, grad = compress_2to4(a), integers(BF16, 264, 200, device=DEVICE)
    out = torch.compile(lambda b: sparse_gemm(*compressed, -b), fullgraph=True)(b.requires_grad_())
    assert_exact(out, a, -b)
    assert_exact(torch.autograd.grad(out, b, grad)[0].contiguous(), a.T, -grad)


@pytest.mark.exclusive
@pytest.mark.parametrize("large", ["values", "b", "out"])
def test_offsets_past_32_bits(large):
    copies = (1 << 15) + 1
    a, b = operands(64, *{"values": (8, 2048), "b": (64, 1024), "out": (1024, 64)}[large])
    values, meta = compress_2to4(a)
    if large == "b":
        last = sparse_gemm(values, meta, b.T.repeat(copies, 1).T)[:, -64:]
    else:
        last = sparse_gemm(values.repeat(copies, 1), meta.repeat(1, copies, 1, 1), b)[-64:]
    assert_exact(last.contiguous(), a, b)
