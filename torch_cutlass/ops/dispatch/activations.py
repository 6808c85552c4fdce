"""The activations and their derivatives in PyTorch's ops, which autograd can differentiate."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...catalog.epilogues.activations import FORMULAS
from ...catalog.epilogues.evaluation import evaluate
from ...catalog.epilogues.nodes import Node, apply
from .autograd import may_be_differentiated
from .torch_nodes import torch_ops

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


def by_formula(name: str) -> Activation:
    def run(op: str, *tensors: Tensor) -> Tensor:
        wide = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]
        known = {Node("input", (), index): x for index, x in enumerate(wide)}
        exact: Tensor = evaluate([apply(op, *known, value=name)], torch_ops(wide[-1]), known)[0]
        return exact.to(tensors[0].dtype)

    return Activation(partial(run, "activate"), partial(run, "activate_grad"))


def _silu_backward(grad: Tensor, pre: Tensor) -> Tensor:
    if may_be_differentiated(grad, pre):  # PyTorch's fused kernel has no derivative.
        return _SILU.backward(grad, pre)
    fused: Tensor = aten.silu_backward(grad, pre)
    return fused


def _relu2(pre: Tensor) -> Tensor:
    rectified = torch.relu(pre)
    return rectified * rectified


def _relu2_backward(grad: Tensor, pre: Tensor) -> Tensor:
    masked: Tensor = aten.threshold_backward(grad * pre * 2, pre, 0)
    return masked


_SILU = by_formula("silu")
# These take fewer of PyTorch's kernels than their formulas.
_FUSED = {
    "relu": Activation(torch.relu, partial(aten.threshold_backward, threshold=0)),
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
    "silu": Activation(functional.silu, _silu_backward),
    "relu2": Activation(_relu2, _relu2_backward),
}
ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(lambda pre: pre, lambda grad, pre: grad),
    **{name: _FUSED.get(name) or by_formula(name) for name in FORMULAS},
}


def gate_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradients of `act(gate) * up`, for backward passes.

    `run_epilogue` would cost them host time, and under `batch_invariant` fix a compiled graph's M.
    """
    forward, backward = ACTIVATIONS[activation]
    return backward(grad * up, gate), grad * forward(gate)
