"""What the ops' kernels on the Autograd key are made of.

`torch.library.register_autograd` costs three times the host time, raises under `torch.func.grad`
and gives zeros under `torch.func.jvp`. So these kernels work as PyTorch's own do: each records one
node, at the current level of the `torch.func` transforms, and hands the call down the dispatcher.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from ...compat import (
    AFTER_AUTOGRAD,
    DispatchKeySet,
    OpOverload,
    SingleLevelFunction,
    allow_single_level,
    any_requires_grad,
    dispatch_below_autograd,
    hidden_from_dynamo,
    is_transformed,
    redispatcher,
    set_forward_grad_enabled,
    transforms_are_active,
)
from .library import by_name, kernel

# The `ctx` of an autograd function, which takes any attribute.
Context = Any
Gradients = tuple[Tensor | None, ...]


def may_be_differentiated(*arguments: object) -> bool:
    return (is_grad_enabled() and any_requires_grad(*arguments)) or is_transformed()


def differentiate(op: OpOverload, record: Callable[..., Any]) -> None:
    """Sends the calls of `op` that may be differentiated to `record(keyset, *args, **kwargs)`."""
    redispatch = redispatcher(op)

    @kernel(op, "Autograd", with_keyset=True)
    def on_autograd(keyset: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        keyset &= AFTER_AUTOGRAD
        if may_be_differentiated(*args):
            return record(keyset, *args, **kwargs)
        return redispatch(keyset, *args, **kwargs)


def differentiate_as(
    op: OpOverload, composed: Callable[..., Any], check: Callable[..., object] | None = None
) -> None:
    """Leaves the derivatives to the ops that `composed` calls. Both get the arguments by name."""

    def record(_keyset: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        arguments = by_name(op, args, kwargs)
        if check:
            check(**arguments)
        return composed(**arguments)

    differentiate(op, record)


def detach_arguments(op: OpOverload) -> None:
    """For an op whose results have no gradient, whatever its arguments require."""

    def detached(keyset: DispatchKeySet, *args: Any) -> Any:
        constants = (x.detach() if isinstance(x, Tensor) else x for x in args)
        return below_autograd(op, keyset, *constants)

    differentiate(op, detached)


def single_level_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """An `apply` of `function` that records one node, whatever transforms are active.

    It is that of a twin class, since a `Function`'s own hands the call to the transforms.
    """
    members = {
        "__module__": function.__module__,
        "forward": staticmethod(function.forward),
        "backward": staticmethod(hidden_from_dynamo(function.backward)),
        "jvp": staticmethod(function.jvp),
    }
    twin: Any = type(function.__name__, (SingleLevelFunction,), members)
    apply: Callable[..., Any] = twin.apply
    return apply


def recorder(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for use inside the dispatcher, where the transforms have had their turn."""
    apply_at_this_level = single_level_apply(function)

    def record(*args: Any) -> Any:
        if not transforms_are_active():
            return apply_at_this_level(*args)
        with allow_single_level():
            return apply_at_this_level(*args)

    return record


def below_autograd(op: OpOverload, keyset: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    """Runs `op` from the `forward` of an autograd function."""
    if not transforms_are_active():
        return redispatcher(op)(keyset, *args, **kwargs)
    # `forward` runs with both modes off, which would hide the call from the outer transforms.
    with (
        torch.enable_grad(),
        set_forward_grad_enabled(True),
        dispatch_below_autograd(),
    ):
        return redispatcher(op)(keyset, *args, **kwargs)


@contextmanager
def primals(ctx: Context) -> Iterator[list[Any]]:
    """The tensors saved for `jvp`, whose work inside this block outer transforms can see."""
    with set_forward_grad_enabled(True):
        yield [x if x is None else forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]


def plus(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    """Adds derivatives, of which None is zero."""
    if left is None or right is None:
        return right if left is None else left
    return left + right


def times(derivative: Tensor, beta: float) -> Tensor:
    """A `beta` of 0 gives zeros, whatever the derivative holds."""
    if beta == 0:
        return torch.zeros_like(derivative)
    return derivative if beta == 1 else derivative * beta
