"""Makes the layers that join a converted model later raise under `batch_invariant`."""

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..linear import Linear
from .adapters import adopt
from .interception import Replacement
from .invariance import set_guard
from .layers import layer_kinds

_WATCHED = "cutlass_is_watched"


def watch(model: nn.Module) -> None:
    for module in model.modules():
        vars(module)[_WATCHED] = True


@register_module_module_registration_hook
def _guard_layers(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if _WATCHED in vars(parent) and child is not None and _WATCHED not in vars(child):
        watch(child)
        adopt(parent, child)
        for layer in (x for x in child.modules() if isinstance(x, tuple(layer_kinds()))):
            set_guard(layer, not isinstance(layer, Replacement | Linear))
