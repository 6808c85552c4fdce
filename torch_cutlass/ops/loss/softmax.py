"""The statistics of a softmax, from which each row's loss and gradient follow."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...compat import process_group
from ...planner.matrices import ceil_div

LOG2_E, LN_2 = math.log2(math.e), math.log(2)
# A row whose rivals have less mass than this has a loss of 0 in any dtype.
LEAST_MASS = 1e-30


class Settings(NamedTuple):
    """The keywords of `_linear_softmax` that say what the loss is."""

    ignore_index: int | None = None
    label_smoothing: float = 0.0
    softcap: float | None = None
    logit_scale: float = 1.0
    z_loss: float = 0.0
    # Whether each row's entropy, mean logit and verdict are wanted too.
    moments: bool = False
    # The ranks that share the vocabulary, this one's first class, and the classes of all.
    group: str | None = None
    first_class: int = 0
    classes: int = 0

    @property
    def scale(self) -> float:
        """A logit is this times its score: the product, or under a cap a tanh of that."""
        return self.softcap or self.logit_scale

    @property
    def largest_share(self) -> int:
        """The classes of the first rank. All ranks must agree on what goes by that number."""
        return ceil_div(self.classes, process_group(self.group).size() if self.group else 1)

    def summed(self, x: Tensor) -> Tensor:
        """Over the ranks, in place."""
        if self.group:
            dist.all_reduce(x, group=process_group(self.group))
        return x

    def gathered(self, x: Tensor) -> Tensor:
        """With a first axis for the ranks."""
        group = process_group(self.group)
        parts = [torch.empty_like(x) for _ in range(group.size())]
        dist.all_gather(parts, x, group=group)
        return torch.stack(parts)


class Rivals(NamedTuple):
    """For each row, of this rank's classes other than the target.

    Each has the term 2 ** exponent, which is exp(its logit - the target's logit - offset).
    """

    # The target's score, whichever rank has it, and the highest of the others.
    own: Tensor
    best: Tensor
    offset: Tensor
    # The sums of the terms, and of term * exponent.
    mass: Tensor
    moment: Tensor | None = None
    # The sum of the scores of all this rank's classes, by their weights.
    total: Tensor | None = None


class Pull(NamedTuple):
    """A row's gradient by its logits, in the terms of TcSoftmaxArgs."""

    of_term: Tensor
    of_target: Tensor
    of_exponent: Tensor | None = None
    of_class: Tensor | None = None


class Softmax:
    """All follows from the log of the odds against the target, so 1 - p never cancels."""

    def __init__(self, rivals: Rivals, settings: Settings, has_entropy: bool) -> None:
        self._rivals, self._settings = rivals, settings
        self._mass = rivals.mass.clamp(min=LEAST_MASS)
        self._log_odds = own_odds = self._mass.log().add_(rivals.offset)
        # This rank's share of the rivals' probability.
        self._share: Tensor | None = None
        if settings.group:
            self._log_odds = settings.gathered(own_odds).logsumexp(0)
            self._share = (own_odds - self._log_odds).exp_()
        self.surprise = torch.nn.functional.logsigmoid(-self._log_odds).neg_()
        self._miss = self._log_odds.sigmoid()
        if has_entropy:
            assert rivals.moment is not None
            lead = self._shared(rivals.offset + LN_2 * rivals.moment / self._mass)
            self.entropy = self.surprise - self._miss * settings.summed(lead)

    def loss(self, weight: Tensor | None, weight_sum: Tensor | int) -> Tensor:
        """`weight` is that of each row's target, and `weight_sum` that of all classes."""
        settings, loss = self._settings, self.surprise
        if smoothing := settings.label_smoothing:
            loss = loss * (1 - smoothing)
        if settings.z_loss:
            loss = loss + settings.z_loss * self._log_partition().square()
        if weight is not None:
            loss = loss * weight
        if smoothing:
            spread = weight_sum * self._log_partition() - self._logit_sum()
            loss = loss + smoothing / settings.classes * spread
        return loss

    def mean_logit(self) -> Tensor:
        return self._logit_sum() / self._settings.classes

    def is_top(self) -> Tensor:
        best = self._rivals.best
        return self._rivals.own > (
            self._settings.gathered(best).amax(0) if self._settings.group else best
        )

    def pull(
        self,
        of_loss: Tensor,
        of_entropy: Tensor | None,
        weight: Tensor | None,
        weight_sum: Tensor | int,
    ) -> Pull:
        """From the gradients of the row's loss and entropy."""
        settings, of_class, of_exponent = self._settings, None, None
        smoothing = settings.label_smoothing
        of_surprise = weighted = of_loss if weight is None else of_loss * weight
        # What multiplies every class's probability, beyond the gradient of the surprise.
        others = []
        if smoothing:
            of_surprise, of_class = (
                weighted * (1 - smoothing),
                of_loss * (smoothing / settings.classes),
            )
            others.append(of_class * weight_sum)
        if settings.z_loss:
            others.append(weighted * (2 * settings.z_loss) * self._log_partition())
        if of_entropy is not None:
            # The entropy's gradient is -p * (log p + entropy). This much is the target's own.
            others.append(of_entropy * (self.surprise - self.entropy))

        of_probability, of_target = of_surprise, (of_surprise * self._miss).neg_()
        if others:
            other = sum(others[1:], others[0])
            of_probability = of_probability + other
            # The fused kernel's rows are multiples of this, so it must not cancel to nothing.
            of_probability = of_probability.where(of_probability != 0, of_surprise * 1e-10)
            of_target += other * (-self._log_odds).sigmoid()
        if of_class is not None:
            of_target -= of_class if weight is None else of_class * weight
        probability = self._shared(self._miss / self._mass)
        if of_entropy is not None:
            of_probability = of_probability - of_entropy * self._rivals.offset
            of_exponent = of_entropy * probability * -LN_2
        return Pull(of_probability * probability, of_target, of_exponent, of_class)

    def _shared(self, x: Tensor) -> Tensor:
        return x if self._share is None else x * self._share

    def _log_partition(self) -> Tensor:
        return self.surprise.add(self._rivals.own, alpha=self._settings.scale)

    def _logit_sum(self) -> Tensor:
        assert self._rivals.total is not None
        return self._settings.summed(self._rivals.total * self._settings.scale)
