"""`convert`, which makes an existing model use our kernels."""

from collections.abc import Iterator
from typing import TypeVar

from torch import fx, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from .classes import converted_class, original_class
from .fusion import Chain
from .layers import ConvertedLayer, layer_kinds
from .linear import Linear
from .patterns import prove

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, precision: str | None = None, *, replace_all: bool = False) -> Model:
    """Make the linear layers and feed-forward blocks of `model` use our kernels, and return it.

    The modules change in place, and keep their parameters, hooks and attributes. On each call they
    leave to PyTorch what we have no kernel for or run slower. `conversion_report` lists the result.

    Args:
        precision: must be None, which keeps the model's own dtypes.
        replace_all: use our ops wherever they work, even where they are slower, as on the CPU.
    """
    check_model("convert", model)
    if precision is not None:
        raise ValueError(
            f"convert: precision is {precision!r}, but must be None: there are no FP8 layers yet"
        )
    if not isinstance(replace_all, bool):
        raise TypeError(f"convert: replace_all is {replace_all!r}, but must be True or False")
    for _, layer, reason in linear_layers(model):
        if reason is None:
            if not isinstance(layer, ConvertedLayer):
                layer.__class__ = converted_class(original_class(layer), ())
            vars(layer)["cutlass_replace_all"] = replace_all
    for block in model.modules():
        chains = {name: c for name, c in fusions_of(block).items() if isinstance(c, Chain)}
        if chains:
            block.__class__ = converted_class(original_class(block), tuple(chains))
            vars(block)["cutlass_chains"] = chains
    return model


def check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: model is a {type(model).__name__}, but must be a torch.nn.Module"
        )


def linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Each linear layer with its name, and the reason if it cannot be converted."""
    kinds = layer_kinds()
    uncalled = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    for name, layer in model.named_modules():
        kind = next((kind for kind in kinds if isinstance(layer, kind)), None)
        if kind is None or isinstance(layer, Linear):
            continue
        if layer in uncalled:
            yield name, layer, "MultiheadAttention reads its weight without calling it"
        elif isinstance(layer, ConvertedLayer):
            yield name, layer, None
        elif type(layer).forward is not kind.forward or "forward" in vars(layer):
            yield name, layer, "it has a forward of its own"
        else:
            yield name, layer, _why_class_must_stay(layer)


def fusions_of(block: nn.Module) -> dict[str, Chain | str]:
    """For each method that names a converted layer: its steps, or why it cannot be fused."""
    outcomes = prove(block, original_class(block))
    if outcomes and (reason := _why_class_must_stay(block)):
        return dict.fromkeys(outcomes, f"cannot be replaced, as {reason}")
    return outcomes


def _why_class_must_stay(module: nn.Module) -> str | None:
    if parametrize.is_parametrized(module):
        return "a parametrization owns its class; convert the model before adding that"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy; convert the model after its first call"
    if isinstance(module, fx.GraphModule):
        return "torch.fx owns its class"
    return None
