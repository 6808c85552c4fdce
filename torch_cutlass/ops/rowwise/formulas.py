"""Norms and RoPE in PyTorch's own ops. They are the CPU references, and give higher derivatives."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.arithmetic import widened


class Norm(NamedTuple):
    """RMSNorm over the last axis, or LayerNorm if it `centers`. It scales by `offset + weight`."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centers: bool = False
    offset: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        """Unrounded."""
        y = self._scaled(self._standardized(x)[0])
        return y if self.bias is None else y + self.bias

    def gradients(self, grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Those of `x`, the weight and the bias, unrounded."""
        unit, factor = self._standardized(x)
        grad = widened(grad)
        inner = self._scaled(grad)
        along = unit * (inner * unit).mean(-1, keepdim=True)
        return factor * (self._centered(inner) - along), _over_rows(grad * unit), _over_rows(grad)

    def statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What it takes from each row, and the factor by which it then scales that."""
        factor = self._standardized(x)[1]
        mean = widened(x).mean(-1, keepdim=True) if self.centers else torch.zeros_like(factor)
        return mean, factor

    def _standardized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self._centered(widened(x))
        factor = torch.rsqrt((x * x).mean(-1, keepdim=True) + self.eps)
        return x * factor, factor

    def _centered(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centers else x

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.weight is None else x * (widened(self.weight) + self.offset)


class Rope(NamedTuple):
    """Turns the first columns of each head. `half_tables` have one column for each pair."""

    cos: Tensor
    sin: Tensor
    interleaved: bool
    half_tables: bool

    def __call__(self, x: Tensor, *, transposed: bool = False) -> Tensor:
        """Unrounded. `transposed` takes the result's gradient to that of `x`."""
        cos, sin = self._full(self.cos), self._full(self.sin)
        x, width = widened(x), cos.shape[-1]
        turning = x[..., :width]
        cross = -self._turned(turning * sin) if transposed else self._turned(turning) * sin
        return torch.cat([turning * cos + cross, x[..., width:]], -1)

    def _full(self, table: Tensor) -> Tensor:
        return self._paired(table, table) if self.half_tables else table

    def _turned(self, x: Tensor) -> Tensor:
        first, second = (x[..., ::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)
        return self._paired(-second, first)

    def _paired(self, first: Tensor, second: Tensor) -> Tensor:
        both = torch.stack([first, second], -1 if self.interleaved else -2)
        return both.reshape(*first.shape[:-1], 2 * first.shape[-1])


def _over_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).sum(0)
