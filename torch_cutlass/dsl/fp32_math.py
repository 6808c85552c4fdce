"""An epilogue's arithmetic in FP32, with each rounding spelled out."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..catalog.epilogues.evaluation import Ops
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

    def __neg__(self) -> "Number":
        return Number(-self.first, self.second)

    def __sub__(self, other: "Number | float") -> "Number":
        return self + -other


def _number(term: Number | float) -> Number:
    return term if isinstance(term, Number) else Number(float(term))


def _on_values(function: Callable[..., Value], *args: Number) -> Number:
    return Number(function(*(Float32(x.value) for x in args)))


def _divide(x: Number, y: Number) -> Number:
    """By a constant it multiplies, as PyTorch's CUDA kernels do."""
    if isinstance(y.first, float) and y.second is None and 1e-30 < abs(y.first) < 1e30:
        return x * (1 / y.first)
    return Number(ptx.float_op("div.rn", x.value, y.value))


def _compare(relation: Callable[[Value, Value], Value], *args: Value) -> Value:
    return relation(*(Float32(x.value) if isinstance(x, Number) else x for x in args))


def _to_float(x: Value) -> Number:
    return Number(ptx.select(x, Float32(1), 0.0) if isinstance(x, Boolean) else Float32(x))


_INSTRUCTIONS = {
    "abs": "abs",
    "maximum": "max.NaN",
    "minimum": "min.NaN",
    "floor": "cvt.rmi.f32",
    "nearest": "cvt.rni.f32",
    "sqrt": "sqrt.rn",
    "rsqrt": "rsqrt.approx",
}
# From libdevice, at its full accuracy.
_LIBRARY = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "pow")

# An epilogue's nodes, for one element. Floats are Numbers, and the others the DSL's own values.
OPS: Ops = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg")},
    **{op: partial(_compare, getattr(operator, op)) for op in ("lt", "le", "eq")},
    **{op: partial(_on_values, partial(ptx.float_op, x)) for op, x in _INSTRUCTIONS.items()},
    **{op: partial(_on_values, getattr(cute.math, op)) for op in _LIBRARY},
    "div": _divide,
    "relu": partial(_on_values, lambda x: ptx.maximum(x, 0.0)),
    "exp2": partial(_on_values, ptx.exp2),
    "sigmoid": partial(_on_values, sigmoid),
    "where": lambda condition, x, y: Number(ptx.select(condition, Float32(x.value), y.value)),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "to_float": _to_float,
    "constant": Number,
    "integer": lambda number: Int32(number) if abs(number) < 1 << 31 else Int64(number),
    "bool": Boolean,
}
# For the int32 sums of a linear epilogue, whose bits lie in FP32 registers. Its sums all have a
# product on the left.
INTEGER_OPS: Ops = {
    "mul": lambda x, factor: Number(x.first, factor.first),
    "add": lambda x, y: Number(ptx.integer_fma(x.first, x.second, y.first)),
    "activate": lambda x: x,
    "bool": Boolean,
}
