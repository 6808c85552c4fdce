"""The classes that converted modules take on.

A module keeps its identity and all of its state, and becomes an instance of a subclass of its own
class that has the same name. So ties, hooks, `isinstance` and look-ups by class name still work.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from .interception import Replacement
from .layers import computes_parameters, layer_kinds
from .wrappers import set_class

ORIGINAL = "cutlass_original_class"
# On a fused block: the program of each fused method. It is not pickled, as the code may change.
PROGRAMS = "cutlass_programs"
# On a module that is left to PyTorch. A layer that keeps its precision says why instead.
LEFT_OUT = "cutlass_is_excluded"


def is_left_out(module: nn.Module) -> bool:
    return LEFT_OUT in vars(module)


def original_class(module: nn.Module) -> type:
    original: type = vars(type(module)).get(ORIGINAL, type(module))
    return original


def change_class(module: nn.Module, form: type | None = None) -> None:
    """`form` is the base that gives `module` its `forward`, if not the usual one of a layer."""
    set_class(module, converted_class(original_class(module), form))


@cache
def converted_class(original: type, form: type | None) -> type[nn.Module]:
    base = form or next(v for k, v in layer_kinds().items() if issubclass(original, k))
    members: dict[str, object] = {}
    if issubclass(base, Replacement):
        # FSDP2 may have put a class of its own over one of ours, which knows what it replaced.
        replaces = getattr(original, "cutlass_replaces", None)
        members["cutlass_replaces"] = replaces or (original, base.usual_forward(original))
        members["cutlass_computes_parameters"] = computes_parameters(original)
    bases = (original,) if issubclass(original, base) else (base, original)
    return namesake(bases, members, (converted_class, original, form))


def namesake(
    bases: tuple[type, ...], members: dict[str, object], call: tuple[object, ...]
) -> type[nn.Module]:
    """A class named after its last base.

    Pickle cannot find it by that name, so it stores `call`: the function and the arguments that
    make the class again.
    """

    def reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
        return blank, call, {k: v for k, v in module.__getstate__().items() if k != PROGRAMS}

    ours = {ORIGINAL: bases[-1], "__reduce_ex__": reduce, "__module__": __name__}
    return type(bases[-1].__name__, bases, members | ours)


def blank(make_class: Callable[..., type[nn.Module]], *arguments: Any) -> nn.Module:
    return object.__new__(make_class(*arguments))
