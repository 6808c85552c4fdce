"""Finds out which of our gates the `_apply_gate` of Hugging Face's experts computes."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from ..catalog.epilogues.activations import QUICK_GELU_FACTOR
from ..ops.dispatch.activations import ACTIVATIONS
from ..ops.grouped.clamped_gate import ClampedGate
from ..ops.grouped.experts_passes import Gate
from .fusions.formulas import Formula, agree, parts_after, samples, unobserved
from .operations import ACTIVATING, ARITHMETIC, CLAMPING
from .rewriting.evaluator import REFUSALS, Evaluator, Frame
from .rewriting.guards import Known

_NAMES = {*ARITHMETIC, *ACTIVATING, *CLAMPING, "chunk", "unpack", "getitem"}
_CALL = ast.parse("out = self._apply_gate(x)").body


@dataclass(frozen=True)
class GateProof:
    # None if it is none of ours. The experts' own code then runs between our products.
    gate: Gate | None
    method: object
    # Of the experts. It gives None once something has changed that `gate` rests on.
    guard: Callable[[nn.Module], object] | None = None

    def holds_for(self, experts: Any) -> bool:
        if type(experts)._apply_gate is not self.method or "_apply_gate" in experts.__dict__:
            return False
        return self.guard is None or self.guard(experts) is not None


def identify_gate(experts: Any, takes_biases: bool) -> GateProof:
    """An activation's name is the gate only without biases: those GEMMs add none."""
    method = type(experts)._apply_gate
    frame = Frame(method, {"self", "x", "out"}, {"self": Known(experts, "self")})
    evaluator = Evaluator(frame)
    x = evaluator.variable("x")
    try:
        evaluator.run(_CALL)
        evaluator.graph.output(out := evaluator.result(frame.values["out"]))
    except REFUSALS:
        return GateProof(None, method)
    part = next(parts_after(x, _NAMES), None)
    is_whole = part and part.nodes[-1] is out and len(part.nodes) + 2 == len(evaluator.graph.nodes)
    gate = unobserved(_gate_of, part.formula(x), takes_biases) if part and is_whole else None
    return GateProof(gate, method, gate and evaluator.guards.function([], "True"))


def _gate_of(formula: Formula, takes_biases: bool) -> Gate | None:
    positive = {float(x) for x in formula.numbers if 0 < x < inf}
    # Rows of six values: near zero, far from it, and on both sides of each possible limit.
    scales = [1e-3, 1, 4, 30, 1e4, 1e15, *(abs(x) for x in formula.numbers if abs(x) < inf)]
    points = torch.cat([samples(24, 6) * scale for scale in scales])
    values: Tensor | None = formula.probe(points.clone())
    gate, up = points.chunk(2, 1)
    for name, activation in () if takes_biases else ACTIVATIONS.items():
        if name and agree(values, activation.forward(gate) * up):
            return name
    forms = product({1.0, QUICK_GELU_FACTOR, *positive}, {inf, *positive}, {0.0, *positive})
    for form, is_interleaved in product(forms, (False, True)):
        if agree(values, (clamped := ClampedGate(*form, is_interleaved)).forward(points)):
            return clamped
    return None
