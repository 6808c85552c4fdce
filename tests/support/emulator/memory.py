"""CPU memory as the emulated kernels address it, and the layouts that they accept."""

import ctypes
from dataclasses import dataclass

import torch

from torch_cutlass.catalog.dtypes import DTYPES

TORCH_DTYPES = {dtype.code: getattr(torch, dtype.torch_name) for dtype in DTYPES.values()}


@dataclass
class Memory:
    # The start and end of each known buffer. None trusts every address.
    bounds: list | None = None

    def tensor(self, address, dtype, shape, strides):
        assert address, "a null pointer"
        assert address % dtype.itemsize == 0
        assert min(shape) > 0
        assert min(strides) >= 0
        size = extent(shape, strides) * dtype.itemsize
        if self.bounds is not None:
            assert any(start <= address and address + size <= end for start, end in self.bounds)
        flat = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
        return flat.as_strided(shape, strides)

    def matrix(self, matrix, shape):
        strides = (matrix.batch_stride, matrix.row_stride, matrix.column_stride)
        return self.tensor(matrix.data, TORCH_DTYPES[matrix.dtype], shape, strides)

    def read(self, matrix, shape):
        held = self.matrix(matrix, shape)
        return held.to(wide_dtype(held.dtype), copy=True)

    def write(self, matrix, values):
        target = self.matrix(matrix, values.shape)
        if target.itemsize == 1:
            is_float = target.is_floating_point()
            limits = (torch.finfo if is_float else torch.iinfo)(target.dtype)
            values = values if is_float else values.nan_to_num(0).round()
            values = values.clamp(limits.min, limits.max)
        target.copy_(values if target.is_floating_point() or target.is_complex() else values.long())


def wide_dtype(dtype):
    return torch.complex128 if dtype.is_complex else torch.float64


def extent(shape, strides):
    """Elements from the first to the last."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return last + 1 if all(shape) else 0


def element_bytes(matrix):
    return TORCH_DTYPES[matrix.dtype].itemsize


def check_layout(matrix, shape, major="r", *, tma=False, rows_may_repeat=False):
    unit, leading, length = matrix.column_stride, matrix.row_stride, shape[2]
    if major == "c":
        unit, leading, length = leading, unit, shape[1]
    assert unit == 1
    assert leading >= length or (rows_may_repeat and leading == 0)
    if tma:
        assert matrix.data % 16 == 0
        for stride in (leading, matrix.batch_stride):
            assert stride * element_bytes(matrix) % 16 == 0
            assert stride * element_bytes(matrix) < 1 << 40
