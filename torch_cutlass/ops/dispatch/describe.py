"""Tells the rest of PyTorch about an op, from one description of its axes."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from ...compat import OpOverload
from .autocast import follow_autocast
from .axes import Axes
from .flops import Products, count_as_matmul
from .imports import after_import
from .library import kernel
from .vmap import batch, batch_by_sample


def describe(
    op: OpOverload,
    equation: str,
    *,
    activated: bool = False,
    autocast: bool = True,
    general: Callable[..., Any] | None = None,
) -> None:
    """Gives `op` autocast, vmap, a FLOP count, DTensor sharding and a matmul's checkpointing.

    Args:
        equation: The axes of the tensor arguments and of the results; see `Axes`.
        activated: Whether the op applies its `activation` argument to the sum over K.
        autocast: Whether autocast casts the arguments, other than scales and packed weights.
        general: The same result from other ops, given the arguments by name. vmap calls it when
            a mapped argument, or a result, has no "..." to hold the mapped axis. Without it,
            vmap then calls the op for each sample.
    """
    axes = Axes(op, equation, activated)
    describe_axes(axes, axes.products, autocast, general)


def describe_axes(
    axes: Axes, products: Products, autocast: bool = True, general: Callable[..., Any] | None = None
) -> None:
    """As `describe`, for an op of which its equation does not tell all."""
    batch(axes, general)
    after_import("torch.distributed.tensor", lambda: _sharding().shard(axes))
    if axes.factors and autocast:
        follow_autocast(axes.op, axes.addends, axes.quantized)
    if axes.factors:
        count_as_matmul(axes.op, products)


def describe_by_sample(
    op: OpOverload,
    products: Products | None = None,
    splits: Callable[..., Iterable[list[Any]]] = lambda *_: (),
) -> None:
    """For an op that has no equation. vmap calls it for each sample.

    DTensor may replicate every tensor, or take one of the placements that `splits` lists.
    """
    batch_by_sample(op)
    after_import("torch.distributed.tensor", lambda: _sharding().shard_by(op, splits))
    if products:
        count_as_matmul(op, products)


def implement_composite(op: OpOverload, function: Callable[..., Any], *kept: str) -> None:
    """Makes `op` a `function` of described ops, from which it takes their rules."""
    for key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
        kernel(op, key)(function)
    follow_autocast(op, kept=kept)


def _sharding() -> ModuleType:
    from . import sharding  # It imports DTensor, which is slow.

    return sharding
