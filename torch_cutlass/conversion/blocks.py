"""The class that a fused block takes on, whose methods run their chains while those hold."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from torch import nn

from ..nn.converted.classes import (
    CHAINS,
    ORIGINAL,
    blank,
    converted_class,
    namesake,
    original_class,
)
from ..nn.converted.wrappers import hides_class_forward, set_class
from .fusion import Chain
from .patterns import prove


def install_chains(block: nn.Module, chains: dict[str, Chain]) -> None:
    set_class(block, fused_class(original_class(block), tuple(chains)))
    vars(block)[CHAINS] = chains


def runs_chain(block: nn.Module, name: str, chain: Chain) -> bool:
    """Whether a call of this method reaches the code that `chain` was proved from."""
    owner = next(x for x in type(block).__mro__ if name in vars(x))
    if vars(owner).get("cutlass_methods", {}).get(name) is not vars(owner)[name]:
        return False
    is_patched = hides_class_forward(block) if name == "forward" else name in vars(block)
    return not is_patched and getattr(vars(owner)[ORIGINAL], name) is chain.method


@cache
def fused_class(original: type[nn.Module], names: tuple[str, ...]) -> type[nn.Module]:
    def restore(block: nn.Module, state: dict[str, Any]) -> None:
        """The code may have changed since the block was pickled, so it is proved again."""
        original.__setstate__(block, state | {CHAINS: {}})
        # A child that refers to its block may still be empty. The block then stays unfused.
        with suppress(AttributeError):
            outcomes = prove(block, original)
            vars(block)[CHAINS] = {k: x for k, x in outcomes.items() if isinstance(x, Chain)}

    methods = {name: _fused_method(original, name) for name in names}
    members = {**methods, "cutlass_methods": methods, "__setstate__": restore}
    return namesake((original,), members, (fused_class, original, names))


def blank_version_1(original: type, fused: tuple[str, ...], form: type | None = None) -> nn.Module:
    """What 0.1.0's pickles call, for blocks and for layers."""
    return blank(fused_class, original, fused) if fused else blank(converted_class, original, form)


def _fused_method(original: type, name: str) -> Callable[..., Any]:
    @wraps(getattr(original, name))
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A slice of a Sequential has its class, but no chains.
        current, chain = getattr(original, name), getattr(self, CHAINS, {}).get(name)
        is_as_traced = len(args) == 1 and not kwargs
        if chain is not None and is_as_traced and current is chain.method and chain.holds_for(self):
            return chain.run(self, args[0])
        return current(self, *args, **kwargs)

    return method
