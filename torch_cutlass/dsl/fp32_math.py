"""FP32 arithmetic for the formulas of catalog/activations.py, with each rounding spelled out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Float32

from ..catalog.activations import Functions
from . import ptx
from .control_flow import Value
from .ptx import add, fma, multiply

LOG2_E = math.log2(math.e)
# A normal tail is exactly 0 from here on, and capping keeps inf * 0 away.
SATURATED = 16.0
# Minimax fits of log2(P(Z > t)) for a normal Z, highest power first. They cost a fraction of erf,
# and keep their relative accuracy in the tail. The probability comes out within 4e-6 for 16-bit
# results, which is below their rounding, and within 8e-8 for FP32.
NARROW_TAIL = (
    -4.098704376e-04,
    6.771162152e-03,
    -5.139374733e-02,
    -4.600658417e-01,
    -1.150930405,
    -1.0,
)
WIDE_TAIL = (
    *(-8.853307349e-07, 1.541145139e-05, -7.074919267e-05, -4.153491755e-04, 7.419260684e-03),
    *(-5.272978544e-02, -4.591388702e-01, -1.151111722, -1.0),
)


def normal_tail(fit: Sequence[float], distance: Value) -> Value:
    exponent: Value = fit[0]
    for coefficient in fit[1:]:
        exponent = fma(exponent, distance, coefficient)
    return ptx.exp2(exponent)


def sigmoid(x: Value, negative_log2_scale: Value = -LOG2_E) -> Value:
    return ptx.reciprocal(add(ptx.exp2(multiply(x, negative_log2_scale)), 1.0))


@dataclass(frozen=True)
class Number:
    """A register, or a product of two that is not yet rounded, so that a sum can fuse it."""

    first: Value
    second: Value = None

    @property
    def value(self) -> Value:
        return self.first if self.second is None else multiply(self.first, self.second)

    def __mul__(self, other: "Number | float") -> "Number":
        return Number(self.value, _number(other).value)

    def __add__(self, other: "Number | float") -> "Number":
        addend = _number(other)
        if self.second is not None:
            return Number(fma(self.first, self.second, addend.value))
        return Number(add(self.first, addend.first)) if addend.second is None else addend + self

    __rmul__, __radd__ = __mul__, __add__

    def __neg__(self) -> "Number":
        return Number(-self.first, self.second)

    def __sub__(self, other: "Number | float") -> "Number":
        return self + -other

    def __rsub__(self, other: float) -> "Number":
        return -self + other


def _number(term: Number | float) -> Number:
    return term if isinstance(term, Number) else Number(float(term))


def _erf(x: Value) -> Value:
    tail = normal_tail(WIDE_TAIL, ptx.capped_magnitude(multiply(x, math.sqrt(2)), SATURATED))
    magnitude = fma(tail, -2.0, 1.0)
    return ptx.select(x < 0, -magnitude, magnitude)


def _of_numbers(function: Callable[[Value], Value]) -> Callable[[Number], Number]:
    return lambda x: Number(function(x.value))


FUNCTIONS = Functions(
    relu=_of_numbers(lambda x: ptx.maximum(x, 0.0)),
    step=_of_numbers(lambda x: ptx.select(x <= 0, Float32(0), 1.0)),
    exp=_of_numbers(lambda x: ptx.exp2(multiply(x, LOG2_E))),
    erf=_of_numbers(_erf),
    tanh=_of_numbers(lambda x: fma(sigmoid(x, -2 * LOG2_E), 2.0, -1.0)),
    sigmoid=_of_numbers(sigmoid),
)
