"""`quantize`: 8-bit or 4-bit values and their scales, as `scaled_gemm` takes them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Literal, overload

import torch
from torch import Tensor

from ...catalog.dtypes import DType
from ...catalog.microscaling import Format
from ...compat import schema_of
from ...planner.launcher.scale_blocks import (
    BLOCKS,
    MICROSCALED_BLOCKS,
    ROW_BLOCK,
    WHOLE,
    microscaled_shapes,
    scale_shape,
)
from ...planner.standalone import LauncherProblem
from ...planner.views import View
from ...runtime.dtypes import FLOAT_DTYPES, torch_dtype
from ...runtime.operators import OPERATORS, Operator
from ..dispatch.checks import either
from ..dispatch.library import Result, declare, implement, kernel
from ..dispatch.microscaling import FORMAT_OF, FP4
from ..dispatch.storage import check_storage
from .checks import QuantizedChecks
from .rounding import LARGEST, default_global_scale, microscaled_pair, scaled_pair

QUANTIZE = declare(
    "quantize(Tensor x, ScalarType dtype, int[]? block, bool transposed=False, "
    "Tensor? global_scale=None) -> Tensor[]"
)
# The launcher takes no lists, so these do the work. Like it, they give FP4 as uint8.
_ARGUMENTS = (
    "Tensor x, ScalarType dtype, int block_rows, int block_columns, Tensor? global_scale=None"
)
QUANTIZE_ONCE = declare(f"_quantize({_ARGUMENTS}) -> (Tensor, Tensor)")
QUANTIZE_BOTH = declare(f"_quantize_both({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)")


_FORMATS = {(dtype, (1, each.block)): each for (dtype, _), each in FORMAT_OF.items()}
_ALL_BLOCKS = (*BLOCKS, *MICROSCALED_BLOCKS)
_NVFP4_BLOCK = (1, 16)
_CHECKS = QuantizedChecks("quantize")
Block = Sequence[int] | None


@overload
def quantize(
    x: Tensor,
    dtype: torch.dtype,
    block: Block,
    transposed: Literal[False] = False,
    global_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def quantize(
    x: Tensor,
    dtype: torch.dtype,
    block: Block,
    transposed: Literal[True],
    global_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
@overload
def quantize(
    x: Tensor,
    dtype: torch.dtype,
    block: Block,
    transposed: bool,
    global_scale: Tensor | None = None,
) -> tuple[Tensor, ...]: ...
def quantize(
    x: Tensor,
    dtype: torch.dtype,
    block: Block,
    transposed: bool = False,
    global_scale: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`(q, scale)` such that `x` is about `q * scale`. Neither has a gradient.

    Args:
        x: A bf16, fp16 or FP32 matrix. With blocks of one row, or None, it may have leading axes.
        dtype: `torch.float8_e4m3fn`, `torch.float8_e5m2`, `torch.int8` or
            `torch.float4_e2m1fn_x2`, which packs each two columns into one.
        block: The rows and columns that share an FP32 scale, where -1 is all: `(1, -1)`,
            `(-1, 1)`, `(1, 128)`, `(128, 1)` or `(128, 128)`. None is the whole matrix.
            `(1, 32)` is MX, for FP8 or FP4, and `(1, 16)` is NVFP4: their scales are swizzled.
        transposed: Whether to add the pair that `x.T` would give.
        global_scale: For NVFP4, one FP32 value: `x` is then about `q * scale * global_scale`.
            None means 1. Where it leaves the scales' range too small for `x`, they are NaN.
    """
    return tuple(QUANTIZE(x, dtype, block, transposed, global_scale))


@kernel(QUANTIZE, "CompositeImplicitAutograd")
def _composed(
    x: Tensor,
    dtype: torch.dtype,
    block: Block,
    transposed: bool = False,
    global_scale: Tensor | None = None,
) -> list[Tensor]:
    extents = _extents(block)
    matrix = _as_matrix(x, extents, transposed)
    if extents == _NVFP4_BLOCK and global_scale is None and x.dtype in FLOAT_DTYPES and x.numel():
        check_storage("quantize", x=x)
        global_scale = default_global_scale(x)
    op = QUANTIZE_BOTH if transposed else QUANTIZE_ONCE
    results = list(op(matrix, dtype, *extents, global_scale))
    if matrix is not x:
        q, scale = results
        if extents[0] == 1 and extents not in MICROSCALED_BLOCKS:
            scale = scale.view(*x.shape[:-1], scale.shape[1])
        results = [q.view(*x.shape[:-1], q.shape[1]), scale]
    if dtype == FP4:
        results[::2] = [q.view(FP4) for q in results[::2]]
    return results


def _as_matrix(x: Tensor, block: tuple[int, ...], transposed: bool) -> Tensor:
    """Leading axes become rows, where that keeps the meaning of the block."""
    if x.dim() in (0, 2) or transposed or (block[0] != 1 and block != (WHOLE, WHOLE)):
        return x
    if not x.is_contiguous():  # It may be copied.
        check_storage("quantize", x=x)
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _extents(block: Block) -> tuple[int, int]:
    extents = (WHOLE, WHOLE) if block is None else tuple(block)
    if extents not in _ALL_BLOCKS:
        _CHECKS.fail(f"block is {extents}, but must be None or one of {_ALL_BLOCKS[1:]}")
    return extents[0], extents[1]


def _format(dtype: torch.dtype, block: tuple[int, int]) -> Format | None:
    """None if the scales are FP32."""
    recipe = _FORMATS.get((dtype, block))
    if not recipe and block in MICROSCALED_BLOCKS:
        allowed = either(each for each, its_block in _FORMATS if its_block == block)
        _CHECKS.fail(f"dtype is {dtype}, but with block {block} it must be {allowed}")
    if not recipe and dtype == FP4:
        choices = (f"{key[1]} for {x.name}" for key, x in _FORMATS.items() if key[0] == FP4)
        _CHECKS.fail(f"block is {block}, but with {dtype} it must be {' or '.join(choices)}")
    return recipe


def _check(
    x: Tensor,
    dtype: torch.dtype,
    block_rows: int,
    block_columns: int,
    global_scale: Tensor | None,
    *,
    transposed: bool,
) -> list[Result]:
    block = _extents((block_rows, block_columns))
    if x.dtype not in FLOAT_DTYPES:
        _CHECKS.fail(f"x is {x.dtype}, but must be one of {FLOAT_DTYPES}")
    if dtype not in LARGEST:
        _CHECKS.fail(f"dtype is {dtype}, but must be one of {tuple(LARGEST)}")
    if x.dim() != 2:
        _CHECKS.fail(
            f"x has shape {tuple(x.shape)}, but must be a matrix; leading axes need a block of "
            "one row or None, and transposed=False"
        )
    recipe = _format(dtype, block)
    _CHECKS.global_scale(global_scale, recipe)
    shapes = (tuple(x.shape), tuple(x.shape)[::-1])[: 1 + transposed]
    return [result for shape in shapes for result in _results(shape, dtype, block, recipe)]


def _results(
    shape: tuple[int, ...], dtype: torch.dtype, block: tuple[int, int], recipe: Format | None
) -> tuple[Result, Result]:
    if recipe:
        values, scales = microscaled_shapes(shape, recipe)
        stored = torch.uint8 if dtype == FP4 else dtype
        return Result(values, stored), Result(scales, torch_dtype(recipe.scale_type))
    larger = torch.sym_max if isinstance(shape[0], torch.SymInt) else max
    strides = (1, larger(1, shape[0])) if block == ROW_BLOCK else None
    return Result(shape, dtype), Result(scale_shape(shape, block), torch.float32, strides)


def reference(
    x: Tensor,
    dtype: torch.dtype,
    block_rows: int,
    block_columns: int,
    global_scale: Tensor | None = None,
    *,
    transposed: bool,
) -> list[Tensor]:
    wide, block = x.detach().float(), (block_rows, block_columns)
    sources = (wide, wide.T) if transposed else (wide,)
    if recipe := _format(dtype, block):
        pairs = [microscaled_pair(each, dtype, recipe, global_scale) for each in sources]
    else:
        pairs = [scaled_pair(each, dtype, block) for each in sources]
    return [part for pair in pairs for part in pair]


def _problem(
    x: View,
    dtype: DType,
    block_rows: int,
    block_columns: int,
    global_scale: View | None,
    *,
    transposed: bool,
) -> LauncherProblem:
    from ...planner.launcher.quantizing import Quantization

    return Quantization(x, dtype, (block_rows, block_columns), transposed, global_scale)


def _check_call(
    x: Tensor, dtype: torch.dtype, block: Block, transposed: bool, global_scale: Tensor | None
) -> None:
    extents = _extents(block)
    _check(_as_matrix(x, extents, transposed), dtype, *extents, global_scale, transposed=transposed)


def _call_problem(
    x: View, dtype: DType, block: Block, transposed: bool, global_scale: View | None
) -> LauncherProblem:
    extents = _extents(block)
    matrix = _as_matrix(torch.empty_strided(x.shape, x.strides, device="meta"), extents, transposed)
    source = replace(x, shape=tuple(matrix.shape), strides=matrix.stride())
    return _problem(source, dtype, *extents, global_scale, transposed=transposed)


# For `explain`.
OPERATORS["quantize"] = Operator(schema_of(QUANTIZE), _check_call, _call_problem)

for _op, _transposed in ((QUANTIZE_ONCE, False), (QUANTIZE_BOTH, True)):
    implement(
        _op,
        partial(_check, transposed=_transposed),
        partial(reference, transposed=_transposed),
        partial(_problem, transposed=_transposed),
    )
    torch.library.impl(_op.name(), "Autograd", torch.library.fallthrough_kernel)
