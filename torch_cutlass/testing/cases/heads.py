"""The cases of the kernel for q, k and v."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...catalog.spec import KernelSpec
from ...ops.fused.heads_gemm import HEADS_GEMM
from ..intervals import Interval
from ..reference import rounded, wide
from .case import Case, Shape, Size, Storage, Tensors

_OPTIONAL = ("q_bias", "k_bias", "v_bias", "q_weight", "k_weight", "cos", "sin")
_BIASES, _GAINS, _TABLES = _OPTIONAL[:3], _OPTIONAL[3:5], _OPTIONAL[5:]
# FP32's errors in a norm, as a share of a head's largest value.
_NORM_ERROR = 2.0**-18


@dataclass(frozen=True)
class HeadsCase(Case):
    """Its size has the sequences, their tokens, the width of a head, and K."""

    heads: tuple[int, int, int] = (1, 1, 1)
    table: Shape = ()
    eps: tuple[float | None, float | None] = (None, None)
    heads_first: bool = False

    def __call__(self, tensors: Tensors) -> list[Tensor]:
        operands = *(tensors[name] for name in "xqkv"), *map(tensors.get, _OPTIONAL)
        norms = self.eps[0], 0.0, self.eps[1], 1.0
        results = HEADS_GEMM(*operands, *norms, self.size.n, self.heads_first, True)
        return [x for x in results if x.dim() > 1]

    def side(self, name: str) -> int | None:
        return 0 if len(name) == 1 else None

    def shape(self, name: str) -> Shape:
        tokens, dim, k, batch = self.size
        if name == "x":
            return *batch, tokens, k
        if name in _TABLES or name in _GAINS:
            return self.table if name in _TABLES else (dim,)
        return (self.heads["qkv".index(name[0])] * dim, k)[: 1 if name in _BIASES else 2]

    def expected(self, device: torch.device) -> list[Interval]:
        intervals = []
        for index, x in enumerate(self({name: wide(x) for name, x in self.values().items()})):
            ends = [x]
            if index < 2 and self.eps[index] is not None:
                error = _NORM_ERROR * x.abs().amax(-1, keepdim=True)
                ends = [x - error, x + error]
            intervals.append(tuple(rounded(y, self.storage.out).to(device) for y in ends))
        return intervals


def cases_of(spec: KernelSpec) -> Iterator[Case]:
    """Each width of a head with and without norms, parts that end inside a tile, and short K."""
    for size, names, heads, table, eps, heads_first in (
        (Size(1050, 64, 456, (2,)), _TABLES, (48, 9, 9), (1, 1, 1050, 64), (None, None), False),
        (Size(71, 64, 40, (5,)), _OPTIONAL, (3, 1, 2), (5, 1, 71, 32), (0.5, 0.25), True),
        (Size(2100, 128, 136, (1,)), _GAINS + _TABLES, (16, 3, 3), (2100, 128), (1.0, 0.5), False),
        (Size(333, 128, 139, (1,)), _BIASES[:2] + _TABLES, (2, 2, 2), (64,), (None, 0.5), True),
        (Size(90, 256, 264, (3,)), _OPTIONAL, (4, 1, 1), (3, 1, 90, 256), (0.5, 0.5), False),
        (Size(140, 256, 72, (2,)), _BIASES, (1, 1, 1), (), (None, None), False),
    ):
        yield HeadsCase(
            "_heads_gemm",
            size,
            (*"xqkv", *names),
            storage=Storage.of(spec),
            heads=heads,
            table=table,
            eps=eps,
            heads_first=heads_first,
        )
