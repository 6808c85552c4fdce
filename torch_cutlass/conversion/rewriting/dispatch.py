"""The method that a fused block's class has in the place of each rewritten one."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from ...nn.converted.classes import PROGRAMS

_STANDS_FOR = "cutlass_stands_for"


def fused_method(original: type, name: str) -> Callable[..., Any]:
    @wraps(getattr(original, name))
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A slice of a Sequential has its class, but no programs.
        current, program = getattr(original, name), getattr(self, PROGRAMS, {}).get(name)
        if program is not None and current is program.method:
            return program.rewritten(self, *args, **kwargs)
        return current(self, *args, **kwargs)

    setattr(method, _STANDS_FOR, original)
    return method


def fused_from(kind: type, name: str) -> Any:
    """The class whose method this one of `kind` stands for, if it is fused or wraps a fused one."""
    return getattr(getattr(kind, name, None), _STANDS_FOR, None)


def is_fused_method(function: object) -> bool:
    return getattr(function, "__globals__", None) is globals()
