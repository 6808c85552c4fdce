"""What accelerate and FSDP2 do to a module, and so to the weights that its calls see."""

import sys
from functools import partial
from types import MethodType

import torch
from torch import Tensor, nn

from ... import compat


def _forward_slot(module: nn.Module) -> str:
    """accelerate's hook is a `forward` on the instance, which calls a bound method that it kept."""
    forward = vars(module).get("forward")
    is_hook = isinstance(forward, partial) and forward.func.__module__ == "accelerate.hooks"
    return "_old_forward" if is_hook else "forward"


def has_instance_forward(module: nn.Module) -> bool:
    """Whether a call may run something in place of the `forward` of the module's class."""
    forward = vars(module).get(_forward_slot(module))
    return forward is not None and forward != MethodType(type(module).forward, module)


def hides_class_forward(module: nn.Module) -> bool:
    """`Accelerator.prepare` wraps a model's bound `forward` in autocast, and keeps it."""
    is_prepared = vars(module).get("_original_forward") == MethodType(type(module).forward, module)
    return has_instance_forward(module) and not is_prepared


def set_class(module: nn.Module, new: type[nn.Module]) -> None:
    """Also rebinds the `forward` that accelerate kept, which belongs to the old class."""
    slot, follows_class = _forward_slot(module), not has_instance_forward(module)
    module.__class__ = new
    if follows_class and slot == "forward":
        vars(module).pop(slot, None)  # Removing accelerate's hook leaves it.
    elif follows_class:
        vars(module)[slot] = MethodType(new.forward, module)


def offloaded_modules(model: nn.Module) -> dict[nn.Module, torch.device]:
    """Those whose parameters accelerate brings in for each call, and to which device."""
    devices: dict[nn.Module, torch.device] = {}
    for module in model.modules():
        outer = vars(module).get("_hf_hook")
        for hook in getattr(outer, "hooks", [outer]):
            if getattr(hook, "offload", False):
                covered = module.modules() if hook.place_submodules else [module]
                devices |= dict.fromkeys(covered, torch.device(hook.execution_device))
    return devices


def sharded_modules(model: nn.Module) -> dict[nn.Module, torch.dtype | None]:
    """Those whose parameters FSDP2 gathers for each call, and the dtype that it casts them to."""
    dtypes: dict[nn.Module, torch.dtype | None] = {}
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():  # Parents come first, so the nearest one counts.
            if isinstance(module, fsdp.FSDPModule):
                dtypes |= dict.fromkeys(module.modules(), compat.gathered_dtype(module))
    return dtypes


class WeightsAsCalled:
    """Between calls, a weight may be sharded, in another dtype, or elsewhere."""

    def __init__(self, model: nn.Module) -> None:
        self._devices = offloaded_modules(model)
        self._gathered = sharded_modules(model)

    def __call__(self, module: nn.Module, weight: Tensor) -> Tensor:
        """`weight`, or a blank with the shape, the dtype and the device that it has in a call."""
        mesh = getattr(weight, "device_mesh", None)
        if module in self._gathered and mesh is not None:
            dtype = self._gathered[module] or weight.dtype
            return torch.empty((), dtype=dtype, device=mesh.device_type).expand(weight.shape)
        if module in self._devices:
            blank = torch.empty((), dtype=weight.dtype, device=self._devices[module])
            return blank.expand(weight.shape)
        return weight
