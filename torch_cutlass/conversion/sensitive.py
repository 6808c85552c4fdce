"""The layers that keep their precision because of the part that they play in a model."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from torch import nn


def sensitive_layers(model: nn.Module, stacked: Collection[nn.Module]) -> dict[nn.Module, str]:
    """Each with the reason. `stacked` are the model's modules of experts."""
    finders = {
        "it may be a router": _routers(model, stacked),
        "it is the output head": _heads(model),
        "its model keeps it in FP32": _kept_in_fp32(model, stacked),
        "its weight is tied to an embedding": _tied(model),
        "it is part of an adapter": _adapters(model),
    }
    return {layer: reason for reason, layers in finders.items() for layer in layers}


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


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    words = {x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)}
    yield from (x for x in last_layer(model) if x.out_features in words)
    for head in declared_heads(model):
        yield from head.modules()


def last_layer(model: nn.Module) -> list[nn.Linear]:
    """The last linear layer that is no adapter's, if there is one."""
    adapters = set(_adapters(model))
    return [x for x in model.modules() if isinstance(x, nn.Linear) and x not in adapters][-1:]


def declared_heads(model: nn.Module) -> Iterator[nn.Module]:
    """How Hugging Face models name their head. An adapter may have wrapped it."""
    for block in model.modules():
        get_head = getattr(block, "get_output_embeddings", None)
        # A model that has no head may only pass the question on.
        with suppress(AttributeError, NotImplementedError):
            if callable(get_head) and isinstance(head := get_head(), nn.Module):
                yield head


def _kept_in_fp32(model: nn.Module, stacked: Collection[nn.Module]) -> Iterator[nn.Module]:
    """transformers searches each parameter's name for these patterns, in which `*` is any text."""
    for block in model.modules():
        lists = (vars(block).get(x, getattr(type(block), x, None)) for x in _FP32_LISTS)
        patterns = [entry.replace("*", ".*") for entries in lists for entry in entries or ()]
        for name, layer in block.named_modules() if patterns else ():
            # PEFT moves a layer that it wraps down by one name.
            path = name.replace(".base_layer", "")
            keys = [f"{path}.{x}" for x in (layer._parameters if layer in stacked else ["weight"])]
            if any(re.search(pattern, key) for pattern in patterns for key in keys):
                yield layer


_FP32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


def _tied(model: nn.Module) -> Iterator[nn.Module]:
    embeddings = [x for x in model.modules() if isinstance(x, nn.Embedding)]
    tables = {id(x._parameters.get("weight")) for x in embeddings} - {id(None)}
    others = (x for x in model.modules() if not isinstance(x, nn.Embedding))
    yield from (x for x in others if id(x._parameters.get("weight")) in tables)


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """PEFT's wrappers list the children that are trained. Prompt tuning has an encoder instead."""
    for block in model.modules():
        names = list(getattr(type(block), "adapter_layer_names", ()))
        names += vars(block).get("adapter_layer_names", ())
        names += ["prompt_encoder"] if type(block).__module__.startswith("peft.") else []
        for name in names:
            if (child := block._modules.get(name)) is not None:
                yield from child.modules()
