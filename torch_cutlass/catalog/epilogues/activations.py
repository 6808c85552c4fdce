"""The activations that ops take by name. Their derivatives and all their code come from here."""

import math
from collections.abc import Callable

from .nodes import Node, erf, relu, sigmoid, tanh

GELU_CUBIC = 0.044715
QUICK_GELU_FACTOR = 1.702

# Built kernels know them by their place, so add at the end.
FORMULAS: dict[str, Callable[[Node], Node]] = {
    "relu": relu,
    "gelu": lambda x: x * (0.5 * (1 + erf(x * math.sqrt(0.5)))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + GELU_CUBIC * x**3))),
    "silu": lambda x: x * sigmoid(x),
    "relu2": lambda x: relu(x) ** 2,
    "quick_gelu": lambda x: x * sigmoid(QUICK_GELU_FACTOR * x),
}
CODES: dict[str | None, int] = {name: code for code, name in enumerate((None, *FORMULAS))}
