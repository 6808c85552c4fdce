"""Runs the source of `torch_cutlass.dsl` on numbers, where the DSL would trace it.

All its run-time control flow is `with` statements, and here each becomes a `for` over the times
that its body runs. A value that differs between lanes is an array of 32.
"""

import ast
import builtins
from importlib.util import resolve_name
from types import ModuleType, SimpleNamespace

import numpy as np

from torch_cutlass.codegen.toolchain import PACKAGE

DSL = "torch_cutlass.dsl"


def _path(module):
    return PACKAGE.joinpath(*module.split(".")[1:])


class _WithToFor(ast.NodeTransformer):
    def visit_With(self, node):
        body = self.generic_visit(node).body
        for item in reversed(node.items):
            target = item.optional_vars or ast.Name("_", ast.Store())
            body = [ast.copy_location(ast.For(target, item.context_expr, body, []), node)]
        return body


class Registers:
    def __init__(self, dtype, count):
        self.write = lambda values: setattr(self, "values", values)


class Variable:
    def __init__(self, initial=0):
        self.value = np.int64(initial)


def _loop_while(condition):
    while condition():
        yield


CONTROL_FLOW = SimpleNamespace(
    Value=object,
    Registers=Registers,
    Variable=Variable,
    when=lambda condition: range(bool(condition)),
    branches=lambda condition: (range(bool(condition)), range(not condition)),
    loop=lambda start, stop: map(np.int64, range(start, stop)),
    loop_while=_loop_while,
)


class Interpreter:
    """`stand_ins` take the place of modules. `edits` plant faults in the sources."""

    def __init__(self, stand_ins, edits=()):
        self._modules = {
            f"{DSL}.control_flow": CONTROL_FLOW,
            "contextlib": SimpleNamespace(contextmanager=lambda generator: generator),
            **stand_ins,
        }
        self.unused_edits = dict(edits)

    def load(self, name):
        if name not in self._modules:
            path = _path(name).with_suffix(".py")
            source = path.read_text()
            for old in [old for old in self.unused_edits if old in source]:
                source = source.replace(old, self.unused_edits.pop(old))
            tree = ast.fix_missing_locations(_WithToFor().visit(ast.parse(source)))
            module = self._modules[name] = ModuleType(__name__)
            module.__package__ = name.rpartition(".")[0]
            module.__builtins__ = {**vars(builtins), "__import__": self._import}
            exec(compile(tree, path, "exec"), vars(module))
        return self._modules[name]

    def _import(self, name, globals_=None, locals_=None, fromlist=(), level=0):
        full = resolve_name("." * level + name, globals_["__package__"]) if level else name
        if full.startswith(DSL) and _path(full).is_dir():
            return SimpleNamespace(**{part: self.load(f"{full}.{part}") for part in fromlist})
        if full in self._modules or full.startswith(DSL):
            return self.load(full)
        return __import__(full, fromlist=fromlist)
