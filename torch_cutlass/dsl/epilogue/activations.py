"""Activations, their gradients, and the elementwise formula of each operation, in FP32."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32

from ...catalog import activations
from ...catalog.operations import OPERATIONS
from .. import ptx
from ..control_flow import Registers, Value, cases
from ..fp32_math import (
    FUNCTIONS,
    LOG2_E,
    NARROW_TAIL,
    SATURATED,
    WIDE_TAIL,
    Number,
    normal_tail,
    sigmoid,
)
from ..ptx import add, fma, multiply

# gelu_tanh(x) = x * sigmoid(x * (LINEAR + CUBIC * x * x))
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = activations.GELU_CUBIC * GELU_LINEAR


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


@dataclass(frozen=True)
class Activation:
    forward: Callable[[Value], Value]
    # From the gradient of the output and the input.
    backward: Callable[[Value, Value], Value]


def _activation(name: str | None, dtype: str) -> Activation:
    def smooth(forward: Callable[[Value], Value], slope: Callable[[Value], Value]) -> Activation:
        return Activation(forward, lambda grad, x: multiply(grad, slope(x)))

    def by_formula(part: int) -> Callable[[Value], Value]:
        return lambda x: activations.FORMULAS[str(name)](Number(x), FUNCTIONS)[part].value

    fit = WIDE_TAIL if dtype == "f32" else NARROW_TAIL
    # These beat their formulas, in speed or at infinity.
    by_hand = {
        None: Activation(lambda x: x, lambda grad, _: grad),
        "relu": Activation(by_formula(0), lambda grad, x: ptx.select(x <= 0, Float32(0), grad)),
        "gelu": smooth(partial(_gelu, fit), partial(_gelu_slope, fit)),
        "gelu_tanh": smooth(lambda x: multiply(x, _gelu_tanh_gate(x)), _gelu_tanh_slope),
    }
    return by_hand.get(name) or smooth(by_formula(0), by_formula(1))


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
    for name in cases(activation, [(code, name) for name, code in activations.CODES.items()]):
        if op == "gemm" and name is None:
            outputs[0].write(inputs[0])
            continue
        for index, words in enumerate(zip(*inputs, strict=True)):
            elements = zip(*(ptx.unpack(dtype, [word]) for word in words), strict=True)
            results = [FORMULAS[op](_activation(name, dtype), *element) for element in elements]
            for output, values in zip(outputs, zip(*results, strict=True), strict=True):
                output.write(ptx.pack(dtype, values), index)
    return [output.read() for output in outputs]
