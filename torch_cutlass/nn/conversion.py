"""`convert`, which makes an existing model use our kernels."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch import fx, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from .classes import converted_class, original_class
from .declared_experts import ConvertedExperts, declared_experts, prove_experts
from .float8_linear import Float8Conv1D, Float8Layer, Float8Linear
from .frozen import FrozenLinear
from .fusion import Activation, Chain
from .layers import ConvertedLayer, layer_kinds
from .linear import Linear
from .patterns import prove
from .precisions import PRECISIONS, lower_precision

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    precision: str | None = None,
    *,
    replace_all: bool = False,
    exclude: Iterable[str] = (),
) -> Model:
    """Make the linear layers, feed-forward blocks and experts of `model` use our kernels.

    Returns `model`. Its modules change in place, and keep their parameters, hooks and attributes.
    On each call they leave to PyTorch what we have no kernel for or run slower. `conversion_report`
    lists the result.

    Args:
        precision: None keeps the model's own dtypes. "fp8" and "fp8_block" train in FP8, with row
            or block scales. "fp8_inference" and "fp8_block_inference" hold the weights in FP8. FP8
            layers always run our ops, which need Hopper, Blackwell or the CPU. The output head,
            experts, their routers and small layers keep their precision.
        replace_all: use our ops wherever they work, even where they are slower, as on the CPU.
        exclude: globs of the names of layers, or of blocks, that do not take `precision`.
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
    if precision is not None:
        found = linear_layers(model, ours_too=True)
        layers = [(name, x) for name, x, reason in found if reason is None]
        lower_precision(model, layers, PRECISIONS[precision], globs, any_size=replace_all)
    for _, layer, reason in linear_layers(model):
        if reason is None:
            if not isinstance(layer, ConvertedLayer):
                layer.__class__ = converted_class(original_class(layer), (), None)
            vars(layer)["cutlass_replace_all"] = replace_all
    for block in model.modules():
        chains = {name: c for name, c in fusions_of(block).items() if isinstance(c, Chain)}
        if chains:
            block.__class__ = converted_class(original_class(block), tuple(chains), None)
            vars(block)["cutlass_chains"] = chains
    _convert_experts(model, replace_all)
    return model


def _convert_experts(model: nn.Module, replace_all: bool) -> None:
    for _, experts, outcome in experts_of(model):
        if isinstance(outcome, Activation):
            experts.__class__ = converted_class(original_class(experts), (), ConvertedExperts)
            vars(experts).update(cutlass_activation=outcome, cutlass_replace_all=replace_all)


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
        if kind is None or isinstance(layer, FrozenLinear) or (is_ours and not ours_too):
            continue
        forwards = (Linear.forward, Float8Linear.forward, Float8Conv1D.forward, kind.forward)
        if layer in uncalled:
            yield name, layer, "MultiheadAttention reads its weight without calling it"
        elif isinstance(layer, ConvertedLayer):
            yield name, layer, None
        elif type(layer).forward not in forwards or "forward" in vars(layer):
            yield name, layer, "it has a forward of its own"
        else:
            yield name, layer, _why_class_must_stay(layer)


def fusions_of(block: nn.Module) -> dict[str, Chain | str]:
    """For each method that names a converted layer: its steps, or why it cannot be fused."""
    outcomes = prove(block, original_class(block))
    if outcomes and (reason := _why_class_must_stay(block)):
        return dict.fromkeys(outcomes, f"cannot be replaced, as {reason}")
    return outcomes


def experts_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, Activation | str]]:
    """Each module of Hugging Face's experts, with its activation or why it cannot be converted."""
    for name, experts in declared_experts(model):
        outcome = _why_class_must_stay(experts) or prove_experts(experts, original_class(experts))
        yield name, experts, outcome


def _why_class_must_stay(module: nn.Module) -> str | None:
    if parametrize.is_parametrized(module):
        return "a parametrization owns its class; convert the model before adding that"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy; convert the model after its first call"
    if isinstance(module, fx.GraphModule):
        return "torch.fx owns its class"
    return None
