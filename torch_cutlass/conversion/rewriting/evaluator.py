"""Runs statements on symbols. It gives a graph of their tensor operations, and guards for the rest.

A value is one of these, or a tuple or slice of them:

    a constant   written in the code, or read from the module under a guard
    Known        an object that the module or the globals lead to, not yet guarded
    Node         whatever only the call can tell, such as a tensor or a size

Calls of submodules and of Python functions are inlined. Anything that might have a side effect, or
branches on a Node, raises UnprovedError.
"""

import ast
import builtins
import inspect
import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from ...nn.converted.classes import is_left_out
from ...nn.converted.projections import is_projection, precision_of
from ..operations import (
    ATTRIBUTES,
    FUNCTIONS,
    METHODS,
    call_layer,
    join,
    name_of,
    sizes,
    unpack,
    works_in_place,
)
from .dispatch import fused_from, is_fused_method
from .guards import Guards, Known
from .hub_kernels import is_kernelized, wrapped_function
from .source import cells_of, definition
from .straight_line import UnprovedError

_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_CONSTANT_TYPES = (bool, int, float, str, type(None), torch.dtype)
_ON_CONSTANTS = (math.sqrt, int, float)
_INDEXERS = (nn.Sequential.__getitem__, nn.ModuleList.__getitem__)
_MODULES = "{}._modules"
_MOST_DEPTH = 12
# The others come from code that would raise them too.
REFUSALS = (UnprovedError, ArithmeticError, LookupError, TypeError, ValueError)
# The value of a variable after `del`.
DELETED = object()


class _Method(NamedTuple):
    # A dict is the keywords of an inlined call.
    base: Node | dict[str, Any]
    name: str


class _ReturnedError(Exception):
    """Carries the result of an inlined function."""


@dataclass
class Frame:
    function: FunctionType
    # The function's variables, and the values of those that were read or written so far.
    names: Collection[str]
    values: dict[str, Any] = field(default_factory=dict)


def _refuse(what: str) -> NoReturn:
    raise UnprovedError(what)


def _is_constant(value: object) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(type(x) is int for x in value)  # type: ignore[attr-defined]
    return type(value) in _CONSTANT_TYPES


class Evaluator:
    """Each node's `meta` has `callee`: the number of the submodule call that it is in, or None."""

    def __init__(self, frame: Frame) -> None:
        self.graph, self.guards = fx.Graph(), Guards()
        # What the call passes for each placeholder: one of its variables, or something known.
        self.inputs: dict[Node, str | Known] = {}
        self.inlined: set[FunctionType] = set()
        self._frames = [frame]
        self._callee: int | None = None
        self._calls = 0

    # Statements

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
            if not is_text and not isinstance(statement, ast.Pass):
                self._run(statement)

    def _run(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.Delete(targets) if all(isinstance(x, ast.Name) for x in targets):
                for each in targets:
                    self._frames[-1].values[vars(each)["id"]] = DELETED
            case ast.If(test, body, orelse):
                self.run(body if self._decide(self._value(test)) else orelse)
            case ast.For(target, iterable, body, []):
                for item in self._items(self._value(iterable)):
                    self._assign(target, item)
                    self.run(body)
            case ast.Return(ast.expr() as value) if len(self._frames) > 1:
                raise _ReturnedError(self._value(value))
            case _:
                _refuse(f"has a statement of the kind {type(statement).__name__}")

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self._frames[-1].values[name] = value
            case ast.Tuple(targets):
                if type(value) is not tuple:
                    whole = self._node(unpack, value, len(targets))
                    value = tuple(
                        self._node(operator.getitem, whole, i) for i in range(len(targets))
                    )
                if len(value) != len(targets):
                    _refuse("unpacks too many values, or too few")
                for each, item in zip(targets, value, strict=True):
                    self._assign(each, item)
            case _:
                _refuse("stores to an attribute or an item")

    # Expressions

    def _value(self, expression: ast.expr | None) -> Any:
        match expression:
            case None:
                return None
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.variable(name)
            case ast.Attribute(base, name):
                return self._attribute(self._value(base), name)
            case ast.Subscript(base, index):
                return self._item(self._value(base), self._value(index))
            case ast.Slice(lower, upper, step):
                return slice(*map(self._value, (lower, upper, step)))
            case ast.Tuple(items):
                parts = self._parts(items)
                return sum(parts, ()) if _are_tuples(parts) else self._node(join, *parts)
            case ast.Call():
                return self._value_of_call(expression)
            case ast.NamedExpr(target, value):
                self._assign(target, result := self._value(value))
                return result
        return self._value_of_operator(expression)

    def _value_of_operator(self, expression: ast.expr) -> Any:
        match expression:
            case ast.BinOp(left, op, right) if type(op) in _BINARY:
                return self._apply(_BINARY[type(op)], self._value(left), self._value(right))
            case ast.UnaryOp(ast.USub(), operand):
                return self._apply(operator.neg, self._value(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return not self._decide(self._value(operand))
            case ast.IfExp(test, body, orelse):
                return self._value(body if self._decide(self._value(test)) else orelse)
            case ast.BoolOp(op, [*firsts, last]):
                for value in map(self._value, firsts):
                    if self._decide(value) == isinstance(op, ast.Or):
                        return value
                return self._value(last)
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                return self._is_none(self._value(left)) == isinstance(op, ast.Is)
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                return self._apply(_COMPARISONS[type(op)], *self._constants(left, right))
        _refuse(f"has an expression of the kind {type(expression).__name__}")

    def _value_of_call(self, call: ast.Call) -> Any:
        callee, parts = self._value(call.func), self._parts(call.args)
        if not _are_tuples(parts):
            if not isinstance(callee, _Method) or callee.name not in ("view", "reshape"):
                _refuse("passes on a number of arguments that may vary")
            parts = [(self._node(sizes, *parts),)]
        kwargs: dict[str, Any] = {}
        for keyword in call.keywords:
            value = self._value(keyword.value)
            more = {keyword.arg: value} if keyword.arg else value
            if type(more) is not dict or more.keys() & kwargs.keys():
                _refuse("passes on keywords that may vary")
            kwargs |= more
        return self._call(callee, sum(parts, ()), kwargs)

    def _parts(self, items: list[ast.expr]) -> list[Any]:
        """A tuple or a node for each item. A list display is safe only as an argument of `cat`."""
        return [
            self._value(x.value)
            if isinstance(x, ast.Starred)
            else ([*map(self._value, x.elts)] if isinstance(x, ast.List) else self._value(x),)
            for x in items
        ]

    def variable(self, name: str) -> Any:
        frame = self._frames[-1]
        if name in frame.names:
            if name not in frame.values and len(self._frames) == 1:
                frame.values[name] = self._placeholder(name)
            if frame.values.get(name, DELETED) is DELETED:
                _refuse("reads a variable that is not set")
            return frame.values[name]
        function = frame.function
        if cell := cells_of(function).get(name):
            return Known(cell.cell_contents, "{}.cell_contents", root=cell)
        if name in function.__globals__:
            return Known(function.__globals__[name], f"{{}}[{name!r}]", root=function.__globals__)
        return self._attribute(Known(builtins, "{}", root=builtins), name)

    def _attribute(self, base: Any, name: str) -> Any:
        if isinstance(base, Known) and not isinstance(base.value, Tensor):
            in_class = inspect.getattr_static(type(base.value), name, None)
            if isinstance(in_class, property) or not hasattr(base.value, name):
                _refuse(f"reads {name}, which is computed or missing")
            return Known(getattr(base.value, name), f"{{}}.{name}", (base,))
        if type(base) is dict and name == "get":
            return _Method(base, name)
        if isinstance(node := self.operand(base), Node):
            if name in ATTRIBUTES:
                return self._node(getattr, node, name)
            if name in METHODS:
                return _Method(node, name)
        _refuse(f"uses {name}")

    def _item(self, base: Any, index: Any) -> Any:
        index = self.operand(index)
        if isinstance(base, Known) and isinstance(base.value, nn.Module) and type(index) is int:
            if getattr(type(base.value), "__getitem__", None) not in _INDEXERS:
                _refuse("indexes a module of its own")
            return self._items(base)[index]
        if isinstance(base, Known) and base.template == _MODULES and type(index) is str:
            return _child(base, index)
        if type(base) is tuple and type(index) is int:
            return base[index]
        return self._node(operator.getitem, base, index)

    def _items(self, container: Any) -> tuple[Any, ...]:
        """What a loop over a `Sequential` or a `ModuleList` gives."""
        iterate = getattr(type(getattr(container, "value", None)), "__iter__", None)
        if iterate not in (nn.Sequential.__iter__, nn.ModuleList.__iter__):
            _refuse("loops")
        self.guards.require("getattr(type({}), '__iter__', None) is {}", container, iterate)
        modules = self._attribute(container, "_modules")
        self.guards.require("tuple({}) == {}", modules, tuple(modules.value))
        return tuple(_child(modules, name) for name in modules.value)

    def names_of_children(self, container: ast.expr) -> list[str]:
        known = self._value(container)
        self._items(known)
        return list(known.value._modules)

    def _apply(self, function: Callable[..., Any], *values: Any) -> Any:
        operands = self.operand(values)
        is_constant = all(type(x) in _CONSTANT_TYPES for x in operands)
        return function(*operands) if is_constant else self._node(function, *operands)

    # Decisions

    def _constants(self, *expressions: ast.expr) -> list[Any]:
        values = [self.operand(self._value(x)) for x in expressions]
        return values if all(map(_is_constant, values)) else _refuse("branches on its arguments")

    def _decide(self, value: Any) -> bool:
        constant = self.operand(value)
        return bool(constant) if _is_constant(constant) else _refuse("branches on its arguments")

    def _is_none(self, value: Any) -> bool:
        if isinstance(value, Node):
            _refuse("branches on its arguments")
        if not isinstance(value, Known):
            return value is None
        self.guards.require("{} is None" if value.value is None else "{} is not None", value)
        return value.value is None

    # Calls

    def _call(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "out" in kwargs or not isinstance(callee, Known | _Method):
            _refuse("calls something that may have side effects")
        if isinstance(callee, _Method) and isinstance(callee.base, dict):
            is_known = type(args[0]) is str
            return callee.base.get(*args, **kwargs) if is_known else _refuse("reads any keyword")
        if isinstance(callee, _Method):
            return self._node(callee.name, callee.base, *args, **kwargs)
        function = callee.value
        if isinstance(function, nn.Module):
            return self._call_module(callee, args, kwargs)
        if isinstance(function, MethodType):
            self.guards.require("type({}) is {}", callee, MethodType)
            inner, owner = (self._attribute(callee, name) for name in ("__func__", "__self__"))
            return self._call(inner, (owner, *args), kwargs)
        self.guards.require("{} is {}", callee, function)
        return self._call_function(function, args, kwargs)

    def _call_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if type(function) is partial and not function.args:
            if all(map(_is_constant, function.keywords.values())):
                return self._call_function(function.func, args, function.keywords | kwargs)
        elif any(function is each for each in FUNCTIONS):
            return self._node(function, *args, **kwargs)
        elif any(function is each for each in _ON_CONSTANTS) and not kwargs:
            return self._apply(function, *args)
        elif function is len and type(args[0]) is tuple:
            return len(*args, **kwargs)
        elif (function is hasattr or function is getattr) and isinstance(args[0], Known):
            return self._look_up(function is getattr, *args)
        elif isinstance(function, FunctionType) and not _is_pytorchs(function):
            return self._inline(function, args, kwargs)
        _refuse(f"calls {getattr(function, '__name__', type(function).__name__)}")

    def _look_up(self, reads: bool, base: Known, name: str, *default: Any) -> Any:
        if type(name) is not str or not name.isidentifier() or isinstance(base.value, Tensor):
            _refuse("looks up an attribute by a name that may change")
        exists = hasattr(base.value, name)
        self.guards.require(f"hasattr({{}}, {name!r}) is {exists}", base)
        if not reads:
            return exists
        return default[0] if default and not exists else self._attribute(base, name)

    def _call_module(self, known: Known, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, kind = known.value, type(known.value)
        if is_left_out(module) or kind.__call__ is not nn.Module.__call__:
            _refuse(f"calls a {kind.__name__}, which is excluded or has a __call__ of its own")
        self.guards.skip_call(known)
        if function := wrapped_function(module):
            self.guards.require("{} is {} and not {}(self)", known, module, is_kernelized)
            return self._inline(function, args, kwargs)
        outer = self._callee
        self._calls += 1
        self._callee = self._calls if outer is None else outer
        if is_projection(module) and len(args) == 1 and not kwargs:
            self.guards.require("type({0}) is {1} or {2}({0})", known, kind, is_projection)
            result = self._node(call_layer, known, *args)
            if precision_of(module):
                self.operand(known).meta["is_float8"] = True
        else:
            forward: Any = kind.forward
            self.guards.require("getattr(type({}), 'forward', None) is {}", known, forward)
            if is_fused_method(forward):
                original = fused_from(kind, "forward")
                forward = original.forward
                self.guards.require(
                    "{}.forward is {}", Known(original, "{}", root=original), forward
                )
            result = self._inline(forward, (known, *args), kwargs)
        self._callee = outer
        return result

    def _inline(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(function, FunctionType) or len(self._frames) > _MOST_DEPTH:
            _refuse("calls something that is not written in Python, or recurses")
        code = function.__code__
        tree = definition(code, code.co_filename)
        given = _bound(function, args, kwargs)
        names = {*code.co_varnames, *code.co_cellvars, *variables_of(tree)}
        self.inlined.add(function)
        self._frames.append(Frame(function, names, given))
        try:
            self.run(tree.body)
        except _ReturnedError as returned:
            self._frames.pop()
            return returned.args[0]
        _refuse(f"calls {function.__name__}, which returns nothing")

    # The graph

    def operand(self, value: Any, *, may_vary: bool = False) -> Any:
        """`value` as a node's argument. A known number becomes a constant, unless it `may_vary`."""
        if isinstance(value, _Method | dict):
            _refuse("passes on a method, or its keywords")
        if type(value) in (tuple, list):
            return type(value)(self.operand(x, may_vary=may_vary) for x in value)
        if isinstance(value, slice):
            return slice(*self.operand((value.start, value.stop, value.step)))
        if not isinstance(value, Known):
            return value
        if not _is_constant(value.value) or may_vary or value.template.endswith(".training"):
            return self._placeholder(value)
        kind = type(value.value)
        self.guards.require("type({0}) is {1} and {0} == {2}", value, kind, value.value)
        return tuple(value.value) if kind is torch.Size else value.value

    def result(self, value: Any) -> Any:
        """`value` as an output. A list would lose its identity."""
        if type(value) is tuple:
            return tuple(map(self.result, value))
        return (
            _refuse("keeps a list") if type(value) is list else self.operand(value, may_vary=True)
        )

    def _placeholder(self, source: str | Known) -> Node:
        def key(each: str | Known) -> tuple[str, ...]:
            return (each,) if isinstance(each, str) else ("", self.guards.expression(each))

        for node, other in self.inputs.items():
            if key(other) == key(source):
                return node
        with self.graph.inserting_before(None):
            node = self.graph.placeholder(f"input{len(self.inputs)}")
        if isinstance(source, Known) and isinstance(source.value, Tensor):
            node.meta["parameter"] = tuple(source.value.shape)
        self.inputs[node] = source
        return node

    def _node(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        # Dropout's rate and `training` change often, so the fused steps read them at each call.
        is_dropout = FUNCTIONS.get(target) == "dropout"
        args = tuple(self.operand(x, may_vary=is_dropout and 0 < i < 3) for i, x in enumerate(args))
        kwargs = {
            name: self.operand(x, may_vary=is_dropout and name != "inplace")
            for name, x in kwargs.items()
        }
        op = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(op, target, args, kwargs, name="value")
        node.meta["callee"] = self._callee
        if works_in_place(node) and name_of(args[0]) != "call_layer":
            _refuse("changes in place what other code may see")
        return node


def _child(modules: Known, name: str) -> Known:
    escaped = repr(name).replace("{", "{{").replace("}", "}}")
    return Known(modules.value[name], f"{{}}.get({escaped})", (modules,))


def variables_of(tree: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}


def _are_tuples(parts: list[Any]) -> bool:
    return all(type(part) is tuple for part in parts)


def _is_pytorchs(function: FunctionType) -> bool:
    """Those that a graph may hold are listed, and the others' source is long to read."""
    return str(function.__globals__.get("__name__")).startswith("torch.")


def _bound(
    function: FunctionType, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError:
        _refuse(f"calls {function.__name__} with the wrong arguments")
    given = set(bound.arguments)
    stars = inspect.getfullargspec(function).varkw
    bound.apply_defaults()
    # A default that is an object may be changed, and so stays unset.
    return {x: y for x, y in bound.arguments.items() if x in given or _is_constant(y) or x == stars}
