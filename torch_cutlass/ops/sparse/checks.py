"""The checks that the sparse ops share."""

from functools import cache

import torch
from torch import Tensor

from ...catalog.sparse.format import FORMATS, RESULTS, Format
from ...runtime.dtypes import torch_dtype
from ..dispatch.checks import shape_of
from ..quantized.checks import QuantizedChecks
from ..quantized.padding_axes import plain_shape


@cache
def result_dtypes() -> dict[torch.dtype, dict[torch.dtype, list[torch.dtype]]]:
    """By the dtype of `values`, then of `b`. The first is the default."""
    table: dict[torch.dtype, dict[torch.dtype, list[torch.dtype]]] = {}
    for (a, b), results in RESULTS.items():
        table.setdefault(torch_dtype(a), {})[torch_dtype(b)] = list(map(torch_dtype, results))
    return table


class SparseChecks(QuantizedChecks):
    def format_of(self, name: str, x: Tensor, axes: str) -> Format:
        self.dtype(name, x.dtype, result_dtypes())
        self.matrix(name, x, axes)
        return FORMATS[x.dtype.itemsize]

    def compressed(self, values: Tensor, meta: Tensor, k: int, source_of_k: str) -> Format:
        stored = self.format_of("values", values, "(M, K/2)")
        if values.shape[1] != stored.columns(k):
            self.fail(
                f"values has shape {shape_of(values)} and {source_of_k} is {k}, but a matrix with "
                f"that K compresses to {stored.columns(k)} columns"
            )
        self.dtype("meta", meta.dtype, [torch.uint8])
        shape = stored.meta_shape(values.shape[0], k)
        if plain_shape(meta) != shape:
            self.fail(
                f"meta has shape {shape_of(meta)}, but must be as compress_2to4 gives it, {shape} "
                "after flatten(2)"
            )
        self.recorded_k("meta", meta, 2 * values.shape[1], k)
        return stored
