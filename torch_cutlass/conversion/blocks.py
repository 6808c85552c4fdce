"""The class that a fused block takes on, whose methods run their programs."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any

from torch import fx, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from ..nn.converted.classes import (
    PROGRAMS,
    blank,
    converted_class,
    is_left_out,
    namesake,
    original_class,
)
from ..nn.converted.interception import Replacement
from ..nn.converted.layers import layer_kinds
from ..nn.converted.wrappers import hides_class_forward, set_class
from .fusions import Settings
from .rewriting.dispatch import fused_from, fused_method
from .rewriting.program import Program, rewrite
from .rewriting.straight_line import UnprovedError

# On the class of a fused block: the names of its fused methods.
_FUSED = "cutlass_fused_methods"
_PROOFS_OF_VERSION_1 = "cutlass_chains"


def fuse_block(block: nn.Module, settings: Settings) -> None:
    """Its children must have their final classes."""
    programs = _programs(block, settings)
    if _FUSED in vars(type(block)):
        set_class(block, original_class(block))
    # FSDP2 may have put a class of its own over ours, whose methods then serve.
    if missing := tuple(name for name in programs if not fused_from(type(block), name)):
        set_class(block, fused_class(original_class(block), missing))
    if programs or PROGRAMS in vars(block):
        # Plain values, since they are pickled.
        vars(block).update(
            {PROGRAMS: programs},
            cutlass_replace_all=settings.replace_all,
            cutlass_skip_fusions=settings.skip_fusions,
        )


def settings_of(block: nn.Module) -> Settings:
    state = vars(block)
    return Settings(state.get("cutlass_replace_all", False), state.get("cutlass_skip_fusions", ()))


def outcomes_of(block: nn.Module, settings: Settings) -> dict[str, Program | str]:
    """For `forward` and the methods that it names: a program, or why there is none."""
    if (
        isinstance(block, (Replacement, *layer_kinds()))
        or is_left_out(block)
        or _is_whole_model(block)
    ):
        return {}
    outcomes: dict[str, Program | str] = {}
    inlined: set[object] = set()
    for name, method in _methods(type(block), "forward", set()):
        if method not in inlined:
            outcomes[name] = outcome = _outcome(block, method, settings)
            inlined |= outcome.inlined if isinstance(outcome, Program) else set()
    if reason := why_class_must_stay(block):
        return dict.fromkeys(outcomes, f"cannot be replaced, as {reason}")
    return outcomes


def _outcome(block: nn.Module, method: FunctionType, settings: Settings) -> Program | str:
    try:
        return rewrite(block, method, settings)
    except UnprovedError as error:
        return str(error)


def _programs(block: nn.Module, settings: Settings) -> dict[str, Program]:
    return {k: x for k, x in outcomes_of(block, settings).items() if isinstance(x, Program)}


def _is_whole_model(block: nn.Module) -> bool:
    """transformers finds what it knows of a model by the name of the module of its class."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(block, library.PreTrainedModel)


def _methods(kind: type, name: str, seen: set[str]) -> Iterator[tuple[str, FunctionType]]:
    method = inspect.getattr_static(fused_from(kind, name) or kind, name, None)
    if (
        isinstance(method, FunctionType)
        and name not in seen
        and method is not vars(nn.Module).get(name)
    ):
        seen.add(name)
        yield name, method
        code = getattr(inspect.unwrap(method), "__code__", None)
        for other in code.co_names if code else ():
            yield from _methods(kind, other, seen)


def why_class_must_stay(module: nn.Module) -> str | None:
    if parametrize.is_parametrized(module):
        return "a parametrization owns its class; convert the model before adding that"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy; convert the model after its first call"
    if isinstance(module, fx.GraphModule):
        return "torch.fx owns its class"
    return None


def runs_program(block: nn.Module, name: str, program: Program) -> bool:
    """Whether a call of this method reaches `program`."""
    original = fused_from(type(block), name)
    is_patched = hides_class_forward(block) if name == "forward" else name in vars(block)
    return not is_patched and getattr(original, name, None) is program.method


@cache
def fused_class(original: type[nn.Module], names: tuple[str, ...]) -> type[nn.Module]:
    def restore(block: nn.Module, state: dict[str, Any]) -> None:
        """The code may have changed since the block was pickled, so it is read again."""
        original.__setstate__(block, {k: x for k, x in state.items() if k != _PROOFS_OF_VERSION_1})
        vars(block)[PROGRAMS] = {}
        # A child that refers to its block may still be empty. The block then stays unfused.
        with suppress(AttributeError):
            vars(block)[PROGRAMS] = _programs(block, settings_of(block))

    methods = {name: fused_method(original, name) for name in names}
    members = {**methods, _FUSED: names, "__setstate__": restore}
    return namesake((original,), members, (fused_class, original, names))


def blank_version_1(original: type, fused: tuple[str, ...], form: type | None = None) -> nn.Module:
    """What 0.1.0's pickles call, for blocks and for layers."""
    return blank(fused_class, original, fused) if fused else blank(converted_class, original, form)


class ProofOfVersion1:
    """Stands for those that 0.1.0's pickles hold, which loading drops."""
