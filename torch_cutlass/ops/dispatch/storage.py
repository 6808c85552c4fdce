"""Refuses a tensor whose storage was freed, as FSDP and offloading do between a weight's uses.

PyTorch's own kernels would crash on it. Our CUDA kernels are guarded by the launcher.
"""

import torch
from torch import Tensor
from torch.nn import Parameter

# A subclass may hold no storage of its own.
_PLAIN = Tensor, Parameter


def check_storage(op: str, /, **arguments: object) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    for name, x in arguments.items():
        if isinstance(x, Tensor) and type(x) in _PLAIN and _is_freed(x):
            raise RuntimeError(
                f"cutlass.{op}: {name} has shape {tuple(x.shape)}, but its storage holds only "
                f"{x.untyped_storage().nbytes()} bytes; it was freed or shrunk, so gather or "
                "load it again"
            )


def check_before_cast(x: Tensor) -> None:
    """Quick enough for each call under autocast, since it looks only for an empty storage."""
    try:
        if type(x) not in _PLAIN or x.untyped_storage().nbytes():
            return
    except NotImplementedError:
        return
    check_storage("autocast", argument=x)


def _is_freed(x: Tensor) -> bool:
    try:
        held = x.untyped_storage().nbytes()
    except NotImplementedError:  # A wrapper of torch.func, whose ops get the tensor inside.
        return False
    span = x.numel()
    if span and not x.is_contiguous():
        span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return span > 0 and not x.is_meta and held < (x.storage_offset() + span) * x.itemsize
