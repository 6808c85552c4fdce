"""Without tensor cores the error grows with the chain of additions, which cuBLAS often cuts."""

import pytest
import torch
import torch.nn.functional as F

from torch_cutlass import conv2d, gemm, kernels, syrk

pytestmark = pytest.mark.gpu

SIZES = [
    (1, 8, 8, 64),
    (1, 96, 72, 80),
    (1, 33, 500, 300),
    (1, 16, 16, 20000),
    (1, 200, 200, 4096),
    (1, 500, 700, 1000),
    (1, 1024, 1024, 1024),
    (1, 1400, 1300, 3000),
    (1, 2500, 2048, 2048),
    (1, 4, 4096, 4096),
    (1, 2, 20000, 3000),
    (1, 3000, 16, 8192),
    (1, 48, 2048, 4096),
    (1, 128, 4096, 4096),
    (1, 512, 512, 8192),
    (8, 4, 512, 2048),
    (3, 64, 64, 2048),
    (300, 20, 20, 500),
]
DTYPES = [torch.float32, torch.complex64]


@pytest.fixture(autouse=True)
def _needs_the_packs():
    if not {"complex_gemm", "syrk", "conv2d"} <= {spec.op for spec in kernels()}:
        pytest.skip("needs the complex, blas3 and conv packs")


def assert_within_twice(ours, theirs, *tensors):
    exact = theirs(*(x.to(torch.promote_types(x.dtype, torch.float64)) for x in tensors))
    ratio = float((ours(*tensors) - exact).norm() / (theirs(*tensors) - exact).norm())
    assert ratio <= 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("batch", "m", "n", "k"), SIZES)
def test_products(batch, m, n, k, dtype):
    a, b = (torch.randn(batch, x, k, dtype=dtype, device="cuda").squeeze(0) for x in (m, n))
    assert_within_twice(gemm, torch.matmul, a, b.mT)
    assert_within_twice(gemm, torch.matmul, a, b.mT.contiguous())
    assert_within_twice(syrk, lambda x: x @ x.mT, a)


@pytest.mark.parametrize(
    ("batch", "channels", "filters", "side", "taps"),
    [
        (1, 512, 64, 7, 3),
        (8, 96, 72, 20, 3),
        (32, 256, 256, 14, 3),
        (4, 1024, 128, 14, 1),
        (1, 2048, 256, 4, 3),
        (64, 512, 512, 7, 3),
        (2, 256, 32, 30, 5),
    ],
)
def test_convolutions(batch, channels, filters, side, taps):
    x = torch.randn(batch, channels, side, side, device="cuda")
    weight = torch.randn(filters, channels, taps, taps, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_within_twice(conv2d, F.conv2d, x, weight)
