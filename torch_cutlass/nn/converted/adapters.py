"""Converts PEFT's LoRA layers, whether they come before `convert` or after it."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from .classes import change_class
from .interception import genuine
from .layers import HighPrecisionLayer
from .projections import ConvertedLora

# On a LoRA layer's tables of `a` and `b`: the `replace_all` of the layers that join them.
_OF_NEW_PARTS = "cutlass_replace_all"


def lora_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Those round a converted layer, with their names."""
    # No model holds one before this is imported.
    if peft := sys.modules.get("peft.tuners.lora.layer"):
        for name, layer in model.named_modules():
            if isinstance(layer, peft.Linear) and isinstance(layer.base_layer, HighPrecisionLayer):
                yield name, layer


def fuse_adapters(model: nn.Module, is_wanted: bool) -> None:
    """Sets whether adapters join the products of the converted layers, now and later."""
    for layer in model.modules():
        if isinstance(layer, HighPrecisionLayer):
            vars(layer)["cutlass_takes_adapters"] = is_wanted
    _convert(model)


def adopt(parent: nn.Module, child: nn.Module) -> None:
    """For a module that joins a converted model."""
    _convert_part(parent, child)
    for layer in _convert(child):
        for table in (layer.lora_A, layer.lora_B):
            for part in table.values():
                _convert_part(table, part)


def _convert(model: nn.Module) -> list[Any]:
    layers = [x for _, x in lora_layers(model) if x.base_layer.cutlass_takes_adapters]
    for layer in layers:
        usual = genuine(sys.modules["peft.tuners.lora.layer"].Linear, "forward")
        if type(layer).forward is usual:
            change_class(layer, ConvertedLora)
        for table in (layer.lora_A, layer.lora_B):
            vars(table)[_OF_NEW_PARTS] = layer.base_layer.cutlass_replace_all
    return [layer for layer in layers if isinstance(layer, ConvertedLora)]


def _convert_part(table: nn.Module, part: nn.Module) -> None:
    if (
        isinstance(table, nn.ModuleDict)
        and _OF_NEW_PARTS in vars(table)
        and type(part) is nn.Linear
    ):
        change_class(part)
        vars(part)["cutlass_replace_all"] = vars(table)[_OF_NEW_PARTS]
