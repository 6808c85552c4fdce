"""The catalog's element types as PyTorch's dtypes."""

from collections.abc import Iterable

import torch

from ..catalog.dtypes import (
    BY_TORCH_NAME,
    DTYPES,
    FP8_TYPES,
    HALF_TYPES,
    RESULT_TYPES,
    SCALED_PAIRS,
    DType,
)


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[name].torch_name)
    return dtype


def torch_dtypes(names: Iterable[str]) -> tuple[torch.dtype, ...]:
    """Each once, though several types may live in tensors of one dtype."""
    return tuple(dict.fromkeys(map(torch_dtype, names)))


def torch_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def storage_type(dtype: torch.dtype) -> DType:
    return BY_TORCH_NAME[torch_name(dtype)]


HALF_DTYPES = torch_dtypes(HALF_TYPES)
FP8_DTYPES = torch_dtypes(FP8_TYPES)
# What narrow values are made from and turned into: scales, biases, results and wide weights.
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)

# The operands of `gemm`, and those of them that are real and floating-point.
OPERAND_DTYPES = torch_dtypes(RESULT_TYPES)
REAL_DTYPES = tuple(dtype for dtype in OPERAND_DTYPES if dtype.is_floating_point)
# The results of each; the first is the default.
RESULT_DTYPES = {torch_dtype(name): torch_dtypes(results) for name, results in RESULT_TYPES.items()}
# The pairs of operands that take FP32 scales.
SCALED_DTYPES = tuple((torch_dtype(a), torch_dtype(b)) for a, b in SCALED_PAIRS)
