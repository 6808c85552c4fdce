"""Matrix-vector products, which have kernels of their own."""

import pytest
import torch

from tests.support.cases import LAYOUTS, integers, normal, wide
from torch_cutlass import explain, gemm

# Batch, length and K: teams of every shape, a split of K, and more batches than a grid's axis has.
SIZES = [(1, 4099, 1030), (3, 260, 72), (120, 8, 8), (70000, 5, 3), (1, 6, 200000), (2, 1, 999)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("batch", "length", "k"), SIZES)
def test_either_operand_may_be_the_vector(dtype, batch, length, k):
    vector = integers(batch, k, 1, dtype=dtype, device="cuda")
    c = integers(batch, length, 1, dtype=dtype, device="cuda")
    values = integers(batch, length, k, dtype=dtype, device="cuda")
    exact = 2 * wide(values) @ wide(vector) - wide(c)
    for layout in ("rows", "columns", "unaligned"):
        matrix = LAYOUTS[layout](values)
        assert "_gemv_" in explain("gemm", matrix, vector).kernel
        assert torch.equal(wide(gemm(matrix, vector, c=c, alpha=2, beta=-1)), exact)
        assert torch.equal(wide(gemm(vector.mT, matrix.mT, c=c.mT, alpha=2, beta=-1)), exact.mT)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_the_error_is_at_most_twice_pytorchs(layout):
    matrix = LAYOUTS[layout](normal(8, 1024, 2048, dtype=torch.float32, device="cuda"))
    vector = normal(8, 2048, 1, dtype=torch.float32, device="cuda")
    exact = wide(matrix) @ wide(vector)
    ours, theirs = ((wide(x) - exact).norm() for x in (gemm(matrix, vector), matrix @ vector))
    assert ours <= 2 * theirs
