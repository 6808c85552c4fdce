"""The steps that a fused block runs in place of its own code.

They hold names and no modules, so a copy of the block runs its own children.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.converted.choice import is_dense, why_keep
from ..nn.converted.interception import (
    genuine,
    only_runs_forward,
    why_all_are_intercepted,
)
from ..nn.converted.layers import ConvertedConv1D, ConvertedLinear
from ..ops.dense.linear import linear
from ..ops.fused.gated_gemm import gated_gemm
from ..ops.fused.mlp import GATED_MLP, MLP
from .activations import Activation

_LAYER_FORWARDS = (ConvertedLinear.forward, ConvertedConv1D.forward)
_DROPOUT, _IDENTITY = genuine(nn.Dropout, "forward"), genuine(nn.Identity, "forward")


def is_plain_layer(layer: Any) -> bool:
    """Whether `layer` is converted, and its parameters are all that it would multiply by."""
    is_converted = getattr(type(layer), "forward", None) in _LAYER_FORWARDS
    return is_converted and layer.plain_parameters() is not None


def _outputs_if_fusable(layer: Any, takes_bias: bool) -> int | None:
    """The layer's output features, if its call is only a product that an epilogue can follow."""
    is_converted = getattr(type(layer), "forward", None) in _LAYER_FORWARDS
    if not (is_converted and (parameters := layer.plain_parameters())):
        return None
    original, forward = layer.cutlass_replaces
    shape, bias = parameters["weight"].shape, parameters["bias"]
    # `F.linear` also takes a vector as its weight, and a bias that broadcasts.
    if original.forward is not forward or len(shape) != 2:
        return None
    outputs: int = shape[0 if layer.k_major else 1]
    return outputs if bias is None or (takes_bias and bias.shape == (outputs,)) else None


def _operands(layers: list[Any], x: Tensor) -> list[Any] | None:
    """Each layer's (N, K) weight and its bias in turn, or None if PyTorch is to run any layer."""
    operands, allowed = [], None
    for layer in layers:
        weight, bias = layer._parameters["weight"], layer._parameters["bias"]
        settings = layer.cutlass_replace_all, layer.k_major
        # Then only the parameters' classes can change the answer. In float32 their sizes can too.
        if settings == allowed and weight.dtype is not torch.float32:
            if not is_dense(weight) or not (bias is None or is_dense(bias)):
                return None
        elif why_keep(x, weight, bias, *settings):
            return None
        allowed = settings
        operands += [weight if settings[1] else weight.t(), bias]
    return operands


def _is_idle(module: Any) -> bool:
    forward = getattr(type(module), "forward", None)
    is_off = forward is _DROPOUT and not (module.training and module.p > 0)
    return (is_off or forward is _IDENTITY) and only_runs_forward(module)


@dataclass(frozen=True)
class Call:
    """Calls a child as the block's own code does."""

    name: str

    def run(self, block: nn.Module, x: Any) -> Any:
        return getattr(block, self.name)(x)


@dataclass(frozen=True)
class Fusion:
    """`down(between(activation(first(x)) * up(x)))`. Only `first` and `activation` are needed."""

    activation: Activation
    # The names of `first`, `up` and `down`, as far as there are such layers.
    layers: tuple[str, ...]
    has_up: bool = False
    has_down: bool = False
    between: tuple[str, ...] = ()

    def __str__(self) -> str:
        gate = f" * {self.layers[1]}" if self.has_up else ""
        hidden = f"{self.activation.name}({self.layers[0]}){gate}"
        return f"{self.layers[-1]}({hidden})" if self.has_down else hidden

    def holds_for(self, block: nn.Module) -> bool:
        children, has_up = block._modules, self.has_up
        layers: list[Any] = [children.get(name) for name in self.layers]
        outputs = [_outputs_if_fusable(layer, not has_up) for layer in layers]
        # With another number of outputs, the gate's product would broadcast.
        if None in outputs or (has_up and outputs[0] != outputs[1]) or why_all_are_intercepted():
            return False
        return self.activation.holds_for(block, *layers)

    def run(self, block: nn.Module, x: Tensor) -> Tensor:
        children: dict[str, Any] = block._modules
        layers, activation = [children[name] for name in self.layers], self.activation
        between = [getattr(block, name) for name in self.between] if self.between else ()
        if (operands := _operands(layers, x)) is None:
            hidden = activation.unfused(block, layers[0](x))
            hidden = hidden * layers[1](x) if self.has_up else hidden
        elif self.has_down and (not between or all(_is_idle(module) for module in between)):
            if self.has_up:
                return GATED_MLP(x, *operands[::2], activation=activation.name)
            return MLP(x, *operands, activation=activation.name)
        elif self.has_up:
            hidden = gated_gemm(x, operands[0].t(), operands[2].t(), activation=activation.name)
            hidden = activation.in_own_dtype(hidden)
        else:
            hidden = activation.in_own_dtype(linear(x, *operands[:2], activation=activation.name))
        for module in between:
            hidden = module(hidden)
        return layers[-1](hidden) if self.has_down else hidden


@dataclass(frozen=True)
class Chain:
    """All that one method of a block does to its one argument."""

    steps: tuple[Call | Fusion, ...]
    # The function that was traced.
    method: object
    # The code of a Sequential is the list of its children.
    children: tuple[str, ...] | None = None

    def holds_for(self, block: nn.Module) -> bool:
        if self.children is not None and self.children != tuple(block._modules):
            return False
        for step in self.steps:  # A generator would slow every call.
            if isinstance(step, Fusion) and not step.holds_for(block):
                return False
        return True

    def run(self, block: nn.Module, x: Any) -> Any:
        for step in self.steps:
            x = step.run(block, x)
        return x
