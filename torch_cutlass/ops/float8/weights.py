"""Where an FP8 product gets its quantized weights."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, int64

from .gathered import operand_of
from .gathered_weight import GatheredWeight
from .operands import TRANSPOSED, Forms, Operand, of_weights
from .reuse import Quantize, reused


def quantized_weights(
    weights: Sequence[Tensor], recipe: str, wanted: int, quantize: Quantize | None = None
) -> Forms:
    """Of (N, K) weights or views of them, one below another. Called below autograd.

    With a `quantize` of their own, they may be one stack of experts' weights. The transposed form
    is only to be saved, and then given to `saved_weights`.
    """
    quantize = quantize or of_weights
    if GatheredWeight not in map(type, weights):
        return reused(quantize, weights, recipe, wanted)
    handles = [x.handle for x in weights if type(x) is GatheredWeight and x.is_operand()]
    if len(handles) < len(weights):
        return quantize(weights, recipe, wanted)
    *stack, _, k = weights[0].shape
    shape = *stack, sum(x.shape[-2] for x in weights), k
    values, scales, handle = operand_of(handles, recipe, False, shape, weights[0].device)
    return Forms((values, scales), (handle, handle) if wanted & TRANSPOSED else None)


def saved_weights(
    saved: Any, recipe: str, k: int, grads: Tensor, stack: Sequence[int] = ()
) -> Operand:
    """The transposed form, to multiply the (M, N) `grads` by. FSDP2 has gathered it again."""
    if saved[0].dtype is not int64:
        return saved[0], saved[1]
    n, device = grads.shape[1], grads.device
    if recipe == "row":
        return operand_of(saved[:1], recipe, True, (*stack, k, n), device, after=grads)[:2]
    values, scales, _ = operand_of(saved[:1], recipe, False, (*stack, n, k), device, after=grads)
    return values.mT, scales.mT
