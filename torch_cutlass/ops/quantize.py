"""`quantize`: 8-bit values and their scales, as `scaled_gemm` takes them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from ..catalog.dtypes import DType
from ..planner.quantizing import BLOCKS, ROW_BLOCK, WHOLE, Quantization, scale_shape
from ..planner.views import View
from ..runtime.operators import OPERATORS, Operator
from .checks import Checks
from .library import Result, declare, implement, kernel

QUANTIZE = declare(
    "quantize(Tensor x, ScalarType dtype, int[]? block, bool transposed=False) -> Tensor[]"
)
# The launcher takes no lists, so these do the work.
_ARGUMENTS = "Tensor x, ScalarType dtype, int block_rows, int block_columns"
QUANTIZE_ONCE = declare(f"_quantize({_ARGUMENTS}) -> (Tensor, Tensor)")
QUANTIZE_BOTH = declare(f"_quantize_both({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)")

SOURCE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
LARGEST = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0}
# Its reciprocal is finite.
SMALLEST_SCALE = torch.finfo(torch.float32).smallest_normal

_CHECKS = Checks("quantize")
Block = Sequence[int] | None


@overload
def quantize(
    x: Tensor, dtype: torch.dtype, block: Block, transposed: Literal[False] = False
) -> tuple[Tensor, Tensor]: ...
@overload
def quantize(
    x: Tensor, dtype: torch.dtype, block: Block, transposed: Literal[True]
) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
@overload
def quantize(
    x: Tensor, dtype: torch.dtype, block: Block, transposed: bool
) -> tuple[Tensor, ...]: ...
def quantize(
    x: Tensor, dtype: torch.dtype, block: Block, transposed: bool = False
) -> tuple[Tensor, ...]:
    """`(q, scale)` such that `x` is about `q * scale`. Neither has a gradient.

    Args:
        x: A bf16, fp16 or FP32 matrix. With blocks of one row, or None, it may have leading axes.
        dtype: `torch.float8_e4m3fn`, `torch.float8_e5m2` or `torch.int8`.
        block: The rows and columns that share an FP32 scale, where -1 is all: `(1, -1)`,
            `(-1, 1)`, `(1, 128)`, `(128, 1)` or `(128, 128)`. None is the whole matrix.
        transposed: Whether to add the pair that `x.T` would give.
    """
    return tuple(QUANTIZE(x, dtype, block, transposed))


@kernel(QUANTIZE, "CompositeImplicitAutograd")
def _composed(
    x: Tensor, dtype: torch.dtype, block: Block, transposed: bool = False
) -> list[Tensor]:
    extents = _extents(block)
    matrix = _as_matrix(x, extents, transposed)
    results = (QUANTIZE_BOTH if transposed else QUANTIZE_ONCE)(matrix, dtype, *extents)
    if matrix is x:
        return list(results)
    q, scale = results
    if extents[0] == 1:
        scale = scale.view(*x.shape[:-1], scale.shape[1])
    return [q.view(x.shape), scale]


def _as_matrix(x: Tensor, block: tuple[int, ...], transposed: bool) -> Tensor:
    """Leading axes become rows, where that keeps the meaning of the block."""
    if x.dim() in (0, 2) or transposed or (block[0] != 1 and block != (WHOLE, WHOLE)):
        return x
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _extents(block: Block) -> tuple[int, int]:
    extents = (WHOLE, WHOLE) if block is None else tuple(block)
    if extents not in BLOCKS:
        _CHECKS.fail(f"block is {extents}, but must be None or one of {BLOCKS[1:]}")
    return extents[0], extents[1]


def _check(
    x: Tensor, dtype: torch.dtype, block_rows: int, block_columns: int, *, transposed: bool
) -> list[Result]:
    block = _extents((block_rows, block_columns))
    if x.dtype not in SOURCE_DTYPES:
        _CHECKS.fail(f"x is {x.dtype}, but must be one of {SOURCE_DTYPES}")
    if dtype not in LARGEST:
        _CHECKS.fail(f"dtype is {dtype}, but must be one of {tuple(LARGEST)}")
    if x.dim() != 2:
        _CHECKS.fail(
            f"x has shape {tuple(x.shape)}, but must be a matrix; leading axes need a block of "
            "one row or None, and transposed=False"
        )
    results = []
    for shape in (tuple(x.shape), tuple(x.shape)[::-1])[: 1 + transposed]:
        strides = (1, torch.sym_max(1, shape[0])) if block == ROW_BLOCK else None
        results += [Result(shape, dtype), Result(scale_shape(shape, block), torch.float32, strides)]
    return results


def reference(
    x: Tensor, dtype: torch.dtype, block_rows: int, block_columns: int, *, transposed: bool
) -> list[Tensor]:
    wide = x.detach().float()
    sources = (wide, wide.T) if transposed else (wide,)
    return [part for each in sources for part in _pair(each, dtype, (block_rows, block_columns))]


def _pair(x: Tensor, dtype: torch.dtype, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Rounds just where the kernels do, and so gives their bits."""
    (m, n), (down, across) = x.shape, scale_shape(tuple(x.shape), block)
    rows, columns = (max(s, 1) if e == WHOLE else e for s, e in zip(x.shape, block, strict=True))
    blocks = F.pad(x, (0, across * columns - n, 0, down * rows - m))
    blocks = blocks.reshape(down, rows, across, columns)
    maxima = blocks.abs().amax((1, 3), keepdim=True)
    # Division by a Python number may multiply by its reciprocal.
    scales = (maxima / torch.full_like(maxima, LARGEST[dtype])).clamp(min=SMALLEST_SCALE)
    is_lost = ~maxima.isfinite()
    values = blocks * scales.reciprocal()
    if dtype.is_floating_point:
        values = values.masked_fill(is_lost, torch.nan)
    else:
        values = values.round().masked_fill(is_lost, 0)
    values = values.reshape(down * rows, across * columns)[:m, :n]
    return values.to(dtype), scales.masked_fill(is_lost, torch.nan).view(down, across)


def _problem(
    x: View, dtype: DType, block_rows: int, block_columns: int, *, transposed: bool
) -> Quantization:
    return Quantization(x, dtype, (block_rows, block_columns), transposed)


def _check_call(x: Tensor, dtype: torch.dtype, block: Block, transposed: bool) -> None:
    extents = _extents(block)
    _check(_as_matrix(x, extents, transposed), dtype, *extents, transposed=transposed)


def _call_problem(x: View, dtype: DType, block: Block, transposed: bool) -> Quantization:
    extents = _extents(block)
    matrix = _as_matrix(torch.empty_strided(x.shape, x.strides, device="meta"), extents, transposed)
    source = replace(x, shape=tuple(matrix.shape), strides=matrix.stride())
    return Quantization(source, dtype, extents, transposed)


# For `explain`.
OPERATORS["quantize"] = Operator(QUANTIZE._schema, _check_call, _call_problem)

for _op, _transposed in ((QUANTIZE_ONCE, False), (QUANTIZE_BOTH, True)):
    implement(
        _op,
        partial(_check, transposed=_transposed),
        partial(reference, transposed=_transposed),
        partial(_problem, transposed=_transposed),
    )
    torch.library.impl(_op.name(), "Autograd", torch.library.fallthrough_kernel)
