"""Recovers the statements of a function that has no source, such as a lambda or one from stdin.

A trace shows one path through a function. So the bytecode is first checked to have no other.
"""

import ast
import dis
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NoReturn

# By prefix, as each Python has its own variants. None of these jumps, compares or stores outside
# the frame.
_STRAIGHT_OPCODES = (
    *("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"),
    *("LOAD_DEREF", "COPY_FREE_VARS", "STORE_FAST", "BINARY_", "UNARY_NEGATIVE", "CALL", "PRECALL"),
    *("KW_NAMES", "PUSH_NULL", "RESUME", "RETURN_VALUE", "NOP", "EXTENDED_ARG", "BUILD_TUPLE"),
    *("BUILD_SLICE", "UNPACK_SEQUENCE"),
)
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "pow": "**"}
_NO_SOURCE = "has no source that matches its code, and does more than run straight through"


class UnprovedError(Exception):
    """Says why some code cannot be fused. The text follows "it"."""


def traced_definition(code: CodeType, prefix: str) -> ast.FunctionDef:
    """With a statement for each operation, which assigns to a name that starts with `prefix`."""
    instructions = list(dis.get_instructions(code))
    is_straight = all(
        x.opname.startswith(_STRAIGHT_OPCODES) and not x.argrepr.endswith("=") for x in instructions
    )
    has_stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if not is_straight or has_stars or code.co_kwonlyargcount or "super" in code.co_names:
        raise UnprovedError(_NO_SOURCE)
    lines: list[str] = []
    counts = [x.argval for x in instructions if x.opname == "UNPACK_SEQUENCE"]
    symbol = _symbol_class(lines, counts, prefix)
    parameters = code.co_varnames[: code.co_argcount]
    closure = tuple(CellType(symbol(name)) for name in code.co_freevars)
    function = FunctionType(code, {x: symbol(x) for x in code.co_names}, None, None, closure)
    try:
        lines.append(f"return {_text(function(*map(symbol, parameters)))}")
    except (TypeError, AttributeError, LookupError, ValueError) as error:
        raise UnprovedError(_NO_SOURCE) from error
    if counts:  # Something other than a symbol was unpacked.
        raise UnprovedError(_NO_SOURCE)
    tree: Any = ast.parse(f"def traced({', '.join(parameters)}): {'; '.join(lines)}").body[0]
    found: ast.FunctionDef = ast.increment_lineno(tree, code.co_firstlineno - 1)
    return found


class _Symbol:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> NoReturn:
        raise TypeError("a symbol has no value to format")


def _text(value: object) -> str:
    if issubclass(type(value), _Symbol):
        name: str = object.__getattribute__(value, "_name")
        return name
    if isinstance(value, tuple):
        return f"({''.join(f'{_text(x)}, ' for x in value)})"
    if isinstance(value, slice):
        parts = value.start, value.stop, value.step
        return ":".join("" if x is None else _text(x) for x in parts)
    return ast.unparse(ast.Constant(value))  # type: ignore[arg-type]


def _symbol_class(lines: list[str], counts: list[int], prefix: str) -> Callable[[str], object]:
    """Whatever is done to its instances adds to `lines`. `counts` are those of each unpacking."""

    def record(template: str, *values: object) -> object:
        name = f"{prefix}traced{len(lines)}"
        lines.append(f"{name} = {template.format(*map(_text, values))}")
        return symbol(name)

    def call(function: object, /, *args: object, **kwargs: object) -> object:
        fields = ["{}"] * len(args) + [f"{name}={{}}" for name in kwargs]
        return record(f"{{}}({', '.join(fields)})", function, *args, *kwargs.values())

    def item(base: object, index: object) -> object:
        if type(index) is tuple and index:  # A slice may not stand in parentheses.
            return record(f"{{}}[{'{}, ' * len(index)}]", base, *index)
        return record("{}[{}]", base, index)

    def unpack(value: object) -> Iterator[object]:
        names = [f"{prefix}traced{len(lines)}_{i}" for i in range(counts.pop(0))]
        lines.append(f"{', '.join(names)}, = {_text(value)}")
        return map(symbol, names)

    members: dict[str, Any] = {"__call__": call, "__getitem__": item, "__iter__": unpack}
    members["__getattribute__"] = lambda base, name: record(f"{{}}.{name}", base)
    members["__neg__"] = lambda x: record("-{}", x)
    for name, sign in _SYMBOLS.items():
        members[f"__{name}__"] = lambda x, y, sign=sign: record(f"{{}} {sign} {{}}", x, y)
        members[f"__r{name}__"] = lambda x, y, sign=sign: record(f"({{}}) {sign} {{}}", y, x)
    symbol: Callable[[str], object] = type("Symbol", (_Symbol,), members)
    return symbol
