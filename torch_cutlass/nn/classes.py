"""The classes that converted modules take on.

A module keeps its identity and all of its state, and becomes an instance of a subclass of its own
class that has the same name. So ties, hooks, `isinstance` and look-ups by class name still work.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

from .layers import layer_kinds

_ORIGINAL = "cutlass_original_class"


def original_class(module: nn.Module) -> type:
    original: type = vars(type(module)).get(_ORIGINAL, type(module))
    return original


@cache
def converted_class(original: type, fused: tuple[str, ...], form: type | None) -> type[nn.Module]:
    """A block's class if `fused` names some of its methods, and otherwise a layer's.

    `form` is the base that gives a layer its `forward`, if not the usual one of its kind.
    """

    def reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
        """Pickle cannot find this class by its name, but it can make it again."""
        return _blank, (original, fused, form), module.__getstate__()

    usual = [] if fused else [v for k, v in layer_kinds().items() if issubclass(original, k)]
    kinds = usual if form is None else [form]
    members = {name: _fused_method(original, name) for name in fused}
    members |= {_ORIGINAL: original, "__reduce_ex__": reduce}
    return type(original.__name__, (*kinds, original), {**members, "__module__": __name__})


def _blank(original: type, fused: tuple[str, ...], form: type | None = None) -> nn.Module:
    return object.__new__(converted_class(original, fused, form))


def _fused_method(original: type, name: str) -> Callable[..., Any]:
    proved = getattr(original, name)

    @wraps(proved)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current = getattr(original, name)
        # A slice of a Sequential has its class, but no chains.
        chain = getattr(self, "cutlass_chains", {}).get(name)
        is_as_traced = current is proved and len(args) == 1 and not kwargs
        if chain is not None and is_as_traced and chain.holds_for(self):
            return chain.run(self, args[0])
        return current(self, *args, **kwargs)

    return method
