"""syrk, syr2k, symm and trmm."""

from functools import partial
from math import prod

import torch
from torch import Tensor

import torch_cutlass
from tests.support.reference import square_of

from .bounds import Arithmetic, Keep
from .draws import Span
from .problems import COMPLEX, FLOATS, HALVES, Builder, Problem, batch_shape, formula_of

DTYPES = (*HALVES, *FLOATS, *COMPLEX)
# The spans of the square's side and of the other size.
REGIMES: dict[tuple[Span, Span], float] = {
    ((1, 40), (1, 70)): 25,
    ((1, 270), (1, 270)): 60,
    ((250, 600), (1, 200)): 8,
    ((1, 140), (500, 3000)): 6,
    ((900, 1500), (1, 40)): 0.4,
}


def _sizes(build: Builder) -> tuple[torch.dtype, int, int]:
    dtype = build.draw.pick("dtype", DTYPES)
    n, k = map(build.draw.size, "nk", build.draw.span(REGIMES))
    return dtype, n, k


def _arithmetic(build: Builder, dtype: torch.dtype, longest: int) -> Arithmetic:
    uses_tf32 = build.allows_tf32 and dtype == torch.float32
    return Arithmetic(dtype, dtype, longest, 2 * longest, uses_tf32=uses_tf32)


def rank_update(op: str, build: Builder) -> Problem:
    dtype, n, k = _sizes(build)
    batches = build.batches(n, n, k)[: 1 if op == "syrk" else 2]
    batch = batch_shape(*batches)
    shape, arithmetic = (*batch, n, n), _arithmetic(build, dtype, max(k, prod(batch) * n))
    if op == "syrk":
        # Both factors are `a`, so it has no bits to spare.
        build.add("a", build.integers("a", (*batch, n, k), -2, 2, dtype.is_complex), dtype)
    else:
        build.factors(arithmetic, "rows rows", a=(*batches[0], n, k), b=(*batches[1], n, k))
    scalars = {name: build.scalar(name, dtype) for name in ("alpha", "beta")}
    build.spoil_factors(scalars["alpha"], *build.operands)
    hermitian = build.draw.flag("hermitian", 0.5 if dtype.is_complex else 0.1)
    if build.draw.flag("c", 0.4):
        build.addend("c", build.broadcast("c", shape), dtype)
        if scalars["beta"] == 0:
            build.spoil("c")
    call = partial(getattr(torch_cutlass, op), **scalars, hermitian=hermitian)
    formula = formula_of(op, hermitian=hermitian)
    return build.product(call, formula, arithmetic, shape, ("a", "b", "c"), scalars)


def square_product(op: str, build: Builder) -> Problem:
    dtype, n, k = _sizes(build)
    a_batch, b_batch = build.batches(n, k, n)
    batch = batch_shape(a_batch, b_batch)
    left, upper = not build.draw.flag("right"), build.draw.flag("upper")
    special = "hermitian" if op == "symm" else "unit_diagonal"
    is_special = build.draw.flag(special)
    matrix = (n, k) if left else (k, n)
    arithmetic = _arithmetic(build, dtype, max(1, prod(batch)) * max(n, k))
    build.factors(arithmetic, "rows rows", a=(*a_batch, n, n), b=(*b_batch, *matrix))
    column, row = torch.arange(n), torch.arange(n)[:, None]
    inside, diagonal = column > row if upper else column < row, column == row
    build.spoil("a", ~inside if op == "trmm" and is_special else ~(inside | diagonal))
    flags = {"upper": upper, special: is_special}
    call = partial(getattr(torch_cutlass, op), left=left, **flags)

    def formula(keep: Keep, a, b) -> Tensor:
        square = square_of(op, a, **flags)
        square, b = keep(square), keep(b.expand(*batch, *matrix))
        return square @ b if left else b @ square

    return build.product(call, formula, arithmetic, (*batch, *matrix), ("a", "b"))
