"""The activations and their derivatives in PyTorch's ops, which autograd can differentiate."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .autograd import may_be_differentiated

aten = torch.ops.aten


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    # Takes `grad` and `pre` to `grad * forward'(pre)`.
    backward: Callable[[Tensor, Tensor], Tensor]


def _gelu(approximate: str) -> Activation:
    return Activation(
        partial(functional.gelu, approximate=approximate),
        partial(aten.gelu_backward, approximate=approximate),
    )


def _silu_backward(grad: Tensor, pre: Tensor) -> Tensor:
    if may_be_differentiated(grad, pre):  # PyTorch's fused kernel has no derivative.
        sigmoid = pre.sigmoid()
        return grad * sigmoid * (1 + pre * (1 - sigmoid))
    fused: Tensor = aten.silu_backward(grad, pre)
    return fused


ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(lambda pre: pre, lambda grad, pre: grad),
    "relu": Activation(torch.relu, partial(aten.threshold_backward, threshold=0)),
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
    "silu": Activation(functional.silu, _silu_backward),
}


def gate_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradients of `act(gate) * up`."""
    forward, backward = ACTIVATIONS[activation]
    return backward(grad * up, gate), grad * forward(gate)
