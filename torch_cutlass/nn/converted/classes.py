"""The classes that converted modules take on.

A module keeps its identity and all of its state, and becomes an instance of a subclass of its own
class that has the same name. So ties, hooks, `isinstance` and look-ups by class name still work.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from torch import nn

from ...conversion.fusion import Chain
from ...conversion.patterns import prove
from .interception import Replacement
from .layers import computes_parameters, layer_kinds
from .wrappers import hides_class_forward, set_class

_ORIGINAL = "cutlass_original_class"
CHAINS = "cutlass_chains"


def original_class(module: nn.Module) -> type:
    original: type = vars(type(module)).get(_ORIGINAL, type(module))
    return original


def change_class(module: nn.Module, form: type | None = None) -> None:
    """`form` is the base that gives `module` its `forward`, if not the usual one of a layer."""
    set_class(module, converted_class(original_class(module), (), form))


def install_chains(block: nn.Module, chains: dict[str, Chain]) -> None:
    set_class(block, converted_class(original_class(block), tuple(chains), None))
    vars(block)[CHAINS] = chains


def runs_chain(block: nn.Module, name: str, chain: Chain) -> bool:
    """Whether a call of this method reaches the code that `chain` was proved from."""
    owner = next(x for x in type(block).__mro__ if name in vars(x))
    if vars(owner).get("cutlass_methods", {}).get(name) is not vars(owner)[name]:
        return False
    is_patched = hides_class_forward(block) if name == "forward" else name in vars(block)
    return not is_patched and getattr(vars(owner)[_ORIGINAL], name) is chain.method


@cache
def converted_class(original: type, fused: tuple[str, ...], form: type | None) -> type[nn.Module]:
    """A block's class if `fused` names some of its methods, and otherwise a layer's."""

    def reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
        """Pickle cannot find this class by its name, but it can make it again."""
        state = module.__getstate__()
        return _blank, (original, fused, form), {k: v for k, v in state.items() if k != CHAINS}

    usual = [] if fused else [v for k, v in layer_kinds().items() if issubclass(original, k)]
    kinds = usual if form is None else [form]
    methods = {name: _fused_method(original, name) for name in fused}
    members: dict[str, object] = {_ORIGINAL: original, "__reduce_ex__": reduce}
    if fused:
        members |= {**methods, "cutlass_methods": methods, "__setstate__": _prover(original)}
    elif issubclass(kinds[0], Replacement):
        # FSDP2 may have put a class of its own over one of ours, which knows what it replaced.
        replaces = getattr(original, "cutlass_replaces", None)
        members["cutlass_replaces"] = replaces or (original, kinds[0].usual_forward(original))
        members["cutlass_computes_parameters"] = computes_parameters(original)
    kinds = [kind for kind in kinds if not issubclass(original, kind)]
    return type(original.__name__, (*kinds, original), {**members, "__module__": __name__})


def _blank(original: type, fused: tuple[str, ...], form: type | None = None) -> nn.Module:
    return object.__new__(converted_class(original, fused, form))


def _prover(original: type[nn.Module]) -> Callable[[nn.Module, dict[str, Any]], None]:
    def restore(block: nn.Module, state: dict[str, Any]) -> None:
        """The code may have changed since the block was pickled, so it is proved again."""
        original.__setstate__(block, state | {CHAINS: {}})
        # A child that refers to its block may still be empty. The block then stays unfused.
        with suppress(AttributeError):
            outcomes = prove(block, original)
            vars(block)[CHAINS] = {k: x for k, x in outcomes.items() if isinstance(x, Chain)}

    return restore


def _fused_method(original: type, name: str) -> Callable[..., Any]:
    @wraps(getattr(original, name))
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current = getattr(original, name)
        # A slice of a Sequential has its class, but no chains.
        chain = getattr(self, CHAINS, {}).get(name)
        is_as_traced = len(args) == 1 and not kwargs
        if chain is not None and is_as_traced and current is chain.method and chain.holds_for(self):
            return chain.run(self, args[0])
        return current(self, *args, **kwargs)

    return method
