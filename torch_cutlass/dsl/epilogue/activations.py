"""Faster or shorter forms of activations and their slopes, in FP32."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from cutlass import Float32

from ...catalog.epilogues import activations
from ...catalog.epilogues.evaluation import Ops
from .. import ptx
from ..control_flow import Value, cases
from ..fp32_math import LOG2_E, NARROW_TAIL, SATURATED, WIDE_TAIL, Number, normal_tail, sigmoid
from ..ptx import add, fma, multiply

# gelu_tanh(x) = x * sigmoid(x * (LINEAR + CUBIC * x * x))
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = activations.GELU_CUBIC * GELU_LINEAR
SWISH, SWISHES = "swish", ("silu", "quick_gelu")


def _gelu(fit: Sequence[float], x: Value) -> Value:
    distance = ptx.capped_magnitude(x, SATURATED)
    return fma(-distance, normal_tail(fit, distance), ptx.maximum(x, 0.0))


def _gelu_slope(fit: Sequence[float], x: Value) -> Value:
    distance = ptx.capped_magnitude(x, SATURATED)
    density = ptx.exp2(fma(multiply(x, x), -LOG2_E / 2, -math.log2(2 * math.pi) / 2))
    below_zero = fma(-distance, density, normal_tail(fit, distance))
    return ptx.select(x < 0, below_zero, add(1.0, -below_zero))


def _gelu_tanh_gate(x: Value) -> Value:
    return sigmoid(x, fma(multiply(x, x), -LOG2_E * GELU_CUBIC, -LOG2_E * GELU_LINEAR))


def _gelu_tanh_slope(x: Value) -> Value:
    distance = ptx.capped_magnitude(x, SATURATED)
    inner_slope = fma(multiply(distance, distance), 3 * GELU_CUBIC, GELU_LINEAR)
    gate = _gelu_tanh_gate(x)
    return fma(multiply(fma(-gate, gate, gate), inner_slope), x, gate)


def switch(code: Value) -> Iterator[str | None]:
    """An arm for each activation. Both x * sigmoid(factor * x) share the last, to save code."""
    arms = [(x, name) for name, x in activations.CODES.items() if name not in SWISHES]
    return cases(code, [*arms, (-1, SWISH)])


def activation_ops(is_wide: bool, code: Value) -> Ops:
    """These beat their formulas, in speed or at infinity. A 16-bit result takes a shorter fit."""

    def factor(scale: float) -> Value:
        is_silu = code == activations.CODES["silu"]
        return ptx.select(is_silu, Float32(scale), scale * activations.QUICK_GELU_FACTOR)

    def swish(x: Number) -> Number:
        return x * Number(sigmoid(Float32(x.value), factor(-LOG2_E)))

    def swish_slope(x: Value) -> Value:
        gate = sigmoid(x, factor(-LOG2_E))
        return fma(fma(-gate, gate, gate), multiply(x, factor(1.0)), gate)

    def smooth(
        name: str, forward: Callable[[Value], Value], slope: Callable[[Value], Value]
    ) -> Ops:
        return {
            name: lambda x: Number(forward(Float32(x.value))),
            f"{name}_grad": lambda grad, x: grad * Number(slope(Float32(x.value))),
        }

    fit = WIDE_TAIL if is_wide else NARROW_TAIL
    return {
        **smooth("gelu", partial(_gelu, fit), partial(_gelu_slope, fit)),
        **smooth("gelu_tanh", lambda x: multiply(x, _gelu_tanh_gate(x)), _gelu_tanh_slope),
        SWISH: swish,
        f"{SWISH}_grad": lambda grad, x: grad * Number(swish_slope(Float32(x.value))),
    }
