"""`convert`, which makes an existing model use our kernels."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch import nn

from ..catalog.fusions import FUSIONS
from ..nn.converted.adapters import fuse_adapters
from ..nn.converted.classes import change_class, is_left_out
from ..nn.converted.interception import genuine
from ..nn.converted.invariance import GuardedAttention, set_guard
from ..nn.converted.layers import ConvertedLayer, layer_kinds
from ..nn.converted.newcomers import watch
from ..nn.converted.wrappers import has_instance_forward
from ..nn.float8_linear import Float8Conv1D, Float8Layer, Float8Linear
from ..nn.linear import Linear
from ..nn.quantized_layer import QuantizedLayer
from .blocks import fuse_block, why_class_must_stay
from .declared_experts import ConvertedExperts, declared_experts, prove_experts
from .exclusion import EXCLUDED, apply_exclusions, excluded_modules
from .expert_gates import GateProof
from .fusions import Settings
from .heads import mark_heads
from .precisions import PRECISIONS, prepare_precision

OWN_FORWARD = "it has a forward of its own"
_UNCALLED = "MultiheadAttention reads its weight without calling it"
_OUR_FORWARDS = (Linear.forward, Float8Linear.forward, Float8Conv1D.forward)

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    precision: str | None = None,
    *,
    replace_all: bool = False,
    exclude: Iterable[str] = (),
    skip_fusions: Iterable[str] = (),
) -> Model:
    """Make the linear layers, blocks, experts and loss of `model` use our kernels.

    Returns `model`. Its modules change in place, and keep their parameters, hooks and attributes.
    On each call they leave to PyTorch what we have no kernel for or run slower. `conversion_report`
    lists the result.

    Args:
        precision: None keeps the model's own dtypes. "fp8" and "fp8_block" train in FP8, with row
            or block scales. "fp8_inference" and "fp8_block_inference" hold the weights in FP8. FP8
            layers always run our ops, which need Hopper, Blackwell or the CPU. The output head,
            routers and small layers keep their precision, and for inference so do experts.
        replace_all: use our ops wherever they work, even where they are slower, as on the CPU.
        exclude: globs of the names of layers, or of blocks, that do not take `precision`, or with
            no precision are left to PyTorch. Each must match something. Later calls obey them too.
        skip_fusions: the names of fusions to leave out, such as "norm", "rope", "qkv" and "loss".
    """
    check_model("convert", model)
    if precision not in (None, *PRECISIONS):
        known = ", ".join(map(repr, PRECISIONS))
        raise ValueError(f"convert: precision is {precision!r}, but must be None or one of {known}")
    if not isinstance(replace_all, bool):
        raise TypeError(f"convert: replace_all is {replace_all!r}, but must be True or False")
    globs = None if isinstance(exclude, str) or not isinstance(exclude, Iterable) else list(exclude)
    if globs is None or not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"convert: exclude is {exclude!r}, but must be a list of globs of names")
    is_list = isinstance(skip_fusions, Iterable) and not isinstance(skip_fusions, str)
    skipped = list(skip_fusions) if is_list else [None]
    if any(name not in FUSIONS for name in skipped):
        raise ValueError(
            f"convert: skip_fusions is {skip_fusions!r}, but must list some of {FUSIONS}"
        )
    settings = Settings(replace_all, tuple(name for name in FUSIONS if name in skipped))
    # First all that can fail, so that an error leaves the model as it was.
    excluded = excluded_modules(model, globs, entirely=precision is None)
    change = None
    if precision is not None:
        layers = [x for _, x, reason in linear_layers(model, ours_too=True) if reason is None]
        proofs = {experts: proof for _, experts, proof in experts_of(model)}
        change = prepare_precision(model, layers, proofs, precision, excluded, replace_all)
    apply_exclusions(model, globs, precision is None, excluded)
    if change:
        change()
    _convert_layers(model, replace_all)
    mark_heads(model, is_wanted=settings.allows("loss"))
    fuse_adapters(model, is_wanted=settings.allows("lora"))
    _convert_experts(model, replace_all)
    for block in _children_first(model, {}):
        fuse_block(block, settings)
    watch(model)
    return model


def _convert_layers(model: nn.Module, replace_all: bool) -> None:
    reasons = {layer: reason for _, layer, reason in linear_layers(model)}
    for module in model.modules():
        reason = reasons.get(module)
        if module in reasons and reason is None:
            if not isinstance(module, ConvertedLayer):
                change_class(module)
            vars(module)["cutlass_replace_all"] = replace_all
        if isinstance(module, nn.MultiheadAttention) and not why_class_must_stay(module):
            change_class(module, GuardedAttention)
        else:
            is_left = reason not in (None, _UNCALLED) and not isinstance(module, ConvertedLayer)
            set_guard(module, is_left or isinstance(module, nn.MultiheadAttention))


def _children_first(module: nn.Module, seen: dict[nn.Module, bool]) -> list[nn.Module]:
    seen[module] = True
    below = [
        x for child in module.children() if child not in seen for x in _children_first(child, seen)
    ]
    return [*below, module]


def _convert_experts(model: nn.Module, replace_all: bool) -> None:
    for _, experts, outcome in experts_of(model):
        if isinstance(outcome, GateProof):
            if not isinstance(experts, ConvertedExperts):
                change_class(experts, ConvertedExperts)
            vars(experts).update(cutlass_activation=outcome, cutlass_replace_all=replace_all)
        set_guard(experts, not isinstance(experts, ConvertedExperts))


def check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: model is a {type(model).__name__}, but must be a torch.nn.Module"
        )


def linear_layers(
    model: nn.Module, ours_too: bool = False
) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Each linear layer with its name, and the reason if it cannot be converted.

    `ours_too` adds those that always run our ops, if they have a high-precision weight.
    """
    kinds = layer_kinds()
    uncalled = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    for name, layer in model.named_modules():
        kind = next((kind for kind in kinds if isinstance(layer, kind)), None)
        is_ours = isinstance(layer, Linear | Float8Layer)
        if kind is None or isinstance(layer, QuantizedLayer) or (is_ours and not ours_too):
            continue
        forwards = (*_OUR_FORWARDS, kinds[kind].forward, genuine(kind, "forward"))
        if layer in uncalled:
            yield name, layer, _UNCALLED
        elif is_left_out(layer):
            yield name, layer, EXCLUDED
        elif type(layer).forward not in forwards or has_instance_forward(layer):
            yield name, layer, OWN_FORWARD
        else:
            is_converted = isinstance(layer, ConvertedLayer)
            yield name, layer, None if is_converted else why_class_must_stay(layer)


def experts_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, GateProof | str]]:
    """Each module of Hugging Face's experts, with its gate or why it cannot be converted."""
    for name, experts in declared_experts(model):
        # FSDP2 may have put a class of its own over ours.
        original, _ = getattr(experts, "cutlass_replaces", None) or (type(experts), None)
        obstacle = EXCLUDED if is_left_out(experts) else why_class_must_stay(experts)
        yield name, experts, obstacle or prove_experts(experts, original)
