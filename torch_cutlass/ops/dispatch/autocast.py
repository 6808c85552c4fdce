"""Makes ops follow `torch.autocast`. The dispatcher comes here only while autocast is on."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ...compat import DispatchKey, DispatchKeySet, OpOverload, exclude_keys, schema_of
from .library import kernel
from .storage import check_before_cast

_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}
_KEYSETS = {kind: DispatchKeySet(key) for kind, key in _KEYS.items()}
_Cast = Callable[[tuple[Any, ...], torch.dtype, torch.dtype | None], list[Any]]
_casts: dict[OpOverload, _Cast] = {}


def follow_autocast(
    op: OpOverload,
    addends: Collection[str] = (),
    kept: Collection[str] = (),
    unless: str | None = None,
) -> None:
    """A call that has the argument named `unless` is left as it is."""
    roles = [(x.is_write or x.name in kept, x.name in addends) for x in schema_of(op).arguments]
    exempting = [i for i, x in enumerate(schema_of(op).arguments) if x.name == unless]

    def cast(args: tuple[Any, ...], dtype: torch.dtype, out_dtype: torch.dtype | None) -> list[Any]:
        if exempting and exempting[0] < len(args) and args[exempting[0]] is not None:
            return list(args)
        # What is added to a wider result keeps its precision.
        return [
            lowered(x, dtype)
            if isinstance(x, Tensor) and not (is_kept or (is_addend and x.dtype == out_dtype))
            else x
            for x, (is_kept, is_addend) in zip(args, roles, strict=False)
        ]

    cast_under_autocast(op, cast)


def cast_under_autocast(op: OpOverload, cast: _Cast) -> None:
    """`cast` takes the arguments, autocast's dtype and the call's `out_dtype`."""
    _casts[op] = cast
    for device_type in _KEYS:
        _follow_on(op, cast, device_type)


def as_autocast_would(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Casts `args` for a kernel that the dispatcher runs ahead of autocast."""
    device_type = args[0].device.type
    if op in _casts and device_type in _KEYS and torch.is_autocast_enabled(device_type):
        return _casts[op](args, torch.get_autocast_dtype(device_type), kwargs.get("out_dtype"))
    return list(args)


def autocast_of(x: Tensor) -> tuple[torch.dtype, DispatchKeySet] | None:
    """If autocast is on for the device of `x`: its dtype, and the keys that turn it off."""
    kind = "cuda" if x.is_cuda else x.device.type
    if kind in _KEYSETS and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind), _KEYSETS[kind]
    return None


def _follow_on(op: OpOverload, cast: _Cast, device_type: str) -> None:
    keyset = _KEYSETS[device_type]

    @kernel(op, _KEYS[device_type].name)
    def cast_and_call(*args: Any, **kwargs: Any) -> Any:
        cast_args = cast(args, torch.get_autocast_dtype(device_type), kwargs.get("out_dtype"))
        with exclude_keys(keyset):
            return op(*cast_args, **kwargs)


def lowered(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype in (dtype, torch.float64) or not x.is_floating_point():
        return x
    check_before_cast(x)
    if not torch.is_grad_enabled() and _is_cacheable(x):
        # Generation casts each weight once a token unless autocast's cache keeps it. Python can
        # reach that cache only through an op that uses it, and this one merely returns a view.
        x = torch.einsum("...", x)
    return x.to(dtype=dtype)  # By keyword, it matches the first overload.


def _is_cacheable(x: Tensor) -> bool:
    return type(x) is torch.nn.Parameter and x.requires_grad and x.is_cuda
