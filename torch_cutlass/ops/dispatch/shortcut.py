"""Skips an op's Python kernel on the Autograd key, where nothing could tell.

Going from Python through the dispatcher and back into Python costs as much as the launcher's work.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from ...compat import OpOverload, autograd_comes_first, caller, dispatch_below_in_place, is_wrapper


def meets_autograd_first(*tensors: Tensor | None) -> bool:
    """Whether no mode, transform, tracer, autocast or subclass would see a call before autograd."""
    for x in tensors:
        if x is not None and (
            (type(x) is not Tensor and type(x) is not Parameter) or is_wrapper(x)
        ):
            return False
    return autograd_comes_first()


def is_unobserved(*tensors: Tensor | None) -> bool:
    """Whether autograd too has no use for a call, as in an ordinary backward pass."""
    return not is_grad_enabled() and meets_autograd_first(*tensors)


def shortened(op: OpOverload) -> Callable[..., Any]:
    """`op`, for an autograd function's `forward` or `backward`. Only tensors go by position."""
    call = caller(op)

    def run(*tensors: Tensor | None, **keywords: Any) -> Any:
        if not is_unobserved(*tensors):
            return op(*tensors, **keywords)
        with dispatch_below_in_place():
            return call(*tensors, **keywords)

    return run
