"""All of a convolution but its tensors. The launcher takes no lists, so it travels as text."""

from ast import literal_eval
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ..views import packed_strides

Ints = tuple[int, ...]


class Form(NamedTuple):
    """With an exact `after`, one form serves a convolution, its transpose and its wgrad."""

    # The public op, for errors.
    op: str
    stride: Ints
    # Padding. `after` is negative where the last window ends short of the input's end.
    before: Ints
    after: Ints
    dilation: Ints
    groups: int
    transposed: bool
    # The result's memory format.
    channels_last: bool
    activation: str | None = None
    # Set only for a weight gradient.
    filter_size: Ints = ()
    bits: int = 8
    out_bits: int = 8

    def spans(self, taps: Sequence[int]) -> list[int]:
        return [step * (count - 1) + 1 for step, count in zip(self.dilation, taps, strict=True)]

    def result_shape(self, x: Sequence[int], weight: Sequence[int]) -> Ints:
        axes = zip(x[2:], self.spans(weight[2:]), self.stride, self.before, self.after, strict=True)
        if self.transposed:
            sizes = [(size - 1) * step + span - lo - hi for size, span, step, lo, hi in axes]
            return x[0], weight[1] * self.groups, *sizes
        sizes = [(size + lo + hi - span) // step + 1 for size, span, step, lo, hi in axes]
        return x[0], weight[0], *sizes

    def weight_shape(self, x: Sequence[int], grad: Sequence[int]) -> Ints:
        return grad[1], x[1] // self.groups, *self.filter_size

    def result_strides(self, shape: Ints) -> Ints:
        if not self.channels_last:
            return packed_strides(shape)
        outer, *spatial, channel = packed_strides((shape[0], *shape[2:], shape[1]))
        return outer, channel, *spatial


@lru_cache(maxsize=4096)
def written(form: Form) -> str:
    return repr(tuple(form)).replace(" ", "")


@lru_cache(maxsize=4096)
def read(text: str) -> Form:
    return Form(*literal_eval(text))


def is_channels_last(strides: Sequence[int]) -> bool:
    """Takes strides with a batch axis. False where axes of size 1 make both formats fit."""
    return bool(0 < strides[1] <= strides[-1] and strides[1] < strides[2])
