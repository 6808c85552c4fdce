"""What `convert` did to a model, and why it left the rest."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import nn

from .. import compat
from ..nn.converted.choice import why_keep
from ..nn.converted.classes import CHAINS
from ..nn.converted.layers import WHY_HIGH_PRECISION, ConvertedLayer
from ..nn.converted.wrappers import WeightsAsCalled, hides_class_forward
from ..nn.float8_linear import Float8Conv1D, Float8Layer, Float8Linear
from ..nn.int4_linear import Int4Layer
from ..nn.quantized_layer import QuantizedLayer
from .activations import Activation
from .blocks import runs_chain
from .convert import OWN_FORWARD, check_model, experts_of, fusions_of, linear_layers
from .declared_experts import ConvertedExperts
from .fusion import Chain, Fusion

_QUANTIZED_FORWARDS = (Float8Linear.forward, Float8Conv1D.forward, QuantizedLayer.forward)


class Entry(NamedTuple):
    # A layer, a module of experts, or a block's method.
    name: str
    outcome: Literal["replaced", "fused", "left", "fp8", "int4", "int8", "kept"]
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
    seen = WeightsAsCalled(model)
    bypassed = dict.fromkeys(_on_fast_path(model), "its encoder layer's fast path bypasses it")
    layers = [
        (name, layer, obstacle or bypassed.get(layer) or _why_pytorch_runs(layer, seen))
        for name, layer, obstacle in linear_layers(model)
    ]
    layers += [(name, x, _why_experts_stay(x, proof, seen)) for name, x, proof in experts_of(model)]
    entries = [
        Entry(name, "left" if reason else "replaced", reason or type(layer).__name__)
        for name, layer, reason in layers
    ]
    reasons = {layer: reason for _, layer, reason in layers}
    for name, block in model.named_modules():
        entries += [*_precision_entries(name, block), *_block_entries(name, block, reasons)]
    return ConversionReport(tuple(entries))


def _on_fast_path(model: nn.Module) -> Iterator[nn.Module]:
    """The layers that PyTorch's encoder fast path bypasses, if the input and masks allow it."""
    if torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return
    for block in model.modules():
        if isinstance(block, nn.TransformerEncoderLayer) and block.activation_relu_or_gelu:
            needs_grad = torch.is_grad_enabled() and any(
                x.requires_grad for x in block.parameters()
            )
            attention = block.self_attn
            is_usual = attention.batch_first and attention.num_heads % 2 == 0
            is_hooked = any(map(compat.has_hooks, block.modules()))
            has_biases = attention.in_proj_bias is not None
            if is_usual and has_biases and not (block.training or needs_grad or is_hooked):
                yield from (block.linear1, block.linear2)


def _why_pytorch_runs(layer: nn.Module, seen: WeightsAsCalled) -> str | None:
    if not isinstance(layer, ConvertedLayer):
        return "it has not been converted"
    weight, settings = seen(layer, layer.weight), (layer.cutlass_replace_all, layer.k_major)
    return layer.why_intercepted() or why_keep(weight, weight, layer.bias, *settings)


def _why_experts_stay(x: nn.Module, proof: Activation | str, seen: WeightsAsCalled) -> str | None:
    if isinstance(proof, str):
        return proof
    if not isinstance(x, ConvertedExperts):
        return "it has not been converted"
    if type(x).forward is not ConvertedExperts.forward:
        return OWN_FORWARD
    gate_up = seen(x, x.gate_up_proj)
    return x.why_pytorch_runs(gate_up, gate_up, seen(x, x.down_proj))


def _precision_entries(name: str, layer: nn.Module) -> Iterator[Entry]:
    if isinstance(layer, Float8Layer | QuantizedLayer):
        is_patched = hides_class_forward(layer) or type(layer).forward not in _QUANTIZED_FORWARDS
        if reason := OWN_FORWARD if is_patched else layer.why_intercepted():
            yield Entry(name, "left", reason)
        elif isinstance(layer, Float8Layer):
            yield Entry(name, "fp8", f"training, with {layer.recipe} scales")
        elif isinstance(layer, Int4Layer):
            outcome: Literal["int4", "int8"] = "int4" if layer.bits == 4 else "int8"
            yield Entry(name, outcome, f"weights only, in groups of {layer.group_size}")
        else:
            use = "inference" if layer.format.activations else "weights only"
            yield Entry(name, "fp8", f"{use}, with {layer.format.recipe} scales")
    elif reason := vars(layer).get(WHY_HIGH_PRECISION):
        yield Entry(name, "kept", f"in high precision, as {reason}")


def _block_entries(
    name: str, block: nn.Module, reasons: Mapping[nn.Module, str | None]
) -> Iterator[Entry]:
    installed = vars(block).get(CHAINS, {})
    for method, chain in (fusions_of(block) | installed).items():
        place = f"{name}.{method}".lstrip(".")
        if not isinstance(chain, Chain):
            if method == "forward":
                yield Entry(place, "left", f"not fused: it {chain}")
        elif method not in installed:
            yield Entry(place, "left", "not fused: it has not been converted")
        elif not runs_chain(block, method, chain):
            yield Entry(place, "left", "not fused: it is patched")
        elif not chain.holds_for(block):
            yield Entry(place, "left", "not fused: a child is hooked, or has changed")
        else:
            for fusion in (step for step in chain.steps if isinstance(step, Fusion)):
                found = (reasons[getattr(block, x)] for x in fusion.layers)
                reason = next(filter(None, found), None)
                yield Entry(place, "left", reason) if reason else Entry(place, "fused", str(fusion))
