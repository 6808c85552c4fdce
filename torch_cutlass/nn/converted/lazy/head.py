"""When an output head returns lazy logits."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ....compat import has_hooks, hidden_from_dynamo
from ....ops.dense.derivatives import shared_operand
from ....ops.dense.gemm import gemm
from ....ops.dispatch.autograd import Context, Gradients, single_level_apply
from ....ops.dispatch.shortcut import is_plain_call
from ..choice import multiplied_as
from .cross_entropy import Call
from .recipe import Recipe, Snapshot
from .tensor import LazyLogits, Memory

# With fewer, the fused loss's launches take longer than the passes that it saves.
LEAST_LOGITS = 1 << 26
# With fewer tokens than this share of its features, a copy of the weight outweighs the logits.
LEAST_TOKENS = 1 / 4
# The layers that `convert` has marked.
HEADS: "WeakSet[nn.Module]" = WeakSet()


def is_worthwhile(head: Any, x: Tensor, weight: Tensor) -> bool:
    (classes, features), tokens = weight.shape, x.shape[:-1].numel()
    is_large = tokens * classes >= LEAST_LOGITS and tokens >= LEAST_TOKENS * features
    return bool(is_large or (head.cutlass_replace_all and tokens))


def can_multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `F.linear` would take them, and nothing but autocast and autograd would see it."""
    others = [weight] if bias is None else [weight, bias]
    return (
        is_plain_call(x, weight, bias)
        and x.dim() > 1
        and weight.shape[1:] == x.shape[-1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and all((multiplied_as(y), y.device) == (multiplied_as(x), x.device) for y in others)
    )


@hidden_from_dynamo
def lazy_logits(head: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """For operands that our GEMM would multiply. None if the logits should be computed now."""
    if not (
        head.training
        and can_multiply(x, weight, bias)
        and _may_wait(x, weight)
        and is_worthwhile(head, x, weight)
        and not has_hooks(head)
    ):
        return None
    return _lazy(x, weight, bias, multiplied_as(x))


@hidden_from_dynamo
def logits_when_read(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a head whose loss is computed already. They have the dtype of `x`."""
    if is_plain_call(x, weight, bias) and _may_wait(x, weight):
        return _lazy(x, weight, bias, x.dtype)
    return Snapshot(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype)).logits()


def _may_wait(x: Tensor, weight: Tensor) -> bool:
    # A replay would not renew values that had been read.
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad) and not is_captured


def _lazy(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
    copies = (None if y is None else y.detach().to(dtype, copy=True) for y in (weight, bias))
    call = Call(x, weight, bias, Snapshot._make((x.detach(), *copies)))
    logits: Tensor = _logits(x, weight, bias, call)
    call.node = logits.grad_fn
    return logits


class Logits(torch.autograd.Function):
    """A linear layer's node. After a fused loss it is reached with no gradient."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, _: Tensor | None, call: Call) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        blank = torch.empty((*x.shape[:-1], len(weight)), dtype=x.dtype, device="meta")
        return LazyLogits(call, Recipe(blank), Memory())

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return None, None, None, None
        (x, weight), (needs_x, needs_weight, needs_bias, _) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        rows = shared_operand(grad.flatten(0, -2), readers=needs_x + needs_weight)
        wide = torch.float32 if weight.dtype == torch.float32 else None
        return (
            gemm(rows, weight.to(x.dtype)).view(x.shape) if needs_x else None,
            gemm(rows.t(), x.flatten(0, -2), out_dtype=wide) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
            None,
        )


_logits = single_level_apply(Logits)
