"""The error grows with the chain of additions, which cuBLAS often cuts."""

import pytest
import torch
import torch.nn.functional as F

from torch_cutlass import (
    compress_2to4,
    conv2d,
    gated_gemm,
    gemm,
    gemm_,
    grouped_gemm,
    kernels,
    linear,
    mixed_gemm,
    options,
    pack_weight,
    sparse_gemm,
    syrk,
)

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
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = [torch.float32, torch.complex64]


@pytest.fixture
def _needs_the_packs():
    if not {"complex_gemm", "syrk", "conv2d"} <= {spec.op for spec in kernels()}:
        pytest.skip("needs the complex, blas3 and conv packs")


def assert_within_twice(ours, theirs, *tensors):
    exact = theirs(*(x.to(torch.promote_types(x.dtype, torch.float64)) for x in tensors))
    ratio = float((ours(*tensors) - exact).norm() / (theirs(*tensors) - exact).norm())
    assert ratio <= 2


@pytest.mark.usefixtures("_needs_the_packs")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("batch", "m", "n", "k"), SIZES)
def test_products(batch, m, n, k, dtype):
    a, b = (torch.randn(batch, x, k, dtype=dtype, device="cuda").squeeze(0) for x in (m, n))
    assert_within_twice(gemm, torch.matmul, a, b.mT)
    assert_within_twice(gemm, torch.matmul, a, b.mT.contiguous())
    assert_within_twice(syrk, lambda x: x @ x.mT, a)


@pytest.mark.usefixtures("_needs_the_packs")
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


def error(got, want):
    return float((got.double() - want).norm() / want.norm())


def positive(*shape, dtype=BF16):
    return torch.rand(shape, device="cuda").to(dtype)


def signs(*shape, dtype=BF16):
    return torch.randint(-1, 2, shape, device="cuda").to(dtype)


def wide_mm(a, b):
    return torch.mm(a, b) if a.dtype == F32 else torch.mm(a, b, out_dtype=F32)


def test_a_long_dot_product_keeps_its_small_terms():
    """Tensor cores truncate as they add, so one long chain of positive terms comes out low."""
    x = positive(1 << 26)
    exact = x.double() @ x.double()
    assert error(gemm(x, x), exact) < 2**-8
    assert error(gemm(x, x, out_dtype=F32), exact) < 2**-22


@pytest.mark.parametrize("size", [64, 256])
def test_a_gram_matrix_over_many_rows_is_as_accurate_as_pytorchs(size):
    x = positive(1 << 21, size)
    exact = x.double().T @ x.double()
    limit = 2 * error(wide_mm(x.T, x), exact)
    assert error(gemm(x.T, x, out_dtype=F32), exact) <= limit
    total = torch.zeros(size, size, device="cuda")
    gemm_(total, x.T, x)
    assert error(total, exact) <= limit


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F16, F32, "tf32"], ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 4096, 20000),
        (8, 8, 1 << 21),
        (16, 1024, 4096),
        (64, 64, 20000),
        (128, 4096, 20000),
        (512, 512, 1 << 16),
        (1536, 1536, 20000),
    ],
)
def test_fp32_results_err_at_most_twice_as_much(monkeypatch, m, n, k, dtype, batch_invariant):
    if dtype == "tf32":
        # The rows of other batches round to TF32, so one row must too.
        m, dtype = max(m, 8) if batch_invariant else m, F32
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    for draw in (torch.rand, torch.randn):
        a, b = (draw(rows, k, device="cuda").to(dtype) for rows in (m, n))
        exact = a.double() @ b.double().T
        for left, right in ((a, b.T), (a.T.contiguous().T, b.T.contiguous())):
            with options(batch_invariant=batch_invariant):
                ours = gemm(left, right, out_dtype=F32)
            assert error(ours, exact) <= 2 * error(wide_mm(left, right), exact)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_fused_products_and_gradients_stay_within_their_rounding(dtype):
    k, unit = 1 << 22, torch.finfo(dtype).eps
    x, gate, up = (positive(rows, k, dtype=dtype) / 512 for rows in (8, 16, 16))
    bias = positive(16, dtype=dtype)
    pre, other = (x.double() @ weight.double().T for weight in (gate, up))
    assert error(linear(x, gate, bias, activation="gelu"), F.gelu(pre + bias)) < unit
    assert error(gated_gemm(x, gate.T, up.T), F.silu(pre) * other) < unit
    weight = positive(16, 8, dtype=dtype).requires_grad_()
    linear(x.T, weight).backward(gate.T)
    assert error(weight.grad, pre.T) < unit


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_packed_weight_stays_within_its_rounding(dtype):
    k = 1 << 22
    q = torch.randint(8, 16, (k, 64), dtype=torch.uint8, device="cuda")
    scales = torch.full((k // 128, 64), 2**-8, dtype=dtype, device="cuda")
    x = positive(4, k, dtype=dtype)
    exact = x.double() @ ((q.double() - 8) * 2**-8)
    assert error(mixed_gemm(x, *pack_weight(q, scales)), exact) < torch.finfo(dtype).eps


def test_each_group_of_a_ragged_k_is_as_accurate_as_its_own_product():
    x, ends = positive(1 << 21, 64), [1_900_003, 1_900_003, 1 << 21]
    offs = torch.tensor(ends, dtype=torch.int32, device="cuda")
    ours = grouped_gemm(x.T, x, offs, out_dtype=F32)
    assert not ours[1].any()
    for group, part in ((0, x[: ends[0]]), (2, x[ends[0] :])):
        exact = part.double().T @ part.double()
        assert error(ours[group], exact) <= 2 * error(wide_mm(part.T, part), exact)


def test_the_chunks_of_a_ragged_m_add_up():
    a, b, bias = signs(20, 20000), signs(2, 64, 20000).mT, signs(2, 64)
    offs = torch.tensor([5, 17], dtype=torch.int32, device="cuda")
    exact = torch.zeros(20, 64, dtype=torch.float64, device="cuda")
    for group, rows in enumerate((slice(5), slice(5, 17))):
        exact[rows] = a[rows].double() @ b[group].double() + bias[group]
    assert torch.equal(grouped_gemm(a, b, offs, bias, out_dtype=F32).double(), exact)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [(1, 70, 37, 100_003), (3, 9, 40, 50_000), (40, 5, 24, 20_001), (1, 3000, 2900, 14_000)],
)
def test_the_chunks_add_up_exactly(batch, m, n, k, dtype, batch_invariant):
    a, b = (signs(batch, rows, k, dtype=dtype) for rows in (m, n))
    bias, c = signs(n, dtype=dtype), signs(m, n, dtype=F32)
    with options(batch_invariant=batch_invariant):
        ours = gemm(a, b.mT, bias, c, alpha=2, beta=-3, out_dtype=F32)
    assert torch.equal(ours.double(), 2 * (a.double() @ b.double().mT) + bias - 3 * c)


@pytest.mark.parametrize("dtype", [BF16, F16, F32, torch.complex64], ids=str)
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (1000, 20001), (24, 300_000)])
def test_a_split_keeps_a_rows_bits_under_batch_invariant(n, k, dtype):
    if dtype.is_complex and "complex_gemm" not in {spec.op for spec in kernels()}:
        pytest.skip("needs the complex pack")
    x, weight = (torch.randn(rows, k, dtype=dtype, device="cuda") for rows in (600, n))
    with options(batch_invariant=True):
        for out_dtype in {dtype, torch.promote_types(dtype, F32)}:
            whole = gemm(x, weight.T, out_dtype=out_dtype)
            for rows in (slice(1), slice(297, 330), slice(599, 600)):
                assert torch.equal(gemm(x[rows], weight.T, out_dtype=out_dtype), whole[rows])
            batched = gemm(x[:6].view(2, 3, k), weight.repeat(2, 1, 1).mT, out_dtype=out_dtype)
            assert torch.equal(batched.flatten(0, 1), whole[:6])


def test_a_graph_replays_a_split():
    x = positive(1 << 18, 64)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gram = gemm(x.T, x, out_dtype=F32)
    x.copy_(positive(*x.shape))
    graph.replay()
    assert torch.equal(gram, gemm(x.T, x, out_dtype=F32))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_sparse_product_stays_within_its_rounding(dtype):
    if "sparse_gemm" not in {spec.op for spec in kernels()}:
        pytest.skip("needs the sparse pack")
    a, x = (positive(rows, 1 << 22, dtype=dtype) / 64 for rows in (16, 8))
    a[:, ::2] = 0
    bias = positive(16, dtype=dtype)
    exact = a.double() @ x.double().T + bias[:, None]
    assert error(sparse_gemm(*compress_2to4(a), x.T, bias), exact) < torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [
        (131, 13, 52, 10003),
        (1, 1, 118, 120703),
        (1, 15, 35, 434),
        (1, 235, 2584, 539),
        (1, 288, 1, 43989),
        (9, 502, 1, 22976),
    ],
)
def test_thin_unaligned_products_with_an_fp32_result(batch, m, n, k):
    a, b = positive(batch, m, k), positive(batch, k, n)
    exact = a.double() @ b.double()
    peer = torch.bmm(a, b, out_dtype=F32) if batch > 1 else wide_mm(a[0], b[0])
    assert error(gemm(a, b, out_dtype=F32), exact) <= 2 * error(peer, exact)
