"""Makes ops follow `torch.autocast`. The dispatcher comes here only while autocast is on."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ...compat import DispatchKey, DispatchKeySet, OpOverload, exclude_keys, schema_of
from .library import kernel
from .storage import check_before_cast

_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}
_Cast = Callable[[tuple[Any, ...], torch.dtype | None], list[Any]]
_casts: dict[tuple[OpOverload, str], _Cast] = {}


def follow_autocast(
    op: OpOverload,
    addends: Collection[str] = (),
    kept: Collection[str] = (),
    unless: str | None = None,
) -> None:
    """A call that has the argument named `unless` is left as it is."""
    for device_type in _KEYS:
        _follow_on(op, addends, kept, unless, device_type)


def as_autocast_would(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Casts `args` for a kernel that the dispatcher runs ahead of autocast."""
    device_type = args[0].device.type
    if (op, device_type) in _casts and torch.is_autocast_enabled(device_type):
        return _casts[op, device_type](args, kwargs.get("out_dtype"))
    return list(args)


def _follow_on(
    op: OpOverload,
    addends: Collection[str],
    kept: Collection[str],
    unless: str | None,
    device_type: str,
) -> None:
    key = _KEYS[device_type]
    keyset = DispatchKeySet(key)
    roles = [(x.is_write or x.name in kept, x.name in addends) for x in schema_of(op).arguments]
    exempting = [i for i, x in enumerate(schema_of(op).arguments) if x.name == unless]

    def cast(args: tuple[Any, ...], out_dtype: torch.dtype | None) -> list[Any]:
        if exempting and exempting[0] < len(args) and args[exempting[0]] is not None:
            return list(args)
        dtype = torch.get_autocast_dtype(device_type)
        # What is added to a wider result keeps its precision.
        return [
            _lowered(x, dtype)
            if isinstance(x, Tensor) and not (is_kept or (is_addend and x.dtype == out_dtype))
            else x
            for x, (is_kept, is_addend) in zip(args, roles, strict=False)
        ]

    _casts[op, device_type] = cast

    @kernel(op, key.name)
    def cast_and_call(*args: Any, **kwargs: Any) -> Any:
        lowered = cast(args, kwargs.get("out_dtype"))
        with exclude_keys(keyset):
            return op(*lowered, **kwargs)


def _lowered(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype in (dtype, torch.float64) or not x.is_floating_point():
        return x
    check_before_cast(x)
    if not torch.is_grad_enabled() and _is_cacheable(x):
        # Generation casts each weight once a token unless autocast's cache keeps it. Python can
        # reach that cache only through an op that uses it, and this one merely returns a view.
        x = torch.einsum("...", x)
    return x.to(dtype)


def _is_cacheable(x: Tensor) -> bool:
    return type(x) is torch.nn.Parameter and x.requires_grad and x.is_cuda
