"""Keeps quantized weights between calls, while the user holds a scope open.

A thread's nested scopes share one store. CUDA's backward passes run on other threads, so code in a
backward pass may also use the entries that any open store already has.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from ... import compat
from ..dispatch.imports import after_import
from .operands import STRAIGHT, TRANSPOSED, WIDE, Forms

Quantize = Callable[[Sequence[Tensor], str, int], Forms]


@dataclass
class _Entry:
    # Each weight's version counter, address and storage, when it was quantized.
    stamp: list[tuple[int, int, int]]
    # Weak references to their storages. When one dies, it removes the entry.
    storages: list["weakref.ref[torch.UntypedStorage]"]
    forms: Forms = field(default_factory=lambda: Forms(None, None))


@dataclass
class _Store:
    scopes: int = 0
    entries: dict[Hashable, _Entry] = field(default_factory=dict)


# By the thread that opened it.
_STORES: dict[int, _Store] = {}
_LOCK = threading.Lock()


@contextmanager
def reuse_fp8_weights() -> Iterator[None]:
    """Inside this `with` block, FP8 training quantizes a weight again only after it has changed.

    It serves this thread and its backward passes, and the copies are freed when the block ends.
    In-place ops, optimizers' steps, `load_state_dict` and new storages are seen. A write through
    `p.data` or by a collective is not, so make those outside. Compiled code reuses nothing.
    """
    thread = threading.get_ident()
    with _LOCK:
        _watch_writers()
        store = _STORES.setdefault(thread, _Store())
        store.scopes += 1
    try:
        yield
    finally:
        with _LOCK:
            store.scopes -= 1
            if not store.scopes:
                del _STORES[thread]
                store.entries.clear()


def reused(quantize: Quantize, weights: Sequence[Tensor], recipe: str, wanted: int) -> Forms:
    """`quantize(weights, recipe, wanted)`, or what it gave earlier in the scope.

    The weights may have any rank, and be views. Nothing may write to the result.
    """
    if is_compiling() or not _STORES or wanted & WIDE:
        return quantize(weights, recipe, wanted)
    if (entry := _entry(weights, (quantize, recipe))) is None:
        return quantize(weights, recipe, wanted)
    straight, transposed, _ = entry.forms
    if missing := wanted & (STRAIGHT * (straight is None) + TRANSPOSED * (transposed is None)):
        new = quantize(weights, recipe, missing)
        straight, transposed = straight or new.straight, transposed or new.transposed
        entry.forms = Forms(straight, transposed)
    return Forms(
        straight if wanted & STRAIGHT else None, transposed if wanted & TRANSPOSED else None
    )


def _entry(weights: Sequence[Tensor], purpose: Hashable) -> _Entry | None:
    """The current one, which may be empty. None if nothing may be kept or reused."""
    parameters = [compat.base_of(weight) for weight in weights]
    if not all(map(_shows_changes, parameters)) or _is_recorded(weights[0]):
        return None
    views = ((x.shape, x.stride(), x.storage_offset(), x.dtype) for x in weights)
    # Another stream might find a copy unwritten, and autograd saves no inference tensor.
    stream = torch.accelerator.current_stream(weights[0].device) if weights[0].is_cuda else None
    key = purpose, stream, torch.is_inference_mode_enabled(), *map(id, parameters), *views
    if (store := _store_for(key)) is None:
        return None
    entries, storages = store.entries, [x.untyped_storage() for x in parameters]
    pairs = zip(parameters, storages, strict=True)
    stamp = [(compat.version_of(x), x.data_ptr(), id(storage)) for x, storage in pairs]
    if (entry := entries.get(key)) is None or entry.stamp != stamp:
        references = [weakref.ref(x, lambda _: entries.pop(key, None)) for x in storages]
        entry = entries[key] = _Entry(stamp, references)
    return entry


def _store_for(key: Hashable) -> _Store | None:
    store = _STORES.get(threading.get_ident())
    if store is None and compat.is_in_backward():
        return next((x for x in _STORES.copy().values() if key in x.entries), None)
    return store


def _shows_changes(x: Tensor) -> bool:
    """A library that keeps its weights in one flat parameter writes to that unseen."""
    return type(x) is nn.Parameter and x.dim() > 1 and not x.is_inference()


def _is_recorded(x: Tensor) -> bool:
    """Whether these calls may be replayed. A replay must quantize the weight that it finds."""
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return is_captured or compat.has_recording_mode() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def _forget_all(*_: object) -> None:
    if not is_compiling():  # A compiled step advances the version counters.
        for store in _STORES.copy().values():
            store.entries.clear()


def _forget(tensors: Sequence[Tensor]) -> None:
    for store in _STORES.copy().values():
        freed = {id(x.untyped_storage()) for x in tensors}
        for key, entry in store.entries.copy().items():
            if any(id(storage()) in freed for storage in entry.storages):
                store.entries.pop(key, None)


@cache
def _watch_writers() -> None:
    """Fused optimizers, CUDA graphs and FSDP2's all-gather write without advancing a version."""
    after_import(compat.FSDP, lambda: compat.before_fsdp_frees(_forget))
    register_optimizer_step_post_hook(_forget_all)
    replay = torch.cuda.CUDAGraph.replay

    @wraps(replay)
    def watched(graph: Any) -> None:
        _forget_all()
        replay(graph)

    torch.cuda.CUDAGraph.replay = watched  # type: ignore[method-assign, assignment]
