"""Gives the layers that PEFT copies in order to train them a weight that can be trained."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch import nn

from ..nn.quantized_layer import FrozenLayer
from ..ops.dispatch.imports import after_import


def _widening(update: Callable[..., Any], table: str) -> Callable[..., Any]:
    @wraps(update)
    def method(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result = update(wrapper, *args, **kwargs)
        for adapter, copy in getattr(wrapper, table).items():
            for layer in [x for x in copy.modules() if isinstance(x, FrozenLayer)]:
                is_trained = adapter in wrapper.active_adapters
                layer.widen(nn.Parameter(layer.weight.clone().contiguous(), is_trained))
        return result

    return method


def _wrap(module: str, class_name: str, method: str, table: str) -> None:
    owner = getattr(sys.modules[module], class_name)
    setattr(owner, method, _widening(getattr(owner, method), table))


for _place in (
    ("peft.utils.other", "ModulesToSaveWrapper", "update", "modules_to_save"),
    ("peft.tuners.ln_tuning.layer", "LNTuningLayer", "update_layer", "ln_tuning_layers"),
):
    after_import(_place[0], partial(_wrap, *_place))
