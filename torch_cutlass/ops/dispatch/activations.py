"""The activations and their derivatives in PyTorch's ops, which autograd can differentiate."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...catalog.activations import FORMULAS, Functions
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


def _step(pre: Tensor) -> Tensor:
    return (pre > 0).to(pre.dtype)


def by_formula(name: str) -> Activation:
    functions = Functions(torch.relu, _step, torch.exp, torch.erf, torch.tanh, torch.sigmoid)

    def evaluate(pre: Tensor, part: int) -> Tensor:
        wide = pre.to(torch.promote_types(pre.dtype, torch.float32))
        exact: Tensor = FORMULAS[name](wide, functions)[part]
        return exact

    return Activation(
        lambda pre: evaluate(pre, 0).to(pre.dtype),
        lambda grad, pre: (grad * evaluate(pre, 1)).to(grad.dtype),
    )


def _silu_backward(grad: Tensor, pre: Tensor) -> Tensor:
    if may_be_differentiated(grad, pre):  # PyTorch's fused kernel has no derivative.
        return _SILU.backward(grad, pre)
    fused: Tensor = aten.silu_backward(grad, pre)
    return fused


_SILU = by_formula("silu")
# PyTorch has one kernel for each of these.
_FUSED = {
    "relu": Activation(torch.relu, partial(aten.threshold_backward, threshold=0)),
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
    "silu": Activation(functional.silu, _silu_backward),
}
ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(lambda pre: pre, lambda grad, pre: grad),
    **{name: _FUSED.get(name) or by_formula(name) for name in FORMULAS},
}


def gate_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradients of `act(gate) * up`."""
    forward, backward = ACTIVATIONS[activation]
    return backward(grad * up, gate), grad * forward(gate)
