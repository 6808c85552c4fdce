"""The stack behind `options`. Each call adds a layer, and `with` blocks may end in any order."""

import threading
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..compat import hidden_from_dynamo


@dataclass(eq=False)
class _Layer:
    # Compared by identity: the layers of one `options` object share it.
    changes: Mapping[str, Any]
    # The `options` object of a plain call, or None for a block. While it lives it may be entered.
    source: "weakref.ref[Any] | None" = None
    # A plain call's layer lasts until the end of the block in which its thread or task made it.
    within: "_Layer | None" = None


class Layers:
    """The latest layer that names a setting decides it, for every thread."""

    def __init__(self, publish: Callable[[dict[str, Any]], None]) -> None:
        self._publish = publish
        # An ordered set.
        self._layers: dict[_Layer, None] = {}
        # The blocks that this thread or task has entered, outermost first. Some may have ended.
        self._entered: ContextVar[tuple[_Layer, ...]] = ContextVar("entered", default=())
        # The garbage collector may end a generator's block while this thread holds it.
        self._lock = threading.RLock()

    @hidden_from_dynamo
    def lay(self, source: object, changes: Mapping[str, Any]) -> None:
        """Adds the layer of a plain call."""
        with self._lock:
            within = next(reversed(self._own_blocks()), None)
            self._layers[_Layer(changes, weakref.ref(source), within)] = None
            self._drop_hidden()
            self._update()

    @hidden_from_dynamo
    def enter(self, changes: Mapping[str, Any]) -> None:
        """Adds a block's layer until `exit`, in place of the one that `lay` added for it."""
        with self._lock:
            block = _Layer(changes)
            self._entered.set((*self._own_blocks(), block))
            self._layers[block] = None
            self._drop(lambda layer: bool(layer.source) and layer.changes is changes)
            self._update()

    @hidden_from_dynamo
    def exit(self, changes: Mapping[str, Any]) -> None:
        with self._lock:
            # A generator may end on another thread than it began on.
            layers = reversed((*self._layers, *self._own_blocks()))
            if block := next((x for x in layers if x.changes is changes), None):
                self._drop(lambda layer: layer is block or layer.within is block)
                self._update()

    def _own_blocks(self) -> tuple[_Layer, ...]:
        return tuple(block for block in self._entered.get() if block in self._layers)

    def _drop(self, is_dropped: Callable[[_Layer], bool]) -> None:
        for layer in filter(is_dropped, tuple(self._layers)):
            self._layers.pop(layer, None)

    def _drop_hidden(self) -> None:
        """Drops the plain layers that later ones override for good, so they do not pile up."""
        lasting: set[tuple[_Layer | None, str]] = set()
        for layer in reversed(tuple(self._layers)):
            named = {(layer.within, name) for name in layer.changes}
            if layer.source and named <= lasting:
                self._layers.pop(layer, None)
            elif layer.source and layer.source() is None:
                lasting |= named

    def _update(self) -> None:
        published = None
        # Again, if the garbage collector or a signal handler has changed them meanwhile.
        while published != (layers := tuple(self._layers)):
            self._publish({name: x for layer in layers for name, x in layer.changes.items()})
            published = layers
