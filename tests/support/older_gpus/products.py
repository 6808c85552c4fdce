"""What must hold on each older GPU, whether Hopper stands in for it or the emulator does."""

import torch

from tests.support.cases import DTYPES, LAYOUTS, integers, result_dtype, wide
from torch_cutlass import gemm, gemm_, linear, options
from torch_cutlass.testing.operands import tf32_allowed

# Aligned, a multiple of 2, ragged, a long K that is split, and a vector on either side.
SIZES = ((144, 272, 80), (70, 50, 66), (33, 47, 29), (16, 32, 2304), (1, 136, 72), (45, 1, 1030))
LAYOUT_PAIRS = (("rows", "columns"), ("columns", "rows"), ("unaligned", "window"))


def assert_equal(ours, exact):
    assert torch.equal(ours.cpu(), exact.to(ours.dtype))


def check_every_dtype(device):
    for dtype, is_tf32 in (*((dtype, False) for dtype in DTYPES), (torch.float32, True)):
        with tf32_allowed(is_tf32):
            for m, n, k in SIZES:
                for layouts in LAYOUT_PAIRS:
                    _check_product(m, n, k, dtype, layouts, device)


def _check_product(m, n, k, dtype, layouts, device):
    a, b = (
        LAYOUTS[layout](integers(*shape, dtype=dtype, device=device))
        for layout, shape in zip(layouts, ((m, k), (k, n)), strict=True)
    )
    bias, c = (integers(*x, dtype=result_dtype(dtype), device=device) for x in ((n,), (m, n)))
    ours = gemm(a, b, bias, c, alpha=-1, beta=2)
    assert ours.dtype == result_dtype(dtype)
    assert_equal(ours, 2 * wide(c) - wide(a) @ wide(b) + wide(bias))


def check_training_step(device):
    for dtype in (torch.bfloat16, torch.float16):
        for rows in (40, 37):
            x, weight = (integers(n, 72, dtype=dtype, device=device) for n in (rows, 48))
            hidden = linear(x, weight, activation="relu")
            assert_equal(hidden, (wide(x) @ wide(weight).T).relu())
            total = integers(48, 72, dtype=torch.float32, device=device)
            exact = wide(total) + wide(hidden).T @ wide(x)
            assert_equal(gemm_(total, hidden.T, x), exact)


def check_batch_invariance(device):
    for dtype in (torch.float16, torch.float32):
        x, weight = (torch.randn(n, 520, device=device).to(dtype) for n in (136, 64))
        with options(batch_invariant=True):
            whole = linear(x, weight)
            for rows in (1, 7, 64):
                assert torch.equal(linear(x[:rows], weight), whole[:rows])
