"""Finds the package's files that a module imports, by reading them: nothing is run."""

import ast
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

from .toolchain import PACKAGE

_ROOT = __name__.partition(".")[0]


def imported_sources(*modules: str) -> dict[str, bytes]:
    """By module name, at any depth. The top `__init__.py` is left out: it only defines the ops."""
    sources: dict[str, bytes] = {}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if name in sources or not (path := _file_of(name)):
            continue
        parent = name.rpartition(".")[0]
        sources[name] = path.read_bytes()
        waiting += [parent, *_imports(sources[name], name if path.stem == "__init__" else parent)]
    return dict(sorted(sources.items()))


@cache
def code_of(source: bytes) -> str:
    """Without comments, docstrings and layout, which change no kernel."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return ast.dump(tree)


def _file_of(name: str) -> Path | None:
    root, *parts = name.split(".")
    if root != _ROOT or not parts:
        return None
    stem = PACKAGE.joinpath(*parts)
    return next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None)


@cache
def _imports(source: bytes, package: str) -> list[str]:
    """Some of these names are of a module's attributes, and have no file."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return names
