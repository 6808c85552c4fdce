"""Integer weights with a scale and a zero point for each group, before they are packed."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..catalog.quantized import DEFAULT_ZEROS, WEIGHT_GROUPS
from ..catalog.weight_formats import WHOLE, integer_format
from ..ops.quantized.pack_weight import pack_weight
from .parts import WeightParts
from .quantized_weight import QuantizedWeight

BITS = (4, 8)


class IntegerWeight(NamedTuple):
    """`(levels - zeros) * scales`, with levels and zeros from 0 to `2**bits - 1`."""

    bits: int
    # (K, N), uint8.
    levels: Tensor
    # (groups, N). No zeros means the middle level.
    scales: Tensor
    zeros: Tensor | None
    # The input feature that each row of `levels` multiplies, if they are not in order.
    order: Tensor | None = None

    def packed(self, dtype: torch.dtype) -> QuantizedWeight:
        # The 8-bit values of `pack_weight` are signed.
        shift = middle_level(self.bits) - DEFAULT_ZEROS.get(f"u{self.bits}", 0)
        q = (self.levels.short() - shift).to(torch.int8) if shift else self.levels
        zeros = None if self.zeros is None else self.zeros.to(dtype) - shift
        codes, scales, zeros = pack_weight(q, self.scales.to(dtype), zeros)
        # The layer knows K, so its codes need no axes that record it.
        parts = WeightParts(codes.flatten(2), scales, zeros, self.order)
        return packed_weight(self.bits, parts, len(self.levels))


def packed_weight(bits: int, parts: WeightParts, k: int) -> QuantizedWeight:
    groups = len(parts.scales)
    features = parts.zeros is not None, parts.input_order is not None
    format = integer_format(bits, WHOLE if groups == 1 else k // groups, *features)
    return QuantizedWeight(format, parts, k, parts.scales.dtype)


def middle_level(bits: int) -> int:
    return 1 << (bits - 1)


def count_groups(function: str, bits: int, in_features: int, group_size: int) -> int:
    """Checks a layer's arguments too."""
    if bits not in BITS:
        raise ValueError(f"{function}: bits is {bits!r}, but must be 4 or 8")
    if group_size in (-1, in_features):
        return 1
    if group_size not in WEIGHT_GROUPS or in_features % group_size:
        raise ValueError(
            f"{function}: group_size is {group_size!r}, but must be one of {WEIGHT_GROUPS} that "
            f"divides in_features, {in_features}, or -1 for one group"
        )
    return in_features // group_size


def round_to_nearest(weight: Tensor, bits: int, groups: int, zero_points: bool) -> IntegerWeight:
    """Quantizes `weight (N, K)`. Zero stays exact, and so do the scales in the weight's dtype."""
    values = weight.T.float().unflatten(0, (groups, -1))
    low, high = values.amin(1).clamp(max=0), values.amax(1).clamp(min=0)
    top, middle = (1 << bits) - 1, middle_level(bits)
    steps = (high - low) / top if zero_points else torch.maximum(-low / middle, high / (middle - 1))
    scales = steps.to(weight.dtype)
    # Rounded up, or the largest values would fall off the last level.
    scales = torch.where(scales < steps, scales.nextafter(scales.new_tensor(torch.inf)), scales)
    scales = scales.masked_fill(scales == 0, 1)
    zeros = (-low / scales).round() if zero_points else None
    levels = (values / scales[:, None]).round() + (middle if zeros is None else zeros[:, None])
    return IntegerWeight(bits, levels.clamp(0, top).to(torch.uint8).flatten(0, 1), scales, zeros)
