"""Activations, their gradients, and the elementwise formula of each operation, in FP32."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32

from ..catalog.epilogues import ACTIVATIONS, OPERATIONS
from . import ptx
from .flow import Registers, Value, cases
from .ptx import add, fma, multiply

LOG2_E = math.log2(math.e)
# Every activation is exactly 0 or x from here on, and capping keeps inf * 0 away.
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
# gelu_tanh(x) = x * sigmoid(x * (LINEAR + CUBIC * x * x))
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def _normal_tail(fit: Sequence[float], distance: Value) -> Value:
    exponent: Value = fit[0]
    for coefficient in fit[1:]:
        exponent = fma(exponent, distance, coefficient)
    return ptx.exp2(exponent)


def _gelu(fit: Sequence[float], x: Value) -> Value:
    distance = ptx.capped_magnitude(x, SATURATED)
    return fma(-distance, _normal_tail(fit, distance), ptx.maximum(x, 0.0))


def _gelu_slope(fit: Sequence[float], x: Value) -> Value:
    distance = ptx.capped_magnitude(x, SATURATED)
    density = ptx.exp2(fma(multiply(x, x), -LOG2_E / 2, -math.log2(2 * math.pi) / 2))
    below_zero = fma(-distance, density, _normal_tail(fit, distance))
    return ptx.select(x < 0, below_zero, add(1.0, -below_zero))


def _sigmoid(x: Value, negative_log2_scale: Value = -LOG2_E) -> Value:
    return ptx.reciprocal(add(ptx.exp2(multiply(x, negative_log2_scale)), 1.0))


def _gelu_tanh_gate(x: Value) -> Value:
    return _sigmoid(x, fma(multiply(x, x), -LOG2_E * GELU_CUBIC, -LOG2_E * GELU_LINEAR))


def _gated_slope(x: Value, gate: Value, inner_slope: Value | None = None) -> Value:
    """Of x * gate, where gate = sigmoid(inner(x))."""
    outer = fma(-gate, gate, gate)
    return fma(outer if inner_slope is None else multiply(outer, inner_slope), x, gate)


def _gelu_tanh_slope(x: Value) -> Value:
    distance = ptx.capped_magnitude(x, SATURATED)
    inner_slope = fma(multiply(distance, distance), 3 * GELU_CUBIC, GELU_LINEAR)
    return _gated_slope(x, _gelu_tanh_gate(x), inner_slope)


@dataclass(frozen=True)
class Activation:
    forward: Callable[[Value], Value]
    # From the gradient of the output and the input.
    backward: Callable[[Value, Value], Value]


def _activation(name: str | None, dtype: str) -> Activation:
    def smooth(forward: Callable[[Value], Value], slope: Callable[[Value], Value]) -> Activation:
        return Activation(forward, lambda grad, x: multiply(grad, slope(x)))

    fit = WIDE_TAIL if dtype == "f32" else NARROW_TAIL
    return {
        None: Activation(lambda x: x, lambda grad, _: grad),
        "relu": Activation(
            lambda x: ptx.maximum(x, 0.0), lambda grad, x: ptx.select(x <= 0, Float32(0), grad)
        ),
        "gelu": smooth(partial(_gelu, fit), partial(_gelu_slope, fit)),
        "gelu_tanh": smooth(lambda x: multiply(x, _gelu_tanh_gate(x)), _gelu_tanh_slope),
        "silu": smooth(lambda x: multiply(x, _sigmoid(x)), lambda x: _gated_slope(x, _sigmoid(x))),
    }[name]


# One element's outputs from its inputs, in the order of TcEpilogue's comment.
FORMULAS: dict[str, Callable[..., tuple[Value, ...]]] = {
    "gemm": lambda act, pre: (act.forward(pre),),
    "gated_gemm": lambda act, gate, up: (multiply(act.forward(gate), up),),
    "activation_grad": lambda act, grad, pre: (act.backward(grad, pre),),
    "gate_grad": lambda act, grad, gate, up: (
        act.backward(multiply(grad, up), gate),
        multiply(grad, act.forward(gate)),
    ),
}


def evaluate(
    op: str, activation: Value, dtype: str, inputs: Sequence[Sequence[Value]]
) -> list[list[Value]]:
    """`op`'s formula under a run-time activation, on lists of words that hold `dtype`.

    A 16-bit result is thus computed from 16-bit inputs, as PyTorch's separate kernels do, and the
    bits are the same whether or not those inputs are saved for the backward pass.
    """
    count, op = len(inputs[0]), "gemm" if OPERATIONS[op].is_linear else op
    word_type = Float32 if dtype == "f32" else Int32
    outputs = [Registers(word_type, count) for _ in range(2 if op == "gate_grad" else 1)]
    for name in cases(activation, [(code, name) for name, code in ACTIVATIONS.items()]):
        if op == "gemm" and name is None:
            outputs[0].write(inputs[0])
            continue
        for index, words in enumerate(zip(*inputs, strict=True)):
            elements = zip(*(ptx.unpack(dtype, [word]) for word in words), strict=True)
            results = [FORMULAS[op](_activation(name, dtype), *element) for element in elements]
            for output, values in zip(outputs, zip(*results, strict=True), strict=True):
                output.write(ptx.pack(dtype, values), index)
    return [output.read() for output in outputs]
