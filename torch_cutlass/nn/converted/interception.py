"""Whether other code expects to see the calls that a converted module would skip."""

import inspect
import sys
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ... import compat
from .invariance import refuse_if_invariant


def genuine(owner: Any, name: str) -> Callable[..., Any] | None:
    """A function of a class or a module as its authors wrote it, or None if it is patched now."""
    function: Callable[..., Any] = getattr(owner, name)
    if isinstance(function, BuiltinFunctionType):
        return function
    if isinstance(owner, type):
        owner = sys.modules[next(x for x in owner.__mro__ if name in vars(x)).__module__]
    is_theirs = getattr(function, "__globals__", None) is vars(owner)
    return function if is_theirs else None


def _as_written(owner: Any, name: str) -> Callable[..., Any] | None:
    """`genuine`, or else the function that a patch wraps, for when that patch is removed."""
    inner: Callable[..., Any] = inspect.unwrap(getattr(owner, name))
    return genuine(owner, name) or (inner if inner is not getattr(owner, name) else None)


_LINEAR, _ADDMM = _as_written(functional, "linear"), _as_written(torch, "addmm")


class Replacement(nn.Module):
    """A base whose `forward` may run in place of that of a module's own class."""

    # If the module was converted: its class before that, and the `forward` that ours stands for.
    cutlass_replaces: ClassVar[tuple[type[nn.Module], object] | None] = None

    @staticmethod
    def usual_forward(original: type[nn.Module]) -> object:
        """The `forward` of `original`, if it is the one that ours stands for."""
        return genuine(original, "forward")

    def why_intercepted(self) -> str | None:
        """Why this call must run the module's own code, or None."""
        replaces = self.cutlass_replaces
        if replaces is None:
            return None
        if replaces[0].forward is not replaces[1]:
            return "its class's forward is patched"
        return why_all_are_intercepted()

    def stand_aside(self, reason: str, *args: Tensor) -> Tensor:
        """Runs the module's own `forward`, unless `batch_invariant` forbids that."""
        refuse_if_invariant(self, reason)
        assert self.cutlass_replaces is not None
        out: Tensor = self.cutlass_replaces[0].forward(self, *args)
        return out


def why_all_are_intercepted() -> str | None:
    if functional.linear is not _LINEAR or torch.addmm is not _ADDMM:
        return "PyTorch's function for it is patched"
    for mode in compat.function_modes() if compat.has_function_mode() else ():
        # PyTorch's own set the default device, or trace.
        if not type(mode).__module__.startswith("torch."):
            return "a TorchFunctionMode is active"
    return None


def only_runs_forward(*modules: nn.Module) -> bool:
    """Whether calling each module would run its class's `forward`, and nothing else."""
    for module in modules:
        if "forward" in module.__dict__ or type(module).__call__ is not nn.Module.__call__:
            return False
    return not compat.has_hooks(*modules)
