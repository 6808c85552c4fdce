"""What the ops' kernels on the Autograd key are made of.

`torch.library.register_autograd` costs three times the host time, raises under `torch.func.grad`
and gives zeros under `torch.func.jvp`. So these kernels work as PyTorch's own do: each records one
node, at the current level of the `torch.func` transforms, and hands the call down the dispatcher.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    DispatchKeySet,
    _after_autograd_keyset,
    _any_requires_grad,
    _are_functorch_transforms_active,
    is_grad_enabled,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch.autograd import forward_ad

from ..runtime.tracing import hidden_from_dynamo
from .library import kernel

# The `ctx` of an autograd function, which takes any attribute.
Context = Any
Gradients = tuple[Tensor | None, ...]


def is_transformed() -> bool:
    """Whether forward-mode AD or a `torch.func` transform is active."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def may_be_differentiated(*arguments: object) -> bool:
    return (is_grad_enabled() and _any_requires_grad(*arguments)) or is_transformed()


def differentiate(op: OpOverload, record: Callable[..., Any]) -> None:
    """Sends the calls of `op` that may be differentiated to `record(keyset, *args, **kwargs)`."""
    redispatch = op._handle.redispatch_boxed

    @kernel(op, "Autograd", with_keyset=True)
    def on_autograd(keyset: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        keyset &= _after_autograd_keyset
        if may_be_differentiated(*args):
            return record(keyset, *args, **kwargs)
        return redispatch(keyset, *args, **kwargs)


def single_level_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """The `apply` that `function` inherits from `_SingleLevelFunction`: it records one node."""
    hidden_from_dynamo(function.backward)
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def recorder(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for use inside the dispatcher, where the transforms have had their turn."""
    apply_at_this_level = single_level_apply(function)

    def record(*args: Any) -> Any:
        if not _are_functorch_transforms_active():
            return apply_at_this_level(*args)
        with enable_single_level_autograd_function():
            return apply_at_this_level(*args)

    return record


def below_autograd(op: OpOverload, keyset: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    """Runs `op` from the `forward` of an autograd function."""
    if not _are_functorch_transforms_active():
        return op._handle.redispatch_boxed(keyset, *args, **kwargs)
    # `forward` runs with both modes off, which would hide the call from the outer transforms.
    with (
        torch.enable_grad(),
        forward_ad._set_fwd_grad_enabled(True),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        return op._handle.redispatch_boxed(keyset, *args, **kwargs)


@contextmanager
def primals(ctx: Context) -> Iterator[list[Any]]:
    """The tensors saved for `jvp`, whose work inside this block outer transforms can see."""
    with forward_ad._set_fwd_grad_enabled(True):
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
