"""`convert`'s FP8 precisions: which layers take them, and how."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from .choice import is_dense
from .classes import converted_class, original_class
from .declared_experts import declared_experts
from .experts import Experts
from .float8_inference import Float8InferenceLinear
from .float8_linear import Float8Conv1D, Float8Layer, Float8Linear
from .frozen import is_wide

# Where a layer keeps the reason that it did not take the precision.
WHY_HIGH_PRECISION = "cutlass_why_high_precision"
# FP8 rows of any other length are copied on each call, to align them.
_ALIGNMENT = 16
_MIN_FEATURES = 64


class Precision(NamedTuple):
    recipe: str
    inference: bool


PRECISIONS = {
    "fp8": Precision("row", inference=False),
    "fp8_block": Precision("block", inference=False),
    "fp8_inference": Precision("row", inference=True),
    "fp8_block_inference": Precision("block", inference=True),
}


def lower_precision(
    model: nn.Module,
    layers: Iterable[tuple[str, nn.Module]],
    precision: Precision,
    exclude: Collection[str],
    any_size: bool,
) -> None:
    _warn_of_idle_globs(model, exclude)
    stacked: list[nn.Module] = [x for x in model.modules() if isinstance(x, Experts)]
    stacked += [experts for _, experts in declared_experts(model)]
    for experts in stacked:
        vars(experts)[WHY_HIGH_PRECISION] = "stacked experts have no FP8 form"
    routers = dict.fromkeys(_routers(model, stacked), "it may be a router")
    sensitive = routers | _sensitive_layers(model)
    for name, layer in layers:
        is_excluded = any(_covers(glob, name) for glob in exclude)
        reason = "it is excluded" if is_excluded else sensitive.get(layer)
        if reason := reason or _why_unfit(layer, any_size):
            vars(layer)[WHY_HIGH_PRECISION] = reason
        elif precision.inference:
            _freeze(layer, precision.recipe)
        else:
            if not isinstance(layer, Float8Layer):
                form = Float8Linear if isinstance(layer, nn.Linear) else Float8Conv1D
                layer.__class__ = converted_class(original_class(layer), (), form)
            vars(layer)["recipe"] = precision.recipe
    call_narrow_layers(model)


def _covers(glob: str, name: str) -> bool:
    return fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")


def _warn_of_idle_globs(model: nn.Module, globs: Iterable[str]) -> None:
    """Before any change, since an inference precision drops the weights that a typo leaves in."""
    names = [name for name, _ in model.named_modules()]
    if idle := [glob for glob in globs if not any(_covers(glob, name) for name in names)]:
        warnings.warn(
            f"convert: nothing in the model matches {', '.join(map(repr, idle))} in exclude; "
            "a glob must match a whole name from model.named_modules(), as '*.router' does",
            stacklevel=4,
        )


def call_narrow_layers(model: nn.Module) -> None:
    """Turns off PyTorch's encoder fast path, which multiplies by its layers' weights itself."""
    for block in model.modules():
        if isinstance(block, nn.TransformerEncoderLayer):
            block.activation_relu_or_gelu = 0
        elif isinstance(block, nn.TransformerEncoder):
            block.use_nested_tensor = False


def _routers(model: nn.Module, stacked: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The layers beside experts with an output for each. Rounding would change their choices."""
    for block in model.modules():
        for name, experts in block.named_children():
            if experts in stacked:
                count = getattr(experts, "num_experts", None)
            elif name == "experts" and isinstance(experts, nn.ModuleList | nn.ModuleDict):
                count = len(experts)
            else:
                continue
            for sibling in (x for x in block.children() if x is not experts):
                layers = (x for x in sibling.modules() if isinstance(x, nn.Linear))
                yield from (layer for layer in layers if layer.out_features == count)


def _sensitive_layers(model: nn.Module) -> dict[nn.Module, str]:
    embeddings = [x for x in model.modules() if isinstance(x, nn.Embedding)]
    tables = {id(x._parameters.get("weight")) for x in embeddings} - {id(None)}
    linears = [x for x in model.modules() if isinstance(x, nn.Linear)]
    heads = [x for x in linears[-1:] if x.out_features in {y.num_embeddings for y in embeddings}]
    reasons: dict[nn.Module, str] = {}
    for block in model.modules():
        # How Hugging Face models name their head, and the layers that must stay wide.
        if callable(get_head := getattr(block, "get_output_embeddings", None)):
            heads.append(get_head())
        wide = set(getattr(block, "_keep_in_fp32_modules", None) or ())
        for name, layer in block.named_modules() if wide else ():
            if wide.intersection(name.split(".")):
                reasons[layer] = "its model keeps it in FP32"
        if block not in embeddings and id(block._parameters.get("weight")) in tables:
            reasons[block] = "its weight is tied to an embedding"
    return dict.fromkeys(heads, "it is the output head") | reasons


def _why_unfit(layer: nn.Module, any_size: bool) -> str | None:
    weight = layer._parameters.get("weight")
    if weight is None or not is_dense(weight):
        return "its weight is not a plain dense parameter"
    if not is_wide(weight):
        return f"its weight is {weight.dtype}"
    if getattr(layer, "activation", None) is not None:
        return "it has a fused activation"
    if not any_size and min(weight.shape) < _MIN_FEATURES:
        return f"it has fewer than {_MIN_FEATURES} input or output features"
    if not any_size and any(size % _ALIGNMENT for size in weight.shape):
        return f"its sizes are not multiples of {_ALIGNMENT}"
    return None


def _freeze(layer: nn.Module, recipe: str) -> None:
    """Makes `layer` itself a `Float8InferenceLinear`, with its bias and its hooks."""
    frozen = Float8InferenceLinear.from_linear(layer, recipe=recipe)
    del layer._parameters["weight"]
    layer.__class__ = Float8InferenceLinear
    layer._buffers.update(frozen._buffers)
    state = vars(layer)
    state |= {name: vars(frozen)[name] for name in ("in_features", "out_features", "recipe")}
    state.setdefault("fast_accum", False)
