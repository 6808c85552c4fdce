"""From a function to its syntax tree, and from a changed tree back to a function."""

import ast
import copy
import inspect
import linecache
import warnings
from collections.abc import Iterator
from functools import cache, lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from .straight_line import UnprovedError, traced_definition

# The prefix of each name that we add to a function.
OURS = "_cutlass_"
# These see or change a function's variables in ways that its statements do not show.
_UNSAFE_NODES = (ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, ast.Await)
_UNSAFE_NAMES = {"locals", "vars", "eval", "exec"}


@cache
def definition(code: CodeType, filename: str) -> ast.FunctionDef:
    """Code objects of different files may be equal, hence `filename`. Do not change the tree."""
    codes, trees = _compiled_file(filename, "".join(linecache.getlines(filename)))
    # The file may have been edited since it was imported.
    tree = trees.get((code.co_name, code.co_firstlineno)) if code in codes else None
    if tree is None:
        return traced_definition(code, OURS)
    for node in ast.walk(tree):
        name = getattr(node, "id", None) or getattr(node, "attr", "")
        is_mangled = name.startswith("__") and not name.endswith("__")
        if isinstance(node, _UNSAFE_NODES) or is_mangled or name in _UNSAFE_NAMES:
            raise UnprovedError("is a generator, or reaches variables by name or by scope")
    return tree


@lru_cache(maxsize=16)
def _compiled_file(
    filename: str, text: str
) -> tuple[set[CodeType], dict[tuple[str, int], ast.FunctionDef]]:
    """The code of each function in a file, and its tree by its name and first line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They were given when the file was imported.
            module = ast.parse(text)
            code = compile(text, filename, "exec", dont_inherit=True)
    except SyntaxError:
        return set(), {}
    return set(_nested(code)), {
        (node.name, min([node.lineno, *(x.lineno for x in node.decorator_list)])): node
        for node in _functions(module)
    }


def _functions(node: ast.AST) -> Iterator[ast.FunctionDef]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield child
        if not isinstance(child, ast.expr):
            yield from _functions(child)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def innermost(function: FunctionType) -> FunctionType:
    """The function under all decorators."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType):
        raise UnprovedError("is not written in Python")
    return inner


def rebuilt(function: FunctionType, body: list[ast.stmt], values: dict[str, Any]) -> FunctionType:
    """`function`, with this body inside its decorators. The body may read `values` by name.

    It keeps its globals, file and line numbers, so that patches, debuggers and tracebacks work.
    """
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        cells = cells_of(function)
        holders = [name for name, cell in cells.items() if _holds(cell, wrapped)]
        if not holders:
            raise UnprovedError("has a decorator that does not hold it in a closure")
        cells |= dict.fromkeys(holders, CellType(rebuilt(wrapped, body, values)))
        return _with_code(function, function.__code__, cells)
    code = function.__code__
    cells = cells_of(function) | {name: CellType(x) for name, x in values.items()}
    tree = copy.copy(definition(code, code.co_filename))
    tree.body, tree.decorator_list = body, []
    # Inside a function that has them as parameters, these names become free variables.
    scope: Any = ast.parse(f"def scope({', '.join(cells)}): pass")
    tree.name, scope.body[0].body = f"{OURS}method", [tree]
    ast.fix_missing_locations(scope)
    compiled = compile(scope, code.co_filename, "exec", dont_inherit=True)
    new = next(x for x in _nested(compiled) if x.co_name == tree.name)
    return _with_code(function, _shared(new.replace(co_name=code.co_name), new.co_filename), cells)


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value


@cache
def _shared(code: CodeType, filename: str) -> CodeType:
    """One object for all blocks of a class, since Dynamo keeps what it compiled on the code."""
    return code


def _with_code(like: FunctionType, code: CodeType, cells: dict[str, CellType]) -> FunctionType:
    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, like.__globals__, None, like.__defaults__, closure)
    function.__kwdefaults__, function.__qualname__ = like.__kwdefaults__, like.__qualname__
    return function
