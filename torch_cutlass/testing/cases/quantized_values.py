"""Narrow operands and scales whose product no order of summation can change."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ...planner.matrices import ceil_div
from .case import Size

# The rows and columns of an operand that share a scale, where 0 is all of them.
Block = tuple[int, int]
WHOLE: Block = (0, 0)


@dataclass(frozen=True)
class Factor:
    """An operand that stands for `(integers * unit - zeros) * scales`."""

    low: int = -1
    high: int = 1
    # None if it has no scales.
    block: Block | None = None
    unit: float = 1
    # The scales are this, half of it and twice it.
    scale: float = 1
    # None draws them.
    zero: int | None = 0


@dataclass(frozen=True)
class Drawn:
    """In FP32, on the CPU."""

    values: Tensor
    scales: Tensor
    zeros: Tensor


@cache
def draw(factor: Factor, rows: int, columns: int) -> Drawn:
    generator = torch.Generator().manual_seed(rows)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=generator, dtype=torch.float32)

    extents = zip((rows, columns), factor.block or WHOLE, strict=True)
    blocks = [ceil_div(size, extent or size) for size, extent in extents]
    exponents = integers(-1, 1, *blocks) if factor.block else torch.zeros(blocks)
    # A lone scale of 1 would hide a kernel that ignores it.
    exponents[0, 0] = factor.block is not None
    zeros = integers(0, 15, *blocks) if factor.zero is None else torch.full(blocks, factor.zero)
    values = integers(factor.low, factor.high, rows, columns).mul_(factor.unit)
    return Drawn(values, factor.scale * 2**exponents, zeros)


@cache
def exact_product(a: Factor, b: Factor, size: Size) -> Tensor:
    """On the CPU, so that a sanitizer sees no GPU work but ours. FP32 holds every partial sum."""
    return _meaning(a, size.m, size.k) @ _meaning(b, size.k, size.n)


def _meaning(factor: Factor, rows: int, columns: int) -> Tensor:
    drawn = draw(factor, rows, columns)

    def spread(blocks: Tensor) -> Tensor:
        for axis, extent in enumerate(factor.block or WHOLE):
            blocks = blocks.repeat_interleave(extent, axis) if extent > 1 else blocks
        return blocks[:rows, :columns]

    return (drawn.values - spread(drawn.zeros)).mul_(spread(drawn.scales))
