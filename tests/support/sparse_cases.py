"""Sparse operands, and the values that every way of running `sparse_gemm` must give."""

import pytest
import torch

from tests.support import cases
from tests.support.quantized_cases import BF16, E4M3, E5M2, F16, F32
from torch_cutlass.ops.sparse import compress_2to4, sparse_gemm
from torch_cutlass.testing.operands import pruned

SHIPPED_PAIRS = [
    *((dtype, dtype) for dtype in (BF16, F16, E4M3, E5M2, torch.int8)),
    (E4M3, E5M2),
    (E5M2, E4M3),
]


def integers(dtype, *shape, device="cpu"):
    """So small that every sum is exact."""
    limits = (
        (-2, 2) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    return torch.randint(limits[0], limits[1] + 1, shape, device=device).to(dtype)


def sparse_integers(dtype, m, k, device="cpu"):
    return pruned(integers(dtype, m, k, device=device).float(), 2 if dtype == F32 else 4).to(dtype)


def result_dtype(dtype):
    return torch.int32 if not dtype.is_floating_point else BF16 if dtype.itemsize == 1 else dtype


def assert_exact(out, a, b, bias=None):
    exact = a.double() @ b.double()
    exact = exact if bias is None else exact + bias.double()[:, None]
    assert out.is_contiguous()
    torch.testing.assert_close(out, exact.to(result_dtype(a.dtype)), rtol=0, atol=0)


# Those that keep the values. `meta` has three axes, so here `columns` reverses them all.
LAYOUTS = {name: view for name, view in cases.LAYOUTS.items() if name != "expanded"}
LAYOUTS["columns"] = lambda x: x.transpose(0, -1).contiguous().transpose(0, -1)


class SparseValues:
    """A subclass names the `device`."""

    def operands(self, m, n, k, a_dtype=BF16, b_dtype=None):
        a = sparse_integers(a_dtype, m, k, self.device)
        b = integers(b_dtype or a_dtype, n, k, device=self.device).T
        return a, b, integers(BF16, m, device=self.device).to(result_dtype(a_dtype))

    @pytest.mark.parametrize(("a_dtype", "b_dtype"), SHIPPED_PAIRS, ids=str)
    def test_every_type_at_ragged_sizes(self, a_dtype, b_dtype):
        for m, n, k in [(1, 1, 1), (70, 1, 130), (1, 24, 64), (129, 9, 35), (200, 136, 288)]:
            a, b, bias = self.operands(m, n, k, a_dtype, b_dtype)
            assert_exact(sparse_gemm(*compress_2to4(a), b, bias), a, b, bias)
            assert_exact(sparse_gemm(*compress_2to4(a), b.contiguous()), a, b)

    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize("dtype", [BF16, torch.int8], ids=str)
    def test_any_strides_of_each_argument(self, dtype, layout):
        a, b, bias = self.operands(130, 48, 160, dtype)
        values, meta = compress_2to4(a)
        arguments = [values, meta.flatten(2), b.contiguous(), bias]
        for index, x in enumerate(arguments):
            changed = [*arguments[:index], LAYOUTS[layout](x), *arguments[index + 1 :]]
            assert_exact(sparse_gemm(*changed), a, b, bias)

    def test_expanded_arguments(self):
        a, b, bias = self.operands(70, 24, 64)
        bias = bias[:1].expand(70)
        for repeated in (b[:1].expand_as(b), b[:, :1].expand_as(b)):
            assert_exact(sparse_gemm(*compress_2to4(a), repeated, bias), a, repeated, bias)

    @pytest.mark.parametrize("dtype", [BF16, E4M3, torch.int8], ids=str)
    @pytest.mark.parametrize("sizes", [(0, 8, 16), (8, 0, 16), (5, 3, 0)], ids=str)
    def test_an_empty_axis(self, sizes, dtype):
        a, b, bias = self.operands(*sizes, dtype)
        assert_exact(sparse_gemm(*compress_2to4(a), b, bias), a, b, bias)
        assert_exact(sparse_gemm(*compress_2to4(a), b), a, b)

    def test_a_dropped_zero_meets_no_infinity(self):
        a = torch.tensor([[1, 2, 0, 0], [0, 0, 3, 4], [0, 0, 0, 5]], device=self.device).to(BF16)
        b = torch.ones(4, 2, dtype=BF16, device=self.device)
        b[0, 0], b[2, 1] = torch.inf, torch.nan
        # The last row keeps its first zero.
        expected = torch.tensor([[torch.inf, 3], [7, torch.nan], [torch.nan, 5]], dtype=BF16)
        torch.testing.assert_close(
            sparse_gemm(*compress_2to4(a), b).cpu(), expected, equal_nan=True
        )

    def test_whole_blocks_can_be_cut_out(self):
        a, b, _ = self.operands(250, 16, 256)
        values, meta = compress_2to4(a)
        assert_exact(sparse_gemm(values[64:], meta[:, 1:], b), a[64:], b)
        assert_exact(sparse_gemm(values[:, 64:], meta[2:], b[128:]), a[:, 128:], b[128:])

    @pytest.mark.parametrize("n", [24, 21])
    def test_gradients(self, n):
        a, b, bias = self.operands(70, n, 90)
        leaves = [b.requires_grad_(), bias.requires_grad_()]
        grad = integers(BF16, 70, n, device=self.device)
        grad_b, grad_bias = torch.autograd.grad(
            sparse_gemm(*compress_2to4(a), *leaves), leaves, grad
        )
        assert_exact(grad_b, a.T, grad)
        assert torch.equal(grad_bias.double(), grad.double().sum(1))
