"""`batch_invariant` on the CPU. `gpu/test_bits.py` has the kernels' side."""

import pytest
import torch

from tests.support.cases import normal
from torch_cutlass import gated_gemm, gemm, grouped_gemm, options


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", [None, "silu", "gelu", "gelu_tanh"])
def test_a_rows_bits_do_not_depend_on_the_other_rows(dtype, activation):
    x, w = normal(23, 517, dtype=dtype), normal(517, 37, dtype=dtype, scale=0.05)

    def products(x):
        offs = torch.tensor([len(x)], dtype=torch.int32)
        return [
            gemm(x, w, activation=activation),
            gemm(x[:, None], w.expand(len(x), -1, -1), activation=activation)[:, 0],
            gated_gemm(x, w, w, activation=activation or "relu"),
            grouped_gemm(x, w[None], offs, activation=activation),
        ]

    expected = products(x)
    with options(batch_invariant=True):
        together, alone = products(x), [products(row[None]) for row in x]
    torch.testing.assert_close(together, expected)
    torch.testing.assert_close(
        together, list(map(torch.cat, zip(*alone, strict=True))), rtol=0, atol=0
    )


@pytest.mark.parametrize("a_shape", [(5,), (0, 5), (3, 5), (2, 1, 3, 5)])
@pytest.mark.parametrize("b_shape", [(5,), (5, 4), (6, 5, 4)])
def test_shapes_broadcast_as_ever(a_shape, b_shape):
    a, b = normal(*a_shape, dtype=torch.float64), normal(*b_shape, dtype=torch.float64)
    with options(batch_invariant=True):
        torch.testing.assert_close(gemm(a, b), a @ b)
