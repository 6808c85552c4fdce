"""What a list of statements reads and writes, and its form with one call in each statement."""

import ast
import copy
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from .source import OURS

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)
# The fields that hold statements. What `try` holds is left alone: a handler sees half-done work.
BODIES = {ast.If: ("body", "orelse"), ast.With: ("body",), ast.For: ("body",), ast.While: ("body",)}


def reads(nodes: Iterable[ast.AST]) -> set[str]:
    """The names whose values matter, which includes those of `x += y` and `del x`."""
    names = set()
    for node in (x for root in nodes for x in ast.walk(root)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
    return names


def writes(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and type(x.ctx) is not ast.Load}


def captured(function: ast.FunctionDef) -> set[str]:
    """What inner functions may read at any time."""
    return reads(x for part in function.body for x in ast.walk(part) if isinstance(x, _SCOPES))


def live_before(statements: list[ast.stmt], live: set[str]) -> list[set[str]]:
    """The names that may be read from each statement on, and last those of `live`."""
    sets = [live]
    for statement in reversed(statements):
        # An early exit skips the assignments that follow it.
        exits = any(isinstance(x, ast.Break | ast.Continue) for x in ast.walk(statement))
        killed = {name for target in getattr(statement, "targets", ()) for name in writes(target)}
        sets.append((sets[-1] - killed) | reads([statement]) | (live if exits else set()))
    return sets[::-1]


def changed_in_place(function: ast.FunctionDef) -> set[str]:
    """The names of values that `x += y`, `x[i] = y` or `x.add_(y)` change, and of their aliases."""
    bases: list[ast.AST] = []
    for node in ast.walk(function):
        match node:
            case ast.AugAssign(base) | ast.Subscript(base, _, ast.Store()):
                bases.append(base)
            case ast.Attribute(base, name) if name.endswith("_") and not name.startswith("_"):
                bases.append(base)
    names = {x.id for base in bases for x in ast.walk(base) if isinstance(x, ast.Name)}
    copies = [x for x in ast.walk(function) if isinstance(x, ast.Assign)]
    return names | reads(x for x in copies if isinstance(x.value, ast.Name) and writes(x) & names)


def flattened(statements: list[ast.stmt], numbers: Iterator[int] | None = None) -> list[ast.stmt]:
    """Nested calls and operators get statements of their own, in Python's order of evaluation.

    So `x = x + attend(norm(x))` falls into what comes before `attend`, that call, and the rest.
    """
    numbers = numbers or count()
    flat: list[ast.stmt] = []

    def named(value: ast.expr) -> ast.expr:
        name = f"{OURS}value{next(numbers)}"
        assignment = ast.Assign([ast.Name(name, ast.Store())], simplified(value))
        flat.append(ast.copy_location(assignment, value))
        return ast.copy_location(ast.Name(name, ast.Load()), value)

    def simplified(value: ast.expr) -> ast.expr:
        value = copy.copy(value)
        places = _operands(value)
        last = max((i for i, (_, _, x) in enumerate(places) if _computes(x)), default=-1)
        for holder, key, operand in places[: last + 1]:
            if not isinstance(operand, ast.Name | ast.Constant):
                holder[key] = named(operand)
        return value

    for statement in (copy.copy(x) for each in statements for x in _with_one_exit(each)):
        for field in BODIES.get(type(statement), ()):
            setattr(statement, field, flattened(getattr(statement, field), numbers))
        match statement:
            case _ if any(isinstance(x, ast.NamedExpr) for x in ast.walk(statement)):
                pass
            case ast.Assign(_, value) | ast.AnnAssign(_, _, ast.expr() as value):
                statement.value = simplified(value)
            case ast.Return(ast.expr() as value) | ast.AugAssign(ast.Name(), _, value):
                statement.value = value if isinstance(value, ast.Name) else named(value)
        flat.append(statement)
    return _with_deletions(flat)


def _with_one_exit(statement: ast.stmt) -> list[ast.stmt]:
    """A segment cannot return. So an `if` that returns on both sides assigns its result first."""
    match statement:
        case ast.If(
            test, [*body, ast.Return(ast.expr() as a)], [*orelse, ast.Return(ast.expr() as b)]
        ):
            name = f"{OURS}returned"
            ends = [
                ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], x), x) for x in (a, b)
            ]
            branch = ast.If(test, [*body, ends[0]], [*orelse, ends[1]])
            result = ast.Return(ast.Name(name, ast.Load()))
            return [ast.copy_location(branch, statement), ast.copy_location(result, statement)]
    return [statement]


def _computes(value: ast.expr) -> bool:
    if isinstance(value, ast.Tuple):
        return any(map(_computes, value.elts))
    return isinstance(value, ast.Call | ast.BinOp)


def _operands(value: ast.expr) -> list[tuple[Any, str | int, ast.expr]]:
    """Those that are evaluated first, in order, each with its place in the copy `value`."""
    places: list[tuple[Any, str | int, ast.expr]] = []
    items: list[ast.expr] = []
    if isinstance(value, ast.BinOp):
        return [(vars(value), side, getattr(value, side)) for side in ("left", "right")]
    if isinstance(value, ast.Tuple):
        items = value.elts = list(value.elts)
    elif isinstance(value, ast.Call):
        items = value.args = list(value.args)
        if isinstance(value.func, ast.Attribute):
            value.func = copy.copy(value.func)
            places.append((vars(value.func), "value", value.func.value))
        else:
            places.append((vars(value), "func", value.func))
    for index, item in enumerate(items):
        if isinstance(item, ast.Starred):
            return places
        places.append((items, index, item))
    if isinstance(value, ast.Call):
        value.keywords = [copy.copy(keyword) for keyword in value.keywords]
        for keyword in value.keywords:
            if keyword.arg is None:
                break
            places.append((vars(keyword), "value", keyword.value))
    return places


def _with_deletions(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Our temporaries must hold a tensor no longer than Python's own stack would."""
    own = {x for s in statements if isinstance(s, ast.Assign) for x in writes(s) if OURS in x}
    result: list[ast.stmt] = []
    for statement in reversed(statements):
        last_read, own = sorted(own & reads([statement])), own - reads([statement])
        if last_read and not isinstance(statement, ast.Return):
            deletion = ast.Delete([ast.Name(name, ast.Del()) for name in last_read])
            result.append(ast.copy_location(deletion, statement))
        result.append(statement)
    return result[::-1]
