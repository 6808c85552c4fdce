"""`F.cross_entropy` of lazy logits, as `linear_cross_entropy` of the head's operands."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction, once_differentiable

from ....ops.dispatch.arithmetic import wide_dtype
from ....ops.dispatch.autograd import Context, Gradients, single_level_apply
from ....ops.dispatch.shortcut import is_plain_call
from ....ops.loss.derivatives import REDUCTIONS, Loss
from ....ops.loss.functions import results_of
from ....ops.loss.softmax import Settings
from ..choice import autocast_dtype
from .recipe import Recipe, Snapshot, followed


@dataclass(eq=False)
class Watch:
    """It has the snapshot once the logits' own gradient is wanted. Until then a loss keeps none."""

    snapshot: Snapshot | None = None


@dataclass(eq=False)
class Call:
    """One call of a head. The first three have their history, and take the gradients."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    snapshot: Snapshot
    # The `grad_fn` of its logits.
    node: Any = None
    watched: Watch = field(default_factory=Watch)

    def watch(self) -> None:
        self.watched.snapshot = self.snapshot

    def is_source_of(self, logits: Tensor) -> bool:
        """Whether their gradient comes straight here, through none but PyTorch's own nodes."""
        node = logits.grad_fn
        while not (node is None or isinstance(node, BackwardCFunction)):
            node = node.next_functions[0][0] if node.next_functions else None
        return node is self.node


def fused_cross_entropy(
    logits: Tensor,
    call: Call,
    recipe: Recipe,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """None leaves the call to PyTorch, with any fault that it has."""
    is_recorded, is_cast = torch.is_grad_enabled() and logits.requires_grad, autocast_dtype(logits)
    if not (
        is_plain_call(target, weight)
        and (size_average, reduce) == (None, None)
        and reduction in REDUCTIONS
        and 0 <= label_smoothing <= 1
        and (logits.dim(), target.dtype) == (2, torch.int64)
        and (target.shape, target.device) == (logits.shape[:1], logits.device)
        and (weight is None or _fits(weight, logits, bool(is_cast)))
        and (not is_recorded or (call.is_source_of(logits) and call.watched.snapshot is None))
    ):
        return None
    scale = recipe.inner * (recipe.outer or 1)
    shaping = ignore_index, label_smoothing, recipe.outer, scale
    settings = Settings(*shaping, classes=logits.shape[1])
    with torch.set_grad_enabled(is_recorded):
        operands = followed(recipe.to_rows, call.x), call.weight, call.bias
        loss = Loss(*operands, target, weight, *call.snapshot[1:], reduction, settings)
        result = results_of(loss)[0].to(wide_dtype(logits.dtype) if is_cast else logits.dtype)
    if not is_recorded:
        return result
    keywords = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    plain = partial(F.cross_entropy, reduction=reduction, **keywords)  # type: ignore[arg-type]
    either: Tensor = _either_way(result, logits, target, weight, call.watched, recipe, plain)
    return either


def _fits(weight: Tensor, logits: Tensor, is_cast: bool) -> bool:
    return (
        (weight.shape, weight.device) == (logits.shape[1:], logits.device)
        and (weight.dtype == logits.dtype or (is_cast and weight.is_floating_point()))
        and not weight.requires_grad
    )


class EitherWay(torch.autograd.Function):
    """The fused loss. Its gradient goes through the logits instead, if by then they are watched."""

    @staticmethod
    def forward(ctx: Context, fused: Tensor, logits: Tensor, *others: Any) -> Tensor:
        target, weight, ctx.watched, ctx.recipe, ctx.plain = others
        ctx.save_for_backward(target, weight)
        return fused.clone()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        if ctx.watched.snapshot is None:
            return grad, *[None] * 6
        return None, _of_logits(ctx, grad), *[None] * 5


_either_way = single_level_apply(EitherWay)


@once_differentiable
def _of_logits(ctx: Context, grad: Tensor) -> Tensor:
    (target, weight), recipe = ctx.saved_tensors, ctx.recipe
    logits = followed(recipe.to_base + recipe.to_view, ctx.watched.snapshot.logits())
    with torch.enable_grad():
        leaf = logits.detach().requires_grad_()
        loss = ctx.plain(leaf.to(grad.dtype), target, None if weight is None else weight.to(grad))
    return torch.autograd.grad(loss, leaf, grad)[0]
