"""Adds a weight's gradient to its `.grad` in the GEMM's epilogue, where nobody could tell."""

from threading import Lock

import torch
from torch import Tensor, distributed

from ...compat import only_accumulates
from ..dispatch.shortcut import is_unobserved
from .gemm_in_place import gemm_

# Threads may run backward passes of one model at once.
_LOCK = Lock()


def can_accumulate(weight: Tensor) -> bool:
    """In a backward pass: whether all that would happen to the gradient is `weight.grad += it`."""
    if type(weight) is not torch.nn.Parameter or (total := weight.grad) is None:
        return False
    if not is_unobserved(total) or total.layout != torch.strided or torch.is_anomaly_enabled():
        return False
    is_alike = total.dtype is weight.dtype is torch.float32 and total.stride() == weight.stride()
    return is_alike and _follows_in_order(weight) and only_accumulates(weight)


def accumulate(weight: Tensor, grad: Tensor, rows: Tensor) -> None:
    """`grad` is that of `rows @ weight.T`. Autograd must then get None for the weight."""
    assert weight.grad is not None
    with _LOCK:
        gemm_(weight.grad, grad.mT, rows)


def _follows_in_order(weight: Tensor) -> bool:
    """DDP reads `.grad` on the stream on which it was built, which waits only for a gradient."""
    if not (weight.is_cuda and distributed.is_available() and distributed.is_initialized()):
        return True
    return torch.cuda.current_stream(weight.device) == torch.cuda.default_stream(weight.device)
