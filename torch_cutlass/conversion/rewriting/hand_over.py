"""Follows a variable from a block's segment into the child that its next statement calls.

A decoder layer's norm and its attention's q, k and v lie in two methods. The norm may leave out its
wide result only if nothing but those layers can get at it: the block drops the variable, the
child's first segment gives it only to them, and at each call no hook, patch or compiler is between.
"""

import ast
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from torch import nn

from ...compat import may_be_compiled
from ...nn.converted.classes import PROGRAMS
from ...nn.converted.interception import only_runs_forward
from .dispatch import fused_from, is_fused_method
from .statements import reads, writes

# The homes of `deprecate_kwarg` and `use_kernelized_func`, which only pass their arguments on.
_PASS_ON = ("transformers.utils.deprecation", "kernels.")


class Readers(NamedTuple):
    """The FP8 layers that alone read one argument of a method."""

    # That of the method's first segment.
    known_inputs: Callable[[nn.Module], dict[int, Any] | None]
    positions: list[int]


def argument_keys(method: Any, name: str) -> list[int | str]:
    """How a call may pass this parameter. None will do if an unknown decorator could read it."""
    while hasattr(method, "__wrapped__"):
        if not getattr(method, "__globals__", {}).get("__name__", "").startswith(_PASS_ON):
            return []
        method = method.__wrapped__
    keys: list[int | str] = []
    for position, each in enumerate(inspect.signature(method).parameters.values(), -1):
        if each.name == name:
            keys += [position] * (each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))
            keys += [name] * (each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return keys


def handed_over(
    following: list[ast.stmt], owner: str, live: Collection[str]
) -> Iterator[tuple[str, str, int | str]]:
    """Each variable that only the next call reads, with the child's name and its argument's key.

    `live` are the variables that may be read after the first of the `following` statements.
    """
    match following:
        case [
            ast.Assign(_, ast.Call(ast.Attribute(ast.Name(base), child)) as call) as first,
            *rest,
        ] if base == owner:
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
        case _:
            return
    parts = [part for x in given for part in ast.walk(x)]
    if any(isinstance(x, ast.Starred | ast.Call | ast.NamedExpr) for x in parts):
        return
    dropped = writes(first) | (reads(rest[:1]) if rest and type(rest[0]) is ast.Delete else set())
    names = [x.id for x in ast.walk(first) if isinstance(x, ast.Name) and type(x.ctx) is ast.Load]
    keys = [*range(len(call.args)), *(keyword.arg for keyword in call.keywords)]
    for key, x in zip(keys, given, strict=True):
        is_read_once = key is not None and isinstance(x, ast.Name) and names.count(x.id) == 1
        if is_read_once and (x.id in dropped or x.id not in live):  # type: ignore[attr-defined]
            yield x.id, child, key  # type: ignore[attr-defined,misc]


def readers_of(child: Any, key: int | str) -> Readers | None:
    program = getattr(child, PROGRAMS, {}).get("forward")
    return program.float8_readers.get(key) if program else None


def layers_in(child: Any, key: int | str) -> list[Any] | None:
    """Those that alone would read this argument if `child` were called now."""
    if not (readers := readers_of(child, key)) or not is_fused_method(type(child).forward):
        return None
    if fused_from(type(child), "forward").forward is not getattr(child, PROGRAMS)["forward"].method:
        return None
    if not only_runs_forward(child) or may_be_compiled(child):
        return None
    known = readers.known_inputs(child)
    return None if known is None else [known[position] for position in readers.positions]
