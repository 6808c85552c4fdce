"""Gives TRL's trainers our loss. They multiply by a head's weight without calling the head."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..nn.converted.choice import multiplied_as, why_keep
from ..nn.converted.lazy.head import HEADS, can_multiply, is_worthwhile
from ..ops.loss.derivatives import LIKELY_SUM, Loss
from ..ops.loss.softmax import Settings

_TENSORS = ("hidden", "weight", "bias", "targets")
_SETTINGS = ("temperature", "final_logit_softcapping", "logit_scale", "outputs")
# Any other argument must be None.
_KNOWN = {*_TENSORS, *_SETTINGS, "ctx", "chunk_size"}
_OUTPUTS = {"log_probs", "entropy", "mean_logits", "is_top1"}
# The releases whose results have the order that we give.
_ARGUMENT_COUNT = 13


def chunked_log_probs(theirs: Callable[..., Any], *args: Any) -> Any:
    """For `ChunkedLogProbFunction.apply`."""
    results = None if is_compiling() else _ours(args)
    return theirs(*args) if results is None else results


def _ours(args: tuple[Any, ...]) -> tuple[Tensor | None, ...] | None:
    forward = sys.modules["trl.kernels.chunked_logprob"].ChunkedLogProbFunction.forward
    bound = inspect.signature(forward).bind(None, *args)
    bound.apply_defaults()
    given = bound.arguments
    if len(given) != _ARGUMENT_COUNT or {k for k, x in given.items() if x is not None} - _KNOWN:
        return None
    x, weight, bias, target = map(given.__getitem__, _TENSORS)
    temperature, softcap, scale, outputs = map(given.__getitem__, _SETTINGS)
    head: Any = next((each for each in HEADS if each._parameters.get("weight") is weight), None)
    if not (
        head is not None
        # DeepSpeed takes the weight apart again, and TRL's backward pass gathers it.
        and not hasattr(weight, "ds_id")
        and _OUTPUTS.issuperset(outputs)
        and scale > 0
        and can_multiply(x, weight, bias)
        and is_worthwhile(head, x, weight)
        and not why_keep(x, weight, bias, head.cutlass_replace_all, True)
    ):
        return None
    settings = Settings(
        softcap=softcap and softcap / temperature,
        logit_scale=scale / temperature,
        moments=bool({*outputs} - {"log_probs"}),
        classes=len(weight),
    )
    # Only the SFT trainer asks for just these, and it adds the rows up.
    is_summed = {*outputs} - {"log_probs"} == {"entropy", "is_top1"} or not weight.requires_grad
    operands = x.to(multiplied_as(x)), weight, bias, target
    loss = Loss(*operands, None, None, None, LIKELY_SUM if is_summed else "none", settings)
    surprise, *moments = loss.results()
    found = dict(zip(("entropy", "mean_logits", "is_top1"), moments, strict=False))
    order = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs")
    return -surprise, *(found[name] if name in outputs else None for name in order)
