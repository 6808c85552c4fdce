"""The autograd node of a loss.

A reduced loss has one gradient, so the forward pass makes all three products, and the backward pass
only scales them. Otherwise only the input's gradient can be made ahead, row by row, and the
backward pass computes the logits again for the weight's.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat import dispatch_below_in_place, is_transformed
from ..dispatch.arithmetic import wide_dtype
from ..dispatch.autograd import Context, Gradients, may_be_differentiated, single_level_apply
from ..dispatch.shortcut import is_plain_call
from .composed import logits_of, losses_of, moments_of, row_weights
from .linear_softmax import LINEAR_SOFTMAX, Results
from .row_passes import SCALE_ROWS
from .softmax import Settings

REDUCTIONS = ("mean", "sum", "none")
# As "none", for a caller that will probably add the rows up. The backward pass waits for the GPU
# to learn whether it did.
LIKELY_SUM = "likely sum"
_NOTHING = (False, False, False)


class Loss(NamedTuple):
    """`x` is a matrix. The weight and the bias are rounded to its dtype."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    class_weight: Tensor | None
    # If given, they stand for the weight and the bias, which then only take the gradients.
    weight_values: Tensor | None
    bias_values: Tensor | None
    reduction: str
    settings: Settings

    @property
    def is_reduced(self) -> bool:
        return self.reduction in ("mean", "sum")

    @property
    def is_in_chunks(self) -> bool:
        return not (is_transformed() or self.target.is_floating_point() or self.weight.dim() > 2)

    def results(self) -> list[Tensor]:
        """The loss, and then the rows' moments if the settings ask for them."""
        if not self.is_in_chunks:
            return self.composed()
        if may_be_differentiated(self.x, self.weight, self.bias):
            return list(_record(*self))
        return self.finished(self.sweep(_NOTHING), self.divisor())

    def composed(self) -> list[Tensor]:
        if self.settings.group:
            raise RuntimeError(
                "a head that is split over the vocabulary has only first derivatives"
            )
        logits = logits_of(self.x, self.weight, self.bias, self.settings)
        losses = losses_of(logits, self.target, self.class_weight, self.settings)
        moments = moments_of(logits, self.target, self.settings) if self.settings.moments else []
        return [self.reduced(losses, self.divisor()), *moments]

    def finished(self, results: Results, divisor: Tensor | None) -> list[Tensor]:
        return [self.reduced(results.loss, divisor), *results[1:4] * self.settings.moments]

    def reduced(self, losses: Tensor, divisor: Tensor | None) -> Tensor:
        if not self.is_reduced:
            return losses
        return losses.sum() if divisor is None else losses.sum() / divisor

    def divisor(self) -> Tensor | None:
        """Only a mean has one."""
        if self.reduction != "mean":
            return None
        weights = row_weights(self.target, self.class_weight, self.settings)
        return weights.sum(dtype=wide_dtype(self.x.dtype))

    def rounded(self) -> "Loss":
        weight = self.weight if self.weight_values is None else self.weight_values
        bias = self.bias if self.bias_values is None else self.bias_values
        dtype = self.x.dtype
        return self._replace(
            weight_values=weight.to(dtype), bias_values=None if bias is None else bias.to(dtype)
        )

    def sweep(
        self,
        needs: Sequence[bool],
        of_loss: Tensor | None = None,
        of_entropy: Tensor | None = None,
        is_backward: bool = False,
    ) -> Results:
        """`of_loss` is the gradient of the rows' losses or of their sum, and by default 1."""
        x, own, settings = self.x, self.rounded(), self.settings
        if any(needs):
            if of_loss is None:
                of_loss = x.new_full((), of_entropy is None, dtype=wide_dtype(x.dtype))
            of_loss = of_loss.expand(x.shape[0])
        # Until the loss's own gradient scales it, fp16 lacks the range for the weight's.
        is_wide = x.dtype == torch.float16 or self.weight.dtype != x.dtype
        tensors = x, own.weight_values, own.bias_values, self.target, self.class_weight
        settings = settings._replace(moments=settings.moments and not is_backward)
        flags = list(needs), is_wide, is_backward
        return Results(*LINEAR_SOFTMAX(*tensors, of_loss, of_entropy, *flags, *settings))


class LinearSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, *arguments: object) -> tuple[Tensor, ...]:
        loss, needs = Loss._make(arguments).rounded(), ctx.needs_input_grad[:3]
        is_summed = loss.reduction != "none"
        # A gradient of the entropy would make the input's useless.
        needs_x = needs[0] and (is_summed or not loss.settings.moments)
        ctx.made = (needs_x, needs[1] and is_summed, needs[2] and is_summed)
        ctx.reduction, ctx.settings = loss.reduction, loss.settings
        divisor = loss.divisor()
        results = loss.sweep(ctx.made, None if divisor is None else divisor.reciprocal())
        values = loss[5:7] if ctx.made != needs else (None, None)
        ctx.save_for_backward(*loss[:5], *values, *results[4:])
        ctx.set_materialize_grads(False)
        outputs = loss.finished(results, divisor)
        ctx.mark_non_differentiable(*outputs[2:])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Context, of_loss: Tensor | None, *of_moments: Tensor | None) -> Gradients:
        of_entropy, needs = of_moments[0] if of_moments else None, ctx.needs_input_grad[:3]
        if of_loss is None and of_entropy is None:
            return (None,) * len(Loss._fields)
        *tensors, grad_x, factor, grad_weight, grad_bias = ctx.saved_tensors
        loss = Loss._make((*tensors, ctx.reduction, ctx.settings))
        if torch.is_grad_enabled():
            return *_differentiable(loss, needs, of_loss, of_entropy), *[None] * 6

        gradients: list[Tensor | None] = [None] * len(Loss._fields)
        if of_loss is not None and of_entropy is None:
            made = grad_x, factor, grad_weight, grad_bias
            is_alike = ctx.reduction != LIKELY_SUM or (any(ctx.made[1:]) and _is_uniform(of_loss))
            is_usable = [x and y for x, y in zip(ctx.made, (True, is_alike, is_alike), strict=True)]
            if in_place := is_plain_call(of_loss, *made):
                ctx.made = _NOTHING  # A second backward pass starts afresh.
            gradients[:3] = _scaled(loss, is_usable, made, of_loss, in_place)
        missing = [x and y is None for x, y in zip(needs, gradients, strict=False)]
        if any(missing):
            if of_loss is not None and (divisor := loss.divisor()) is not None:
                of_loss = of_loss / divisor
            made = loss.sweep(missing, of_loss, of_entropy, is_backward=True)[4:]
            for index, x in enumerate(_scaled(loss, missing, made, None, is_plain_call(*made))):
                gradients[index] = gradients[index] if x is None else x
        return tuple(gradients)


_record = single_level_apply(LinearSoftmax)


def _is_uniform(x: Tensor) -> bool:
    return len(x) > 0 and is_plain_call(x) and bool((x == x[0]).all())


def _scaled(
    loss: Loss, wanted: Sequence[bool], made: Sequence[Tensor], by: Tensor | None, in_place: bool
) -> list[Tensor | None]:
    """The gradients of x, the weight and the bias. For the last two, all of `by` is one value."""
    grad_x, factor, grad_weight, grad_bias = made

    def times(x: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
        if factor is None:
            return x.to(dtype)
        if not in_place:
            return (x * factor.reshape(-1, 1)).to(dtype)
        with dispatch_below_in_place():
            SCALE_ROWS(x, factor.expand(len(x)))
        return x.to(dtype)

    gradients: list[Tensor | None] = [None] * 3
    if wanted[0]:
        gradients[0] = times(grad_x, factor if by is None else factor * by, grad_x.dtype)
    common = None if by is None else by.reshape(-1)[:1]
    if wanted[1]:
        gradients[1] = times(grad_weight, common, loss.weight.dtype)
    if wanted[2]:
        gradients[2] = grad_bias if common is None else grad_bias * common
    return gradients


def _differentiable(
    loss: Loss, needs: Sequence[bool], *pulls: Tensor | None
) -> list[Tensor | None]:
    # Each alias takes only its own gradient, even if one argument is computed from another.
    names = compress(Loss._fields, needs)
    aliases = {name: getattr(loss, name)[...] for name in names}
    pairs = zip(loss._replace(**aliases).composed(), pulls, strict=False)
    results, given = zip(*((x, pull) for x, pull in pairs if pull is not None), strict=True)
    found = iter(torch.autograd.grad(results, [*aliases.values()], given, create_graph=True))
    return [next(found) if is_needed else None for is_needed in needs]
