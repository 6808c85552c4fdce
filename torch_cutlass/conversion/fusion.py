"""The steps that a fused block runs in place of its own code.

They hold names and no modules, so a copy of the block runs its own children.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.converted.choice import autocast_dtype, is_dense, why_keep
from ..nn.converted.interception import (
    activations_are_unpatched,
    genuine,
    only_runs_forward,
    why_all_are_intercepted,
)
from ..nn.converted.layers import ConvertedConv1D, ConvertedLinear
from ..ops.dense.linear import linear
from ..ops.dispatch.activations import ACTIVATIONS
from ..ops.fused.gated_gemm import gated_gemm
from ..ops.fused.gated_mlp import GATED_MLP
from ..ops.fused.mlp import MLP

_LAYER_FORWARDS = (ConvertedLinear.forward, ConvertedConv1D.forward)
_DROPOUT, _IDENTITY = genuine(nn.Dropout, "forward"), genuine(nn.Identity, "forward")


def is_plain_layer(layer: Any) -> bool:
    """Whether `layer` is converted, and its parameters are all that it would multiply by."""
    is_converted = getattr(type(layer), "forward", None) in _LAYER_FORWARDS
    return is_converted and layer.plain_parameters() is not None


def _weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    parameters = layer._parameters
    return parameters["weight"] if layer.k_major else parameters["weight"].t(), parameters["bias"]


def _outputs_if_skippable(layer: Any, takes_bias: bool) -> int | None:
    """The layer's output features, if an epilogue can stand for its call."""
    if not (is_plain_layer(layer) and only_runs_forward(layer)):
        return None
    original, forward = layer.cutlass_replaces
    shape, bias = layer._parameters["weight"].shape, layer._parameters["bias"]
    # `F.linear` also takes a vector as its weight, and a bias that broadcasts.
    if original.forward is not forward or len(shape) != 2:
        return None
    outputs: int = shape[0 if layer.k_major else 1]
    return outputs if bias is None or (takes_bias and bias.shape == (outputs,)) else None


def _all_run_ours(layers: list[Any], x: Tensor) -> bool:
    asked = None
    for layer in layers:
        weight, bias = layer._parameters["weight"], layer._parameters["bias"]
        if not is_dense(weight) or not (bias is None or is_dense(bias)):
            return False
        question = layer.cutlass_replace_all, layer.k_major
        if question != asked and (not is_dense(x) or why_keep(x, *question)):
            return False
        asked = question
    return True


def _is_idle(module: Any) -> bool:
    forward = getattr(type(module), "forward", None)
    is_off = forward is _DROPOUT and not (module.training and module.p > 0)
    return (is_off or forward is _IDENTITY) and only_runs_forward(module)


@dataclass(frozen=True)
class Activation:
    name: str
    # The block's attribute that computes it. None if the block's code calls PyTorch's function.
    source: str | None = None
    # What the proof rests on: the attribute's class and those of its own attributes, or itself.
    identity: object = None
    attributes: tuple[tuple[str, object], ...] = ()
    # That class's `forward`.
    forward: object = None
    # Whether it uses an op that CUDA's autocast runs in FP32, and so returns FP32 there.
    widens: bool = False

    def holds_for(self, block: nn.Module) -> bool:
        if not activations_are_unpatched():
            return False
        if self.source is None:
            return True
        function = getattr(block, self.source)
        if not isinstance(function, nn.Module):
            return function is self.identity
        return (
            type(function) is self.identity
            and type(function).forward is self.forward
            and only_runs_forward(function)
            and all(getattr(function, name) == value for name, value in self.attributes)
        )

    def in_own_dtype(self, hidden: Tensor) -> Tensor:
        is_widened = self.widens and hidden.is_cuda and autocast_dtype("cuda") is not None
        return hidden.float() if is_widened and hidden.dtype != torch.float64 else hidden

    def unfused(self, block: nn.Module, x: Tensor) -> Tensor:
        if self.source is None:
            return ACTIVATIONS[self.name].forward(x)
        out: Tensor = getattr(block, self.source)(x)
        return out


@dataclass(frozen=True)
class Call:
    """Calls a child as the block's own code does."""

    name: str

    def holds_for(self, block: nn.Module) -> bool:
        return True

    def run(self, block: nn.Module, x: Any) -> Any:
        return getattr(block, self.name)(x)


@dataclass(frozen=True)
class Fusion:
    """`down(between(activation(first(x)) * up(x)))`. Only `first` and `activation` are needed."""

    first: str
    activation: Activation
    up: str | None = None
    between: tuple[str, ...] = ()
    down: str | None = None

    def __str__(self) -> str:
        hidden = f"{self.activation.name}({self.first})" + (f" * {self.up}" if self.up else "")
        return f"{self.down}({hidden})" if self.down else hidden

    def holds_for(self, block: nn.Module) -> bool:
        children, takes_bias = block._modules, self.up is None
        hidden = _outputs_if_skippable(children.get(self.first), takes_bias)
        if hidden is None or why_all_are_intercepted():
            return False
        # With another number of outputs, the gate's product would broadcast.
        if self.up and _outputs_if_skippable(children.get(self.up), takes_bias) != hidden:
            return False
        if self.down and _outputs_if_skippable(children.get(self.down), takes_bias) is None:
            return False
        return self.activation.holds_for(block)

    def run(self, block: nn.Module, x: Tensor) -> Tensor:
        children: dict[str, Any] = block._modules
        layers = [children[name] for name in (self.first, self.up, self.down) if name]
        between = [getattr(block, name) for name in self.between]
        if not _all_run_ours(layers, x):
            hidden = self.activation.unfused(block, layers[0](x))
            hidden = hidden * layers[1](x) if self.up else hidden
        elif self.down and all(_is_idle(module) for module in between):
            return self._whole(x, layers)
        else:
            hidden = self.activation.in_own_dtype(self._hidden(x, layers))
        for module in between:
            hidden = module(hidden)
        return layers[-1](hidden) if self.down else hidden

    def _whole(self, x: Tensor, layers: list[nn.Module]) -> Tensor:
        pairs = [_weight_and_bias(layer) for layer in layers]
        if self.up:
            return GATED_MLP(x, *[weight for weight, _ in pairs], activation=self.activation.name)
        return MLP(x, *pairs[0], *pairs[1], activation=self.activation.name)

    def _hidden(self, x: Tensor, layers: list[nn.Module]) -> Tensor:
        weight, bias = _weight_and_bias(layers[0])
        if self.up:
            up_weight, _ = _weight_and_bias(layers[1])
            return gated_gemm(x, weight.t(), up_weight.t(), activation=self.activation.name)
        return linear(x, weight, bias, activation=self.activation.name)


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
        return all(step.holds_for(block) for step in self.steps)

    def run(self, block: nn.Module, x: Any) -> Any:
        for step in self.steps:
            x = step.run(block, x)
        return x
