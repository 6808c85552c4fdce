"""An MLP's hidden values from its first product, `pre`, whose halves may be a gate and its up."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from .activations import ACTIVATIONS, gate_backward

Halves = Literal["gate_first", "up_first"]
# The step of a slice that takes the two halves to gate and up, and back.
HALF_STEPS = {"gate_first": 1, "up_first": -1}


def hidden_of(pre: Tensor, activate: Callable[[Tensor], Tensor], halves: str | None) -> Tensor:
    if halves is None:
        return activate(pre)
    gate, up = pre.chunk(2, -1)[:: HALF_STEPS[halves]]
    return activate(gate) * up


def gradient_of_pre(grad: Tensor, pre: Tensor, activation: str, halves: str | None) -> Tensor:
    """From that of the hidden values."""
    if halves is None:
        return ACTIVATIONS[activation].backward(grad, pre)
    gate, up = pre.chunk(2, -1)[:: HALF_STEPS[halves]]
    return torch.cat(gate_backward(grad, gate, up, activation)[:: HALF_STEPS[halves]], -1)
