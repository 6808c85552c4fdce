"""Where a tensor's elements lie, with poison between and round them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .draws import Draw

# A NaN in every floating-point type.
POISON = 0xFF
GUARD_BYTES = 1024
ORDERS = ("rows", "columns", "channels_last", "reversed")
Shape = tuple[int, ...]


def extent(shape: Shape, strides: Shape) -> int:
    """Elements from the first to the last."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return last + 1 if all(shape) else 0


def plain_bits(x: Tensor) -> Tensor:
    """Not every type of one byte can be copied with strides."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


@dataclass(frozen=True)
class Layout:
    shape: Shape
    dtype: torch.dtype
    strides: Shape
    # Elements from an aligned address.
    offset: int = 0
    # The axes of stride 0.
    repeats: Shape = ()
    is_neg: bool = False
    is_conj: bool = False

    @property
    def nbytes(self) -> int:
        """With a guard band on each side, and to the next aligned address."""
        size = (self.offset + extent(self.shape, self.strides)) * self.dtype.itemsize
        return size + -size % 512 + 2 * GUARD_BYTES

    def stored(self, block: Tensor) -> Tensor:
        """What memory holds, in a block of `nbytes` bytes."""
        flat = block[GUARD_BYTES + self.offset * self.dtype.itemsize :].view(self.dtype)
        return flat.as_strided(self.shape, self.strides)

    def view(self, block: Tensor) -> Tensor:
        x = self.stored(block)
        x = x._neg_view() if self.is_neg else x
        return x.conj() if self.is_conj else x

    def distinct(self, x: Tensor) -> Tensor:
        for axis in self.repeats:
            x = x.narrow(axis, 0, 1)
        return x

    def write(self, block: Tensor, values: Tensor) -> None:
        values = self.distinct(values)
        values = -values if self.is_neg else values
        values = (values.conj() if self.is_conj else values).to(self.dtype)
        plain_bits(self.distinct(self.stored(block))).copy_(plain_bits(values))

    def holding(self, x: Tensor) -> Tensor:
        """A copy of `x` on its own device."""
        block = torch.full((self.nbytes,), POISON, dtype=torch.uint8, device=x.device)
        self.write(block, x)
        return self.view(block)


def draw_layout(
    draw: Draw,
    name: str,
    shape: Shape,
    dtype: torch.dtype,
    order: str = "rows",
    may_repeat: bool = True,
) -> Layout:
    """`order` is the usual one for this argument."""
    rank = len(shape)
    others = [each for each in ORDERS[: 2 * rank - 2 if rank > 1 else 0] if each != order]
    order = draw.pick(f"{name}.order", (order, *others), 0.35)
    pad = draw.pick(f"{name}.pad", (0, "aligned", "aligned", "aligned", 1, 2, 4, 8), 0.3)
    stride = draw.pick(f"{name}.step", (1, 2, 3), 0.06)
    offset = draw.pick(f"{name}.offset", (0, 1, 1, 2, 3, 4, 8, 16), 0.15)
    # The stride of an axis of size 1 means nothing, and so may be anything.
    idle = draw.pick(f"{name}.idle", (None, 0, 1, 7), 0.3) if 1 in shape else None
    long_axes = [axis for axis, size in enumerate(shape) if size > 1 and may_repeat]
    repeat = draw.pick(f"{name}.repeat", (None, *long_axes, *["all"] * bool(long_axes)), 0.06)
    repeats = tuple(axis for axis in long_axes if repeat in (axis, "all"))

    strides = [0] * rank
    for axis in _inner_first(order, rank):
        if axis not in repeats:
            strides[axis] = idle if shape[axis] == 1 and idle is not None else stride
            stride *= max(shape[axis], 1)
            stride += (-stride % 16 or 16) if pad == "aligned" else pad
    can_negate = dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)
    is_neg = can_negate and draw.flag(f"{name}.neg", 0.05)
    is_conj = dtype.is_complex and draw.flag(f"{name}.conj", 0.3)
    return Layout(shape, dtype, tuple(strides), offset, repeats, is_neg, is_conj)


def _inner_first(order: str, rank: int) -> list[int]:
    axes = list(reversed(range(rank)))
    if rank < 2 or order == "rows":
        return axes
    if order == "columns":
        return [axes[1], axes[0], *axes[2:]]
    return [1, *axes[:-2], 0] if order == "channels_last" else axes[::-1]
