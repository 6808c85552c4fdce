"""Finds out which of our gates the `_apply_gate` of Hugging Face's experts computes.

The method runs once on a grid of points, with a stand-in for `self` that notes what it reads. It
may name only elementwise ops and those attributes, so nothing else can choose between its branches.
"""

from dataclasses import dataclass
from itertools import product
from math import inf
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..catalog.epilogues.activations import QUICK_GELU_FACTOR
from ..nn.converted.interception import activations_are_unpatched
from ..ops.dispatch.activations import ACTIVATIONS
from ..ops.grouped.clamped_gate import ClampedGate
from ..ops.grouped.experts_passes import Gate
from .activations import Activation, attribute_activation

_OPS = {"chunk", "clamp", "clip", "sigmoid", "silu", "mul", "add", "nn", "functional"}
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class GateProof:
    # None if it is none of ours. The experts' own code then runs between our products.
    gate: Gate | None
    # What the proof rests on: the method, the numbers that it read, and the activation it called.
    method: object
    attributes: tuple[tuple[str, object], ...] = ()
    activation: Activation | None = None

    def holds_for(self, experts: Any) -> bool:
        if type(experts)._apply_gate is not self.method or "_apply_gate" in experts.__dict__:
            return False
        for name, value in self.attributes:
            if type(now := getattr(experts, name)) is not type(value) or now != value:
                return False
        if self.activation is not None:
            return self.activation.holds_for(experts)
        return self.gate is None or activations_are_unpatched()


class _Reader:
    """Stands for the experts. It has their numbers, and their activation if that is one of ours."""

    __slots__ = ("_activations", "_attributes", "_experts")

    def __init__(self, experts: nn.Module) -> None:
        self._experts = experts
        self._attributes: dict[str, object] = {}
        self._activations: dict[str, Activation] = {}

    def __getattr__(self, name: str) -> object:
        if (value := getattr(self._experts, name)) is None or type(value) in (bool, int, float):
            self._attributes[name] = value
            return value
        if (activation := attribute_activation(self._experts, name)) is None:
            raise AttributeError(name)
        self._activations[name] = activation
        return ACTIVATIONS[activation.name].forward


def identify_gate(experts: Any, takes_biases: bool) -> GateProof:
    """An activation's name is the gate only without biases: those GEMMs add none."""
    method, reader = type(experts)._apply_gate, _Reader(experts)
    unknown = GateProof(None, method)
    if not isinstance(method, FunctionType) or method.__closure__:
        return unknown
    code = method.__code__
    names = [x for x in code.co_names if x not in _OPS and not _is_torch(method, x)]
    if not all(hasattr(reader, name) for name in names) or len(reader._activations) > 1:
        return unknown
    numbers: list[Any] = [
        x for x in (*reader._attributes.values(), *code.co_consts) if type(x) in (int, float)
    ]
    points = _points(numbers)
    try:
        values = method(reader, points.clone())
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return unknown
    if not isinstance(values, Tensor) or values.shape != (len(points), points.shape[1] // 2):
        return unknown

    def agrees(ours: Tensor) -> bool:
        return torch.allclose(values, ours, _TOLERANCE, _TOLERANCE)

    proof = (
        method,
        tuple(reader._attributes.items()),
        next(iter(reader._activations.values()), None),
    )
    gate, up = points.chunk(2, 1)
    for name, activation in () if takes_biases else ACTIVATIONS.items():
        if name and agrees(activation.forward(gate) * up):
            return GateProof(name, *proof)
    positive = {float(x) for x in numbers if x > 0}
    forms = product({1.0, QUICK_GELU_FACTOR, *positive}, {inf, *positive}, {0.0, *positive})
    for form, is_interleaved in product(forms, (False, True)):
        if agrees((clamped := ClampedGate(*form, is_interleaved)).forward(points)):
            return GateProof(clamped, *proof)
    return unknown


def _is_torch(method: FunctionType, name: str) -> bool:
    return any(method.__globals__.get(name) is module for module in (torch, nn.functional))


def _points(numbers: list[Any]) -> Tensor:
    """Rows of six values: near zero, far from it, and on both sides of each possible limit."""
    generator = torch.Generator().manual_seed(0)
    scales = [1e-3, 1, 4, 30, 1e4, 1e15, *(x for x in numbers if 0 < abs(x) < inf)]
    drawn = torch.randn(24, 6, generator=generator, dtype=torch.float64, device="cpu")
    return torch.cat([drawn * scale for scale in scales])
