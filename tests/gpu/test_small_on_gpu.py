"""Batches of small matrices and tall products with a small weight, which have their own kernel."""

import random
from itertools import cycle, islice

import pytest
import torch

from tests.support.capabilities import needs_kernel
from tests.support.cases import integers, normal
from tests.support.small_products import PLACEMENTS, SIZES, operands, placed, with_infinities
from torch_cutlass import explain, gemm, gemm_, linear, options

BF16, F32 = torch.bfloat16, torch.float32
NAMES = {BF16: "bf16", torch.float16: "f16", F32: "f32"}
TYPES = [(half, out) for half in (BF16, torch.float16) for out in (half, F32)] + [(F32, F32)]
# Several waves of blocks, which fill their shared memory.
LARGE = [(70001, 4, 4, 4), (9001, 49, 49, 32), (4100, 63, 61, 127), (30000, 1, 1, 128)]
LARGE += [(5000, 64, 64, 128), (1, 900_001, 16, 32), (1, 700_000, 64, 3), (1, 32, 16, 300_007)]


def forced(dtype, out=None):
    fields = {"dtype_a": NAMES[dtype], "dtype_out": NAMES[out or dtype]}
    return options(kernel=needs_kernel("a small kernel", schedule="small", **fields).name)


def exact(a, b):
    return a.double() @ b.double()


def assert_chosen_and_accurate(a, b):
    assert "_small_" in explain("gemm", a, b).kernel
    ours, theirs = ((x - exact(a, b)).norm() for x in (gemm(a, b), a @ b))
    assert ours <= 2 * theirs


def drawn_sizes(count):
    rng = random.Random(0)
    for _ in range(count):
        step = rng.choice((1, 1, 8))
        sides = (round(rng.uniform(1, (most // step) ** 0.5) ** 2) * step for most in (72, 72, 136))
        yield rng.randint(1, 3000), *sides


@pytest.mark.parametrize(("dtype", "out_dtype"), TYPES, ids=str)
@pytest.mark.parametrize("sizes", [*SIZES.values(), *LARGE], ids=str)
def test_any_strides_give_the_exact_result(dtype, out_dtype, sizes):
    pairs = islice(operands(sizes, dtype, "cuda"), 12)
    for turn, ((a, b), placement) in enumerate(zip(pairs, cycle(PLACEMENTS))):
        c = integers(*sizes[:3], dtype=out_dtype, device="cuda")
        out = placed(c.clone(), placement, turn % 3 == 2)
        storage = out.new_empty(0).set_(out.untyped_storage())
        with forced(dtype, out_dtype):
            assert torch.equal(gemm(a, b, out_dtype=out_dtype), exact(a, b).to(out_dtype))
            gemm_(out, a, b, alpha=2, beta=-1)
        assert torch.equal(out, (2 * exact(a, b) - c).to(out_dtype))
        assert storage.isnan().sum() == storage.numel() - out.numel()


@pytest.mark.parametrize("sizes", list(drawn_sizes(100)), ids=str)
def test_any_sizes_give_the_exact_result(sizes):
    bias = integers(sizes[2], device="cuda")
    for a, b in islice(operands(sizes, BF16, "cuda"), 8):
        with forced(BF16):
            assert torch.equal(gemm(a, b, bias=bias), (exact(a, b) + bias).to(BF16))


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_an_infinity_reaches_only_its_own_row_or_column(sizes):
    a, b = with_infinities(sizes, BF16, "cuda")
    with forced(BF16):
        assert torch.equal(gemm(a, b), exact(a, b).to(BF16))


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_strides_do_not_change_the_bits(sizes):
    batch, m, n, k = sizes
    a, b = normal(batch, m, k, device="cuda"), normal(batch, k, n, device="cuda")
    with forced(BF16):
        first, *others = (
            gemm(placed(a, placement, turn), placed(b, placement, turn))
            for placement in PLACEMENTS
            for turn in (False, True)
        )
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    "sizes", [(20000, 4, 4, 4), (9000, 13, 18, 29), (1, 500_000, 32, 8), (9000, 8, 8, 150)]
)
def test_it_is_chosen_and_errs_at_most_twice_as_much_as_pytorch(sizes):
    needs_kernel("a small kernel", schedule="small")
    batch, m, n, k = sizes
    a, b = normal(batch, m, k, device="cuda"), normal(batch, k, n, device="cuda")
    a = a.mT.contiguous().mT if k > m > n else a
    assert_chosen_and_accurate(a, b)


@pytest.mark.parametrize(
    "sizes", [(20000, 4, 4, 4), (9000, 13, 18, 29), (1, 500_000, 16, 3), (30000, 3, 2, 32)]
)
def test_it_is_chosen_in_fp32_and_errs_at_most_twice_as_much_as_pytorch(sizes):
    needs_kernel("a small kernel", schedule="small", dtype_a="f32")
    batch, m, n, k = sizes
    a, b = (torch.randn(batch, *sides, device="cuda") for sides in ((m, k), (k, n)))
    assert_chosen_and_accurate(a, b)


def test_a_tall_layer_trains_at_each_new_length():
    weight, bias = integers(16, 3, device="cuda"), integers(16, device="cuda")
    for rows in (200_000, 200_001, 333_333, 9000, 77, 1_000_003):
        x, grad = integers(rows, 3, device="cuda"), integers(rows, 16, device="cuda")
        leaves = [tensor.clone().requires_grad_() for tensor in (x, weight)]
        out = linear(*leaves, bias)
        expected = exact(x, weight.T) + bias, exact(grad, weight), exact(grad.T, x)
        found = out, *torch.autograd.grad(out, leaves, grad)
        assert all(torch.equal(y, z.to(BF16)) for y, z in zip(found, expected, strict=True))


def test_offsets_pass_32_bits():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB")
    a, b = integers(1000, 5, 7, device="cuda"), integers(1000, 7, 7, device="cuda")
    copies = (1 << 32) // a.numel() + 1
    with forced(BF16):
        out = gemm(a.view(-1, 7).repeat(copies, 1), b[0]).view(copies, 1000, 5, 7)
    expected = exact(a, b[0]).to(BF16)
    assert all(torch.equal(out[i], expected) for i in (0, copies // 2, copies // 2 + 1, -1))
