"""As `describe`, for an op whose `values` and `meta` can be neither split nor freely cast."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...compat import OpOverload
from ..dispatch.autocast import cast_under_autocast, lowered
from ..dispatch.describe import describe_by_sample


def describe_sparse(op: OpOverload) -> None:
    describe_by_sample(op, _products, _splits)
    cast_under_autocast(op, _cast)


def _products(arguments: Mapping[str, Any]) -> int:
    """Counts as the dense matrix would, so that a pruned model compares with its original."""
    k, n = arguments["b"].shape
    count: int = arguments["values"].shape[0] * n * k
    return count


def _cast(args: tuple[Any, ...], dtype: torch.dtype, out_dtype: torch.dtype | None) -> list[Any]:
    """The two 16-bit types share their metadata. No other `values` can be cast."""
    values, meta, b, *bias = args
    if values.dtype.itemsize != 2:
        return list(args)
    bias = [lowered(x, out_dtype or dtype) for x in bias if x is not None]
    return [lowered(values, dtype), meta, lowered(b, dtype), *bias]


def _splits(tensors: Mapping[str, Any], _activation: None, _results: int) -> Iterator[list[Any]]:
    """Only the columns of `b` and of the result."""
    from torch.distributed.tensor import Replicate, Shard  # Slow to import.

    yield [Shard(1), *(Shard(1) if name == "b" else Replicate() for name in tensors)]
