"""The loss from ops that have every derivative and transform. These hold all the logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dense.gemm import gemm
from ..dispatch.arithmetic import wide_dtype
from .softmax import Settings


def logits_of(x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Tensor:
    """For a matrix `x`. The classes are the second axis, and the weight's other axes follow."""
    rows = weight.to(x.dtype).flatten(0, -2)
    bias = None if bias is None else bias.to(x.dtype).flatten()
    logits = gemm(x, rows.t(), bias, out_dtype=wide_dtype(x.dtype)) * settings.logit_scale
    if settings.softcap:
        logits = torch.tanh(logits / settings.softcap) * settings.softcap
    return torch.unflatten(logits, 1, weight.shape[:-1])


def losses_of(
    logits: Tensor, target: Tensor, class_weight: Tensor | None, settings: Settings
) -> Tensor:
    ignored = -100 if settings.ignore_index is None else settings.ignore_index
    losses = F.cross_entropy(
        logits,
        target.to(logits.dtype if target.is_floating_point() else torch.int64),
        class_weight,
        ignore_index=ignored,
        reduction="none",
        label_smoothing=settings.label_smoothing,
    )
    if not settings.z_loss:
        return losses
    weights = row_weights(target, class_weight, settings)
    return losses + settings.z_loss * weights * logits.logsumexp(1).square()


def moments_of(logits: Tensor, target: Tensor, settings: Settings) -> list[Tensor]:
    """Each row's entropy, its mean logit, and whether its target has the highest."""
    log_probs, counts = logits.log_softmax(1), row_weights(target, None, settings)
    entropy = -(log_probs.exp() * log_probs.nan_to_num()).sum(1)
    return [x * counts for x in (entropy, logits.detach().mean(1), logits.argmax(1) == target)]


def row_weights(target: Tensor, class_weight: Tensor | None, settings: Settings) -> Tensor:
    """What each row counts for in a mean."""
    if target.is_floating_point():
        return torch.ones_like(target.select(1, 0), dtype=torch.bool)
    if settings.ignore_index is None:
        counts = torch.ones_like(target, dtype=torch.bool)
    else:
        counts = target.long() != settings.ignore_index
    if class_weight is None:
        return counts
    return class_weight[target.long().clamp(0, len(class_weight) - 1)].where(counts, 0)
