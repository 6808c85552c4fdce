"""Skips an op's Python kernels for autocast and autograd, where nothing could tell.

Going from Python through the dispatcher and back into Python costs as much as the launcher's work.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from ...compat import (
    OpOverload,
    any_autocast_enabled,
    caller,
    dispatch_below_in_place,
    dispatch_is_usual,
    is_wrapper,
)


def is_plain_call(*tensors: Tensor | None) -> bool:
    """Whether no mode, transform, tracer or subclass would see a call on these."""
    for x in tensors:
        if x is not None and (
            (type(x) is not Tensor and type(x) is not Parameter) or is_wrapper(x)
        ):
            return False
    return dispatch_is_usual()


def is_unobserved(*tensors: Tensor | None) -> bool:
    """Whether autocast and autograd have no use for it either, as in an ordinary backward pass."""
    return not (is_grad_enabled() or any_autocast_enabled()) and is_plain_call(*tensors)


def shortcut(*tensors: Tensor | None) -> AbstractContextManager[object]:
    """If nothing could tell, ops inside go straight to the launcher, and views are not tracked."""
    return dispatch_below_in_place() if is_unobserved(*tensors) else nullcontext()


def shortened(op: OpOverload) -> Callable[..., Any]:
    """`op`, for an autograd function's `forward` or `backward`. Only tensors go by position."""
    call = caller(op)

    def run(*tensors: Tensor | None, **keywords: Any) -> Any:
        if not is_unobserved(*tensors):
            return op(*tensors, **keywords)
        with dispatch_below_in_place():
            return call(*tensors, **keywords)

    return run
