"""Each spatial axis as the kernels see it. TcConvAxis has the formulas."""

from math import gcd
from typing import NamedTuple

from ..matrices import ceil_div
from .form import Form, Ints


class Window(NamedTuple):
    x_size: int = 1
    y_size: int = 1
    weight_size: int = 1
    taps: int = 1
    start: int = 0
    stride: int = 1
    dilation: int = 1
    first_tap: int = 0
    tap_step: int = 1

    @property
    def overhang(self) -> int:
        """How far the last window starts past the last place of `x`."""
        return self.start + (self.y_size - 1) * self.stride - (self.x_size - 1)


class Phase(NamedTuple):
    """The window of every `step`th place of the result, from `first` on."""

    window: Window = Window()
    first: int = 0
    step: int = 1


def phases_of(form: Form, x: Ints, y: Ints, weight: Ints) -> list[list[Phase]]:
    """Of each of three axes, from the sizes along them. A launch takes one phase of each."""
    missing = 3 - len(form.stride)
    sizes = (each[missing:] for each in (x, y, weight))
    axes = zip(*sizes, form.before, form.stride, form.dilation, strict=True)
    phases = _transposed if form.transposed else _forward
    return [[Phase()]] * missing + [phases(*axis) for axis in axes]


def _forward(x: int, y: int, taps: int, before: int, stride: int, dilation: int) -> list[Phase]:
    return [Phase(Window(x, y, taps, taps, -before, stride, dilation))]


def _transposed(x: int, y: int, taps: int, before: int, stride: int, dilation: int) -> list[Phase]:
    """Places that are a stride apart meet the same taps, and so multiply no inserted zeros."""
    common, phases = gcd(stride, dilation), []
    for first in range(min(stride, y)):
        met = [tap for tap in range(taps) if (first + before - tap * dilation) % stride == 0]
        # The last tap reads the earliest place of `x`.
        last = max(met, default=0)
        start = (first + before - last * dilation) // stride if met else 0
        sizes = (x, ceil_div(y - first, stride), taps, len(met))
        window = Window(*sizes, start, 1, dilation // common, last, -stride // common)
        phases.append(Phase(window, first, stride))
    return phases
