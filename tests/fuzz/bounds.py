"""The right answers, in FP64, and how far rounding may take a result from them.

The data make every sum exact in FP32, so most answers have no slack: the result must be the right
value, rounded once. An activation's error is followed step by step, as a value and a radius.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tests.support.reference import ACTIVATIONS, slope
from torch_cutlass.testing.reference import rounded

# No activation's first or second derivative is larger, but for those of relu2.
STEEPEST = 1.13
# What an activation's own arithmetic may lose for each unit of its input, by the result's bytes.
# Narrow results use a fit that is good to 4e-6, and the others get 16 units in the last place.
ACTIVATION_ERROR = {1: 2.0**-17, 2: 2.0**-17, 4: 2.0**-19, 8: 2.0**-48}
TF32_ERROR = 2.0**-10

# Marks a tensor whose gradient an implementation may round on its way.
Keep = Callable[[Tensor], Tensor]
# From `keep` and the wide inputs by name to the pre-activation, or to a gate's two products.
Formula = Callable[..., Tensor | tuple[Tensor, Tensor]]


class Ball(NamedTuple):
    value: Tensor
    # None if the value is exact.
    radius: Tensor | None = None

    def widened(self, radius: Tensor) -> "Ball":
        return Ball(self.value, radius if self.radius is None else self.radius + radius)

    def perhaps_rounded(self, dtype: torch.dtype) -> "Ball":
        value, radius = self
        if radius is None:
            return Ball(value, (value.to(dtype).double() - value).abs_())
        above = (value + radius).to(dtype).double().sub_(value)
        below = (value - radius).to(dtype).double().sub_(value).neg_()
        return Ball(value, torch.maximum(above, below).clamp_(min=radius))

    def times(self, other: "Ball") -> "Ball":
        product = Ball(self.value * other.value)
        if self.radius is not None:
            product = product.widened(self.radius * other.value.abs())
        if other.radius is not None:
            most = self.value.abs() if self.radius is None else self.value.abs() + self.radius
            product = product.widened(other.radius * most)
        return product


@dataclass(frozen=True)
class Expected:
    name: str
    ball: Ball
    dtype: torch.dtype
    # None leaves the strides open.
    memory_format: torch.memory_format | None = None

    def complaint(self, actual: Tensor) -> str | None:
        value, radius = self.ball
        if (actual.dtype, actual.shape) != (self.dtype, value.shape):
            return f"is {actual.dtype} {[*actual.shape]}, not {self.dtype} {[*value.shape]}"
        if radius is None:
            low = high = rounded(value, self.dtype)
            if actual.itemsize > 1 and torch.equal(actual, low):
                return None
        else:
            low, high = rounded(value - radius, self.dtype), rounded(value + radius, self.dtype)
        if actual.itemsize == 1:
            actual, low, high = actual.float(), low.float(), high.float()
        is_right = actual == low if radius is None else (low <= actual) & (actual <= high)
        if is_right.all():
            return None
        wrong = (~(is_right | (actual.isnan() & low.isnan()))).nonzero()
        if not len(wrong):
            return None
        first, nans = tuple(wrong[0].tolist()), int(actual.isnan().sum())
        wanted = low[first].item() if radius is None else [low[first].item(), high[first].item()]
        return (
            f"has {len(wrong)} of {[*value.shape]} wrong and {nans} NaN, within "
            f"{wrong.amin(0).tolist()} to {wrong.amax(0).tolist()}; "
            f"{list(first)} is {actual[first].item()}, not {wanted}"
        )


@dataclass(frozen=True)
class Arithmetic:
    """How a product is computed."""

    operand: torch.dtype
    result: torch.dtype
    # The lengths of the forward sums, and of the longest sum in either pass.
    depth: int
    longest: int
    activation: str | None = None
    is_gated: bool = False
    uses_tf32: bool = False

    @property
    def is_exact(self) -> bool:
        return self.activation in (None, "relu") and not self.is_gated

    @property
    def sum_error(self) -> float:
        """Of an inexact sum, as a share of its terms' magnitudes.

        Errors of rounding to nearest add up as a random walk, here to eight deviations or more.
        The tensor cores truncate, once for each 16 terms.
        """
        unit = torch.finfo(torch.promote_types(self.operand, torch.float32)).eps
        return unit * (4 + max(4 * math.sqrt(self.longest), self.longest / 16))

    def entering(self, product: Tensor) -> Ball:
        """A 16-bit result may be rounded before its activation."""
        is_rounded = self.result.itemsize == 2 and not self.is_exact
        return Ball(product).perhaps_rounded(self.result) if is_rounded else Ball(product)

    def activated(self, x: Ball) -> Ball:
        if self.activation is None:
            return x
        y = ACTIVATIONS[self.activation](x.value)
        if self.activation == "relu2":
            y = (rectified := Ball(x.value.relu(), x.radius)).times(rectified)
            return y.widened(ACTIVATION_ERROR[self.result.itemsize] * y.value)
        y = Ball(y, None if x.radius is None else STEEPEST * x.radius)
        if self.activation == "relu":
            return y
        return y.widened(ACTIVATION_ERROR[self.result.itemsize] * x.value.abs())

    def slope(self, x: Ball) -> Ball:
        value = slope(x.value, self.activation)
        if self.activation == "relu":  # Rounding keeps the sign.
            return Ball(value)
        steepest = 2 * (x.value > 0) if self.activation == "relu2" else STEEPEST
        moved = Ball(value, None if x.radius is None else steepest * x.radius)
        return moved.widened(ACTIVATION_ERROR[self.result.itemsize] * (1 + x.value.abs()))

    def as_operand(self, gradient: Ball) -> Ball:
        """A gradient becomes a factor of the backward products."""
        if self.is_exact:
            return gradient
        gradient = gradient.perhaps_rounded(self.result)
        if self.operand != self.result:
            gradient = gradient.perhaps_rounded(self.operand)
        error = self.sum_error + self.uses_tf32 * TF32_ERROR
        return gradient.widened(error * gradient.value.abs())


def answers(
    formula: Formula,
    arithmetic: Arithmetic,
    inputs: Mapping[str, Tensor],
    leaves: Sequence[str],
    grad: Tensor | None,
) -> list[Ball]:
    """The result, and then the gradient of each leaf."""
    products, sources, kept = _evaluate(formula, inputs, leaves)
    pre, *up = (arithmetic.entering(each.detach()) for each in products)
    active = arithmetic.activated(pre)
    active = active.perhaps_rounded(arithmetic.result) if up else active
    result = active.times(*up) if up else active
    if not leaves:
        return [result]

    flow = Ball(grad)
    flows = [flow.times(*up), flow.times(active)] if up else [flow]
    if arithmetic.activation:
        flows[0] = flows[0].times(arithmetic.slope(pre))
    flows = [arithmetic.as_operand(each) for each in flows]
    gradients = _pull_back(products, [each.value for each in flows], sources + kept)
    gradients, midway = gradients[: len(leaves)], gradients[len(leaves) :]
    errors = [each.radius for each in flows] + [_lost(each, arithmetic) for each in midway]
    if all(error is None for error in errors):
        return [result, *map(Ball, gradients)]

    # The formula is linear in each input, so on magnitudes it carries errors as it does gradients.
    magnitudes = {name: x.abs() for name, x in inputs.items()}
    products, sources, kept = _evaluate(formula, magnitudes, leaves)
    second_order = 1 + 4 * torch.finfo(arithmetic.operand).eps
    radii = (second_order * each for each in _pull_back(products + kept, errors, sources))
    return [result, *map(Ball, gradients, radii)]


def _evaluate(
    formula: Formula, inputs: Mapping[str, Tensor], leaves: Sequence[str]
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    sources = {name: inputs[name].detach().requires_grad_() for name in leaves}
    kept = []

    def keep(x: Tensor) -> Tensor:
        if x.requires_grad:
            kept.append(x := x.view_as(x))
        return x

    products = formula(keep, **{**inputs, **sources})
    return [*products] if isinstance(products, tuple) else [products], [*sources.values()], kept


def _pull_back(
    outputs: Sequence[Tensor], flows: Sequence[Tensor | None], sources: Sequence[Tensor]
) -> list[Tensor]:
    pairs = zip(outputs, flows, strict=True)
    used = [(output, flow) for output, flow in pairs if output.requires_grad and flow is not None]
    if not used:
        return [torch.zeros_like(source) for source in sources]
    outputs, flows = zip(*used, strict=True)
    return list(torch.autograd.grad(outputs, sources, flows, materialize_grads=True))


def _lost(gradient: Tensor, arithmetic: Arithmetic) -> Tensor | None:
    """What rounding a gradient midway may cost."""
    dtype = arithmetic.operand
    if not arithmetic.is_exact:
        limits = torch.finfo(dtype)
        return gradient.abs().add_(limits.smallest_normal).mul_(limits.eps / 2)
    if dtype.itemsize > 2:
        return None
    error = Ball(gradient).perhaps_rounded(dtype).radius
    return error if error.any() else None
