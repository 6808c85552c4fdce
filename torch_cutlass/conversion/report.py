"""What `convert` did to a model, and why it left the rest."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.fx.node import map_aggregate

from .. import compat
from ..nn.converted.adapters import lora_layers
from ..nn.converted.choice import why_experts_stay_wide, why_keep, why_keep_rows
from ..nn.converted.classes import PROGRAMS
from ..nn.converted.layers import WHY_HIGH_PRECISION, ConvertedLayer
from ..nn.converted.lazy.head import HEADS
from ..nn.converted.projections import ConvertedLora, is_projection, precision_of, why_not_adapted
from ..nn.converted.wrappers import WeightsAsCalled, hides_class_forward
from ..nn.experts import RECIPE, Experts
from ..nn.float8_linear import Float8Conv1D, Float8Layer, Float8Linear
from ..nn.float8_sharding import how_gathered
from ..nn.int4_linear import Int4Layer
from ..nn.quantized_layer import QuantizedLayer
from .blocks import outcomes_of, runs_program, settings_of
from .convert import OWN_FORWARD, check_model, experts_of, linear_layers
from .declared_experts import ConvertedExperts, parameter_names, why_gate_stays_wide
from .expert_gates import GateProof
from .fusions import Input
from .fusions.feed_forward import LayersStep
from .rewriting.program import Program, Segment

_CHANGED = "not fused: a child is hooked, or has changed"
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
    reasons = {layer: reason for _, layer, reason in layers}
    gathers = how_gathered(model)
    with_recipes = {
        x: _experts_entry(name, x, reasons.get(x), seen, gathers.get(x))
        for name, x in model.named_modules()
        if RECIPE in vars(x)
    }
    in_float8 = {x for x, entry in with_recipes.items() if entry.outcome == "fp8"}
    entries = [
        Entry(name, "left" if reason else "replaced", reason or type(layer).__name__)
        for name, layer, reason in layers
        if layer not in in_float8
    ]
    entries += with_recipes.values()
    for name, block in model.named_modules():
        entries += _precision_entries(name, block, gathers.get(block))
        entries += () if block in bypassed else _block_entries(name, block, reasons, seen)
    entries += [_adapter_entry(name, x, reasons) for name, x in lora_layers(model)]
    entries += [_head_entry(name, x, reason) for name, x, reason in layers if x in HEADS]
    return ConversionReport(tuple(entries))


def _head_entry(name: str, head: nn.Module, reason: str | None) -> Entry:
    if reason := reason or ("it has a hook" if compat.has_hooks(head) else None):
        return Entry(name, "left", f"the loss is not fused: {reason}")
    return Entry(name, "fused", "cross-entropy in the head's product, in training")


def _adapter_entry(name: str, layer: Any, reasons: Mapping[nn.Module, str | None]) -> Entry:
    is_converted = type(layer).forward is ConvertedLora.forward
    reason = why_not_adapted(layer) if is_converted else "it has not been converted"
    if reason := reason or reasons.get(layer.base_layer):
        return Entry(name, "left", f"LoRA is not fused: {reason}")
    if layer.base_layer.cutlass_precision():
        return Entry(name, "fused", "LoRA after the base layer's FP8 product, which stays fused")
    return Entry(name, "fused", "LoRA in the base layer's product")


def _on_fast_path(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that PyTorch's encoder fast path bypasses, if the input and masks allow it."""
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
                yield from block.modules()


def _why_pytorch_runs(layer: nn.Module, seen: WeightsAsCalled) -> str | None:
    if not isinstance(layer, ConvertedLayer):
        return "it has not been converted"
    weight, settings = seen(layer, layer.weight), (layer.cutlass_replace_all, layer.k_major)
    return layer.why_intercepted() or why_keep(weight, weight, layer.bias, *settings)


def _why_experts_stay(x: nn.Module, proof: GateProof | str, seen: WeightsAsCalled) -> str | None:
    if isinstance(proof, str):
        return proof
    if not isinstance(x, ConvertedExperts):
        return "it has not been converted"
    if type(x).forward is not ConvertedExperts.forward:
        return OWN_FORWARD
    parameters = [seen(x, getattr(x, name)) for name in parameter_names(x)]
    return x.why_pytorch_runs(parameters[0], *parameters)


def _experts_entry(
    name: str, x: Any, why_left: str | None, seen: WeightsAsCalled, gather: str | None
) -> Entry:
    """For experts that have an FP8 recipe."""
    reason = why_experts_stay_wide(seen(x, x.down_proj)) or why_left
    if isinstance(x, Experts):
        is_patched = hides_class_forward(x) or type(x).forward is not Experts.forward
        reason = OWN_FORWARD if is_patched else reason
    elif not reason:
        reason = why_gate_stays_wide(x.cutlass_activation)
    if reason:
        return Entry(name, "kept", f"in high precision, as {reason}")
    return _training_entry(name, x.cutlass_recipe, gather)


def _training_entry(name: str, recipe: str, gather: str | None) -> Entry:
    use = f"training, with {recipe} scales"
    return Entry(name, "fp8", f"{use}; {gather}" if gather else use)


def _precision_entries(name: str, layer: nn.Module, gather: str | None) -> Iterator[Entry]:
    if isinstance(layer, Float8Layer | QuantizedLayer):
        is_patched = hides_class_forward(layer) or type(layer).forward not in _QUANTIZED_FORWARDS
        if reason := OWN_FORWARD if is_patched else layer.why_intercepted():
            yield Entry(name, "left", reason)
        elif isinstance(layer, Float8Layer):
            yield _training_entry(name, layer.recipe, gather)
        elif isinstance(layer, Int4Layer):
            outcome: Literal["int4", "int8"] = "int4" if layer.bits == 4 else "int8"
            yield Entry(name, outcome, f"weights only, in groups of {layer.group_size}")
        else:
            use = "inference" if layer.format.activations else "weights only"
            yield Entry(name, "fp8", f"{use}, with {layer.format.recipe} scales")
    elif reason := vars(layer).get(WHY_HIGH_PRECISION):
        yield Entry(name, "kept", f"in high precision, as {reason}")


def _block_entries(
    name: str, block: nn.Module, reasons: Mapping[nn.Module, str | None], seen: WeightsAsCalled
) -> Iterator[Entry]:
    installed = vars(block).get(PROGRAMS, {})
    has_layers = not installed and any(map(is_projection, block.children()))
    for method, program in (
        outcomes_of(block, settings_of(block)) if has_layers else installed
    ).items():
        place = f"{name}.{method}".lstrip(".")
        if not isinstance(program, Program):
            if method == "forward":
                yield Entry(place, "left", f"not fused: it {program}")
        elif method not in installed:
            yield Entry(place, "left", "not fused: it has not been converted")
        elif not runs_program(block, method, program):
            yield Entry(place, "left", "not fused: it is patched")
        else:
            for segment in program.segments:
                for reason, formula in _steps(block, segment, reasons, seen):
                    yield Entry(place, "left", reason) if reason else Entry(place, "fused", formula)


def _steps(
    block: nn.Module,
    segment: Segment,
    reasons: Mapping[nn.Module, str | None],
    seen: WeightsAsCalled,
) -> Iterator[tuple[str | None, str]]:
    """Each step's formula, and the reason if PyTorch would run it."""
    if (known := segment.known_inputs(block)) is None:
        yield _CHANGED, ""
        return
    names = {module: name for name, module in block.named_modules()}
    weights = (seen(x, weight) for x in block.modules() for weight in x.parameters(False))
    like = next(weights, torch.empty(0))
    on_rows = why_keep_rows(like.device, settings_of(block).replace_all)
    if like.dtype is torch.float64:
        on_rows = "our norms and RoPE compute in FP32"
    for step, arguments in segment.fused.steps:
        layers: list[nn.Module] = []

        def named(value: Any, layers: list[nn.Module] = layers) -> Any:
            if isinstance(value, Input) and isinstance(
                layer := known.get(value.position), nn.Module
            ):
                layers.append(layer)
                return names.get(layer, type(layer).__name__)
            return value

        formula = step.formula(*map_aggregate(arguments, named))
        if not all(map(is_projection, layers)):
            yield _CHANGED, formula
        elif isinstance(step, LayersStep) and any(precisions := [*map(precision_of, layers)]):
            is_whole = step.has_down and len(set(precisions)) == 1
            reason = None if is_whole else f"{formula} is not fused: it is not a whole MLP in FP8"
            yield reason, formula.removesuffix(" + residual")
        else:
            found = (reasons.get(x) for layer in layers for x in layer.modules())
            yield next(filter(None, found), None) if layers else on_rows, formula
