"""Reads converted layers as `Projection`s, for a block that multiplies in their place."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, float32, nn

from ...compat import has_hooks
from ...ops.fused.projections import Projection
from .choice import is_dense, why_keep
from .interception import why_all_are_intercepted
from .layers import ConvertedConv1D, ConvertedLinear

_LINEAR, _CONV1D = ConvertedLinear.forward, ConvertedConv1D.forward
_CALL = nn.Module.__call__


def is_projection(module: object) -> bool:
    """Whether `module` is a converted layer that only multiplies and adds a bias, hooks aside."""
    return _projection(module) is not None


def features(module: nn.Module) -> int:
    """The output features of a module that `is_projection`."""
    projection = _projection(module)
    assert projection is not None
    return projection.weight.shape[0]


def projections(layers: Sequence[Any], x: Tensor) -> list[Projection] | None:
    """What each layer would multiply by, or None if any must be called itself.

    `x` stands for the input of each: only its class, dtype and device count.
    """
    found, allowed = [], None
    for layer in layers:
        if (projection := _projection(layer)) is None:
            return None
        if "forward" in layer.__dict__ or type(layer).__call__ is not _CALL:
            return None
        weight, bias, _ = projection
        settings = layer.cutlass_replace_all, layer.k_major
        # Then only the parameters' classes can change the answer. In float32 their sizes can too.
        if settings == allowed and weight.dtype is not float32:
            if not is_dense(weight) or not (bias is None or is_dense(bias)):
                return None
        elif why_keep(x, weight, bias, *settings):
            return None
        allowed = settings
        found.append(projection)
    return None if has_hooks(*layers) or why_all_are_intercepted() else found


def _projection(layer: Any) -> Projection | None:
    forward = getattr(type(layer), "forward", None)
    if (forward is not _LINEAR and forward is not _CONV1D) or not (
        parameters := layer.plain_parameters()
    ):
        return None
    original, replaced = layer.cutlass_replaces
    weight, bias = parameters["weight"], parameters["bias"]
    # `F.linear` also takes a vector as its weight, and a bias that broadcasts.
    if original.forward is not replaced or weight.dim() != 2 or not is_dense(weight):
        return None
    weight = weight if forward is _LINEAR else weight.t()
    return Projection(weight, bias) if bias is None or bias.shape == weight.shape[:1] else None
