"""As `describe`, for an op whose `values` and `meta` can be neither split nor freely cast."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat import DispatchKey, DispatchKeySet, OpOverload, exclude_keys
from ..dispatch.flops import count_as_matmul
from ..dispatch.imports import after_import
from ..dispatch.library import kernel
from ..dispatch.storage import check_before_cast
from ..dispatch.vmap import batch_by_sample


def describe_sparse(op: OpOverload) -> None:
    batch_by_sample(op)
    _follow_autocast(op, "cpu", DispatchKey.AutocastCPU)
    _follow_autocast(op, "cuda", DispatchKey.AutocastCUDA)
    count_as_matmul(op, _products)
    after_import("torch.distributed.tensor", partial(_shard, op))


def _products(arguments: Mapping[str, Any]) -> int:
    """Those of the dense matrix, so that a pruned model's count compares with its original's."""
    k, n = arguments["b"].shape
    count: int = arguments["values"].shape[0] * n * k
    return count


def _follow_autocast(op: OpOverload, device_type: str, key: DispatchKey) -> None:
    """The two 16-bit types share their metadata. No other `values` can be cast."""

    @kernel(op, key.name)
    def cast_and_call(
        values: Tensor, meta: Tensor, b: Tensor, bias: Tensor | None = None, **keywords: Any
    ) -> Any:
        if values.dtype.itemsize == 2:
            dtype = torch.get_autocast_dtype(device_type)
            values, b = _cast(values, dtype), _cast(b, dtype)
            bias = None if bias is None else _cast(bias, keywords.get("out_dtype") or dtype)
        with exclude_keys(DispatchKeySet(key)):
            return op(values, meta, b, bias, **keywords)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype in (dtype, torch.float64) or not x.is_floating_point():
        return x
    check_before_cast(x)
    return x.to(dtype)


def _shard(op: OpOverload) -> None:
    from torch.distributed.tensor import Replicate, Shard  # Slow to import.

    from ..dispatch.sharding import register_choices

    def choices(arguments: Mapping[str, Any], _ranks: int) -> Iterator[list[Any]]:
        bias = [] if arguments["bias"] is None else [Replicate()]
        for columns in (Replicate(), Shard(1)):
            yield [columns, Replicate(), Replicate(), columns, *bias]

    register_choices(op, choices, first_static=4)
