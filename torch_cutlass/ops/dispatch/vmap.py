"""The batching rule of every op: the mapped axis becomes the first batch axis of one call."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ...compat import (
    DispatchKey,
    DispatchKeySet,
    OpOverload,
    add_batch_dim,
    current_level,
    exclude_keys,
    name_of,
    unwrap_batched,
)
from ...runtime.operators import OPERATORS
from .autocast import as_autocast_would
from .axes import Axes, Labels
from .checks import Checks
from .library import by_name, kernel, returned

_BATCHED = DispatchKeySet(DispatchKey.FuncTorchBatched)


def batch(axes: Axes, general: Callable[..., Any] | None) -> None:
    op = axes.op
    without_batch = {name for name, pattern in axes.operands.items() if not pattern.has_batch}
    results_have_batch = all(pattern.has_batch for pattern in axes.results)

    @kernel(op, "FuncTorchBatched")
    def on_batched(*args: Any, **kwargs: Any) -> Any:
        level = current_level()
        mapped = {
            name: plain.shape[axis]
            for name, x in zip(axes.operands, args, strict=False)
            if x is not None
            for plain, axis in [unwrap_batched(x, level)]
            if axis is not None
        }
        if not mapped:  # They are mapped by an outer vmap.
            with _next_level():
                return op(*args, **kwargs)
        arguments = by_name(op, as_autocast_would(op, args, kwargs), kwargs)
        if operator := OPERATORS.get(name_of(op)):
            operator.check(**arguments)  # An error should show the shapes of one sample.
        if without_batch & mapped.keys() or not results_have_batch:
            return general(**arguments) if general else sample_by_sample(op, **arguments)
        return _call_once(axes, arguments, _carriers(axes, mapped), next(iter(mapped.values())))


def batch_by_sample(op: OpOverload) -> None:
    @kernel(op, "FuncTorchBatched")
    def on_batched(*args: Any, **kwargs: Any) -> Any:
        return sample_by_sample(op, **by_name(op, args, kwargs))


def sample_by_sample(op: OpOverload, **arguments: Any) -> Any:
    """The general form of an op whose kernels have no batch axis: one call for each sample."""
    level = current_level()
    unwrapped = {
        name: unwrap_batched(x, level) for name, x in arguments.items() if isinstance(x, Tensor)
    }
    with _next_level():
        mapped = {name: x.unbind(axis) for name, (x, axis) in unwrapped.items() if axis is not None}
        if not mapped:  # They are mapped by an outer vmap.
            return op(**arguments)
        samples = [dict(zip(mapped, xs, strict=True)) for xs in zip(*mapped.values(), strict=True)]
        if not samples:
            Checks(name_of(op)).fail(f"vmap maps {' and '.join(mapped)} over no samples")
        outcomes = [op(**arguments | sample) for sample in samples]
        by_result = [outcomes] if isinstance(outcomes[0], Tensor) else zip(*outcomes, strict=True)
        results = [torch.stack(each) for each in by_result]
    return returned([add_batch_dim(result, 0, level) for result in results])


def _next_level() -> AbstractContextManager[object]:
    return exclude_keys(_BATCHED)


def _carriers(axes: Axes, mapped: Collection[str]) -> set[str]:
    """The arguments that must have the mapped axis, since the op does not broadcast them."""
    for name in axes.written:
        if name not in mapped:
            Checks(name_of(axes.op)).fail(
                f"vmap maps {' and '.join(mapped)} but not {name}, so every sample would write "
                f"to the same memory; map {name} too"
            )
    factors = [name for name in axes.factors if name in mapped] or axes.factors[:1]
    patterns = {axes.product, *(axes.operands[name] for name in factors)}
    exact = {name for name, pattern in axes.operands.items() if pattern in patterns}
    return {*mapped, *exact.difference(axes.addends)}


def _call_once(axes: Axes, arguments: dict[str, Any], carriers: set[str], size: int) -> Any:
    level, call = current_level(), axes.label(arguments)
    for name, labels in call.operands.items():
        own_rank = sum(isinstance(label, int) for label in labels)
        wanted = axes.operands[name].labels(call.batch_rank if name in carriers else own_rank)
        x, axis = unwrap_batched(_unsqueezed(arguments[name], labels, wanted), level)
        if name in carriers:
            with _next_level():
                x = x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
        arguments[name] = x
    with _next_level():
        outcome = axes.op(**arguments)
    results = [outcome] if isinstance(outcome, Tensor) else outcome or []
    return returned(
        [
            _squeezed(add_batch_dim(result, 0, level), pattern.labels(call.batch_rank), labels)
            for result, pattern, labels in zip(results, axes.results, call.results, strict=True)
        ]
    )


def _unsqueezed(x: Tensor, labels: Labels, wanted: Labels) -> Tensor:
    for axis, label in enumerate(wanted):
        x = x if label in labels else x.unsqueeze(axis)
    return x


def _squeezed(x: Tensor, labels: Labels, wanted: Labels) -> Tensor:
    for axis, label in reversed(list(enumerate(labels))):
        x = x if label in wanted else x.squeeze(axis)
    return x
