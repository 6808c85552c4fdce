"""Problems past the limits of a grid and of 32-bit offsets."""

import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES, assert_exact, integers, wide

from torch_cutlass import gated_gemm, gemm, gemm_, linear

BATCHES = 70_000
PAST_32_BITS = (1 << 21) + 72  # Times 1,024.


def assert_batches_are_right(dtype):
    a, b = (integers(BATCHES, 8, 8, dtype=dtype, device="cuda") for _ in range(2))
    out = gemm(a, b)
    assert torch.equal(out.double(), a.double() @ b.double())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_more_batches_than_a_grid_holds(dtype):
    assert_batches_are_right(dtype)


def test_more_batches_than_a_grid_holds_in_each_family(each_family):
    assert_batches_are_right(torch.bfloat16)
    a, b_gate, b_up = (integers(BATCHES, 8, 8, device="cuda") for _ in range(3))
    out = gated_gemm(a, b_gate, b_up, activation="relu")
    a, b_gate, b_up = (wide(x[-9:]) for x in (a, b_gate, b_up))
    assert_exact(out[-9:], F.relu(a @ b_gate) * (a @ b_up))


def ends(x):
    """The first and last rows."""
    return torch.cat([x[:40], x[-40:]])


@pytest.mark.exclusive
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(PAST_32_BITS, 136, 1024), (136, PAST_32_BITS, 1024), (PAST_32_BITS, 1024, 16)],
    ids=["a", "b", "out"],
)
def test_a_tensor_past_32_bits(m, n, k, each_family):
    x, weight, bias = (integers(*shape, device="cuda") for shape in ((m, k), (n, k), (n,)))

    def corners(out):
        return ends(torch.cat([out[:40].T, out[-40:].T], dim=1)).T

    product = wide(ends(x)) @ wide(ends(weight)).T
    out = linear(x, weight, bias)
    assert_exact(corners(out), product + wide(ends(bias)))
    assert_exact(corners(gemm_(out, x, weight.T, alpha=-1)), wide(ends(bias)).expand_as(product))
    del out
    gated = gated_gemm(x, weight.T, weight.T, activation="relu")
    assert_exact(corners(gated), F.relu(product) * product)


@pytest.mark.exclusive
def test_a_weight_gradient_sums_over_a_tensor_past_32_bits(each_family):
    x = integers(PAST_32_BITS, 1024, device="cuda")
    grad = torch.zeros(PAST_32_BITS, 136, dtype=x.dtype, device="cuda")
    grad[:40], grad[-40:] = integers(2, 40, 136, device="cuda")
    assert_exact(gemm(grad.T, x), wide(ends(grad)).T @ wide(ends(x)))
