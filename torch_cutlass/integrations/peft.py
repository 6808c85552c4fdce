"""Gives the layers that PEFT copies in order to train them a weight that can be trained."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from ..nn.quantized_layer import QuantizedLayer


def _update(table: str, update: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """`table` is the wrapper's attribute that holds each adapter's copy."""
    result = update(wrapper, *args, **kwargs)
    for adapter, copy in getattr(wrapper, table).items():
        for layer in [x for x in copy.modules() if isinstance(x, QuantizedLayer)]:
            is_trained = adapter in wrapper.active_adapters
            layer.unquantize(nn.Parameter(layer.weight.clone().contiguous(), is_trained))
    return result


update_modules_to_save = partial(_update, "modules_to_save")
update_ln_tuning = partial(_update, "ln_tuning_layers")
