"""Makes ops follow `torch.autocast`. The dispatcher comes here only while autocast is on."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from .library import kernel

_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}


def follow_autocast(op: OpOverload) -> None:
    for device_type in _KEYS:
        _follow_on(op, device_type)


def _follow_on(op: OpOverload, device_type: str) -> None:
    key = _KEYS[device_type]
    keyset = DispatchKeySet(key)
    names = [argument.name for argument in op._schema.arguments]

    def cast(name: str, value: Any, out_dtype: torch.dtype | None) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        # What is added to a wider result keeps its precision.
        has_result_type = name == "out" or (name in ("bias", "c") and value.dtype == out_dtype)
        if has_result_type or value.dtype == torch.float64:
            return value
        return value.to(torch.get_autocast_dtype(device_type))

    @kernel(op, key.name)
    def cast_and_call(*args: Any, **kwargs: Any) -> Any:
        out_dtype = kwargs.get("out_dtype")
        with torch._C._ExcludeDispatchKeyGuard(keyset):
            return op(
                *(cast(*pair, out_dtype) for pair in zip(names, args, strict=False)), **kwargs
            )
