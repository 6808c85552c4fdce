"""What `convert` did to a model, and why it left the rest."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import nn

from .choice import is_dense, why_keep
from .conversion import check_model, experts_of, fusions_of, linear_layers
from .declared_experts import ConvertedExperts
from .float8_inference import Float8InferenceLinear
from .float8_linear import Float8Layer
from .fusion import Activation, Chain, Fusion
from .layers import ConvertedLayer
from .precisions import WHY_HIGH_PRECISION


class Entry(NamedTuple):
    # A layer, a module of experts, or a block's method.
    name: str
    outcome: Literal["replaced", "fused", "left", "fp8", "kept"]
    # The module's class, the fused formula, the FP8 recipe, or the reason.
    detail: str


@dataclass(frozen=True)
class ConversionReport:
    entries: tuple[Entry, ...]

    def names(self, outcome: str) -> list[str]:
        return [entry.name for entry in self.entries if entry.outcome == outcome]

    def __str__(self) -> str:
        """One line for the entries that differ only in their indices."""
        counts = Counter(
            (outcome, re.sub(r"\b\d+\b", "*", name), detail)
            for name, outcome, detail in self.entries
        )
        return "\n".join(
            f"{outcome:<9}{count:>4}  {name}: {detail}"
            for (outcome, name, detail), count in sorted(counts.items())
        )


def conversion_report(model: nn.Module) -> ConversionReport:
    """What a call of `model` would run now, given its dtype and device, autocast and grad mode."""
    check_model("conversion_report", model)
    entries = [_layer_entry(*layer) for layer in linear_layers(model)]
    entries += [_experts_entry(*experts) for experts in experts_of(model)]
    for name, block in model.named_modules():
        entries += _precision_entries(name, block)
        entries += _block_entries(name, block)
    return ConversionReport(tuple(entries))


def _layer_entry(name: str, layer: nn.Module, reason: str | None) -> Entry:
    reason = reason or _why_pytorch_runs(layer)
    return Entry(name, "left", reason) if reason else Entry(name, "replaced", type(layer).__name__)


def _why_pytorch_runs(layer: nn.Module) -> str | None:
    if not isinstance(layer, ConvertedLayer):
        return "it has not been converted"
    weight = layer.weight
    if not is_dense(weight):
        return "its weight is not a plain dense tensor"
    return why_keep(weight, layer.cutlass_replace_all, layer.k_major)


def _experts_entry(name: str, experts: nn.Module, outcome: Activation | str) -> Entry:
    if isinstance(outcome, str):
        return Entry(name, "left", outcome)
    if not isinstance(experts, ConvertedExperts):
        return Entry(name, "left", "it has not been converted")
    gate_up, down = experts.gate_up_proj, experts.down_proj
    if reason := experts.why_pytorch_runs(gate_up, gate_up, down):
        return Entry(name, "left", reason)
    return Entry(name, "replaced", type(experts).__name__)


def _precision_entries(name: str, layer: nn.Module) -> Iterator[Entry]:
    if isinstance(layer, Float8Layer | Float8InferenceLinear):
        use = "training" if isinstance(layer, Float8Layer) else "inference"
        yield Entry(name, "fp8", f"{use}, with {layer.recipe} scales")
    elif reason := vars(layer).get(WHY_HIGH_PRECISION):
        yield Entry(name, "kept", f"in high precision, as {reason}")


def _block_entries(name: str, block: nn.Module) -> Iterator[Entry]:
    installed = vars(block).get("cutlass_chains", {})
    for method, chain in (fusions_of(block) | installed).items():
        place = f"{name}.{method}".lstrip(".")
        if not isinstance(chain, Chain):
            if method == "forward":
                yield Entry(place, "left", f"not fused: it {chain}")
        elif method not in installed:
            yield Entry(place, "left", "not fused: it has not been converted")
        elif not chain.holds_for(block):
            yield Entry(place, "left", "not fused: a child is hooked, or has changed")
        else:
            for fusion in (step for step in chain.steps if isinstance(step, Fusion)):
                reason = _why_pytorch_runs(getattr(block, fusion.first))
                yield Entry(place, "left", reason) if reason else Entry(place, "fused", str(fusion))
