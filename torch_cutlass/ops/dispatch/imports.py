"""Defers work on a part of PyTorch that is slow to import until someone else imports it."""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], object]]] = {}


def after_import(module: str, callback: Callable[[], object]) -> None:
    """Calls back as soon as `module` has been imported, which may be now."""
    if module in sys.modules:
        _call(module, callback)
    else:
        _waiting.setdefault(module, []).append(callback)


def _call(module: str, callback: Callable[[], object]) -> None:
    """The importer may have no use for our ops, so a torch that has changed must not stop it."""
    try:
        callback()
    except Exception as error:
        _report(module, repr(error))


@cache
def _report(module: str, error: str) -> None:
    logging.getLogger("torch_cutlass").warning("%s does not know our ops: %s", module, error)


class _Finder:
    """Lets the other finders find an awaited module, and wraps the loader that they choose."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        # One ahead of this finder has declined already, or is a hook that is asking this one.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for callback in _waiting.pop(self._spec.name, ()):
            _call(self._spec.name, callback)


sys.meta_path.insert(0, _Finder())
