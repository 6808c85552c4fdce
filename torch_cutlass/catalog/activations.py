"""The activations, as formulas that tensors, the DSL's registers and graph patterns all evaluate.

A new one is a row of FORMULAS, and the same row in csrc/launcher/activations.cuh.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

# Whatever has +, - and *, among its own kind and with floats.
Number: TypeAlias = Any


class Functions(NamedTuple):
    """What a formula may call."""

    relu: Callable[[Number], Number]
    # 0 where x <= 0, and 1 elsewhere.
    step: Callable[[Number], Number]
    exp: Callable[[Number], Number]
    erf: Callable[[Number], Number]
    tanh: Callable[[Number], Number]
    sigmoid: Callable[[Number], Number]


GELU_CUBIC = 0.044715


def _gelu(x: Number, f: Functions) -> tuple[Number, Number]:
    distribution = 0.5 * (1 + f.erf(x * math.sqrt(0.5)))
    density = f.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return x * distribution, distribution + x * density


def _gelu_tanh(x: Number, f: Functions) -> tuple[Number, Number]:
    scale = math.sqrt(2 / math.pi)
    tanh = f.tanh(scale * (x + GELU_CUBIC * x * x * x))
    slope = scale * (1 + 3 * GELU_CUBIC * x * x) * (1 - tanh * tanh)
    return 0.5 * x * (1 + tanh), 0.5 * (1 + tanh + x * slope)


def _silu(x: Number, f: Functions) -> tuple[Number, Number]:
    gate = f.sigmoid(x)
    return x * gate, gate + (gate + -gate * gate) * x


# Each gives the value and the slope. Built kernels know them by their place, so add at the end.
FORMULAS: dict[str, Callable[[Number, Functions], tuple[Number, Number]]] = {
    "relu": lambda x, f: (f.relu(x), f.step(x)),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": _silu,
}
CODES: dict[str | None, int] = {name: code for code, name in enumerate((None, *FORMULAS))}
