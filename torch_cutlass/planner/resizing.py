"""Guesses a traced call's axes at another size. A wrong guess costs only time: guards reject it."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from .matrices import round_up
from .tracing import AXIS, EQ, FUNCTIONS, Symbol, Trace

# A padded stride is taken to be a multiple of this.
PADDING = 16


class Resizer:
    """Changes one size, and with it those that the op's checks found equal to a function of it."""

    def __init__(self, trace: Trace, size: Symbol, ranks: Sequence[int]) -> None:
        """Node i of a trace is the call's axis word i: a size if i is even, and else a stride."""
        self._trace, self._size = trace, size.index
        self._axes = trace.values[: len(trace.axes)]
        self._tensors = list(pairwise(accumulate((2 * rank for rank in ranks), initial=0)))
        # The nodes that change, and for a size the node that it equals.
        self._moving: dict[int, int | None] = {size.index: None}
        known = 0
        while known < len(self._moving):
            known = len(self._moving)
            self._spread()
        self._sizes = [index for index in self._moving if index < len(self._axes)]

    def axes(self, size: int) -> list[int]:
        axes = list(self._axes)
        for index in self._sizes:
            axes[index] = self._value(index, size)
        for start, end in self._tensors:
            if axes[start:end] != self._axes[start:end]:
                axes[start + 1 : end : 2] = _strides(self._axes[start:end], axes[start:end:2])
        return axes

    def _spread(self) -> None:
        trace, moving = self._trace, self._moving
        for index, (opcode, x, y) in enumerate(trace.nodes[: trace.selector_length]):
            if opcode not in FUNCTIONS or not (x in moving or y in moving):
                continue
            moving.setdefault(index, None)
            free, other = (y, x) if x in moving else (x, y)
            is_size = trace.nodes[free][0] == AXIS and free % 2 == 0
            if opcode == EQ and trace.values[index] and is_size:
                moving.setdefault(free, other)

    def _value(self, index: int, size: int) -> Any:
        if index == self._size:
            return size
        if index not in self._moving:
            return self._trace.values[index]
        if (equal := self._moving[index]) is not None:
            return self._value(equal, size)
        opcode, x, y = self._trace.nodes[index]
        return FUNCTIONS[opcode](self._value(x, size), self._value(y, size))


def _strides(old: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """For new sizes, in the order of the old sizes and strides, and padded where those were."""
    old_sizes, strides = old[::2], list(old[1::2])
    old_span = span = 1
    for axis in sorted(range(len(sizes)), key=lambda i: (strides[i], old_sizes[i] == 1, -i)):
        stride = strides[axis]
        if not stride:
            continue
        if span != old_span or stride < old_span:
            strides[axis] = round_up(span, PADDING if stride > old_span else 1)
        old_span, span = max(old_span, stride * old_sizes[axis]), strides[axis] * sizes[axis]
    return strides
