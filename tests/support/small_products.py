"""Operands that take each path of the kernel for small products."""

import random

import torch

from tests.support.cases import LAYOUTS, integers

# Batch, M, N and K.
SIZES = {
    "one element": (1, 1, 1, 1),
    "elements": (1201, 3, 2, 5),
    "aligned elements": (600, 1, 2, 24),
    "patches": (3, 21, 43, 27),
    "aligned patches": (2, 40, 48, 24),
    "several matrices to a block": (531, 9, 7, 18),
    "runs of rows": (1, 555, 24, 3),
    "patches across the rows": (2, 296, 8, 16),
    "tiles of columns": (1, 40, 136, 8),
    "rounds": (1, 56, 64, 200),
    "slices": (2, 5, 7, 700),
    "rounds of slices": (1, 24, 8, 1000),
}
# In all but the first, NaN lies round the matrices or between their elements.
PLACEMENTS = [LAYOUTS[name] for name in ("rows", "unaligned", "window", "strided")]


def placed(values, placement, is_transposed):
    return placement(values.mT.contiguous()).mT if is_transposed else placement(values)


def operands(sizes, dtype, device="cpu"):
    """Pairs of `a` and `b`: in each layout without gaps, then placed and broadcast at random."""
    (batch, m, n, k), rng = sizes, random.Random(str(sizes))
    a, b = (integers(batch, *shape, dtype=dtype, device=device) for shape in ((m, k), (k, n)))
    for turn in range(4):
        yield placed(a, PLACEMENTS[0], turn % 2), placed(b, PLACEMENTS[0], turn // 2)
    while True:
        pair = [placed(x, rng.choice(PLACEMENTS), rng.random() < 0.5) for x in (a, b)]
        if rng.random() < 0.4:
            which, axis = rng.randrange(2), rng.choice((0, 0, 1, 2))
            pair[which] = pair[which].narrow(axis, 0, 1).expand_as(pair[which])
        yield pair


def with_infinities(sizes, dtype, device="cpu"):
    """Positive operands but for the last column of one row, and the last row of one column."""
    batch, m, n, k = sizes
    a, b = (torch.ones(batch, *shape, dtype=dtype, device=device) for shape in ((m, k), (k, n)))
    a[batch // 2, m // 2, -1] = b[-1, -1, 0] = torch.inf
    return a, b
