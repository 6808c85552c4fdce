"""How a quantized weight is stored, scaled and read."""

from dataclasses import dataclass
from typing import Literal

from .quantized import SCALE_BLOCK

# In the shape of a group: the whole axis.
WHOLE = -1
Group = tuple[int, int]


@dataclass(frozen=True)
class ActivationFormat:
    """How a product quantizes its input to e4m3, where no static scale is given."""

    # The rows, and the values along K, that share a scale.
    group: Group
    # Larger magnitudes saturate, so that they do not set the scale.
    bound: float | None = None
    # Scales are rounded up to powers of two.
    power_of_two: bool = False


@dataclass(frozen=True)
class WeightFormat:
    """An `(N, K)` weight is `(codes - zero point) * scale`, with one of each for every group."""

    # Of the codes, by its name in `DTYPES`.
    element: str
    # Along N and along K.
    group: Group
    # None is the dtype of the weight that the codes stand for.
    scale_type: str | None = None
    # Without them, the zero point is 8 for "u4" and otherwise 0.
    zero_points: bool = False
    # "plain": codes are (N, K), and scales (groups of N, groups of K).
    # "packed": codes and scales are as `mixed_gemm` takes them.
    layout: Literal["plain", "packed"] = "plain"
    # Whether K is permuted, so that each group is one run.
    act_order: bool = False
    # None leaves the activations in high precision.
    activations: ActivationFormat | None = None

    @property
    def recipe(self) -> str:
        """The name of an FP8 format's scales."""
        return "row" if self.group[1] == WHOLE else "block"


FP8_FORMATS = {
    "row": WeightFormat("e4m3", (1, WHOLE), "f32", activations=ActivationFormat((1, WHOLE))),
    "block": WeightFormat(
        "e4m3", (SCALE_BLOCK, SCALE_BLOCK), "f32", activations=ActivationFormat((1, SCALE_BLOCK))
    ),
}


def integer_format(bits: int, group_size: int, zero_points: bool, act_order: bool) -> WeightFormat:
    element = "u4" if bits == 4 else "s8"
    return WeightFormat(element, (1, group_size), None, zero_points, "packed", act_order)
