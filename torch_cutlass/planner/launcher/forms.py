"""The forms in which FP8 training wants a matrix, and how they lie in memory."""

from typing import Any, NamedTuple

from ..views import TMA_ALIGNMENT_BYTES
from .scale_blocks import ROW_BLOCK, scale_shape

# To be added up. WIDE is before it is quantized.
STRAIGHT, TRANSPOSED, WIDE = 1, 2, 4


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# An op has a result for every form, wanted or not.
UNWANTED = Layout((0,), (1,))


def operand_layouts(rows: Any, k: Any, block: tuple[int, int]) -> tuple[Layout, Layout]:
    """Of FP8 values whose rows TMA can read, and of their scales. Sizes may be symbolic."""
    pitch = (k + TMA_ALIGNMENT_BYTES - 1) // TMA_ALIGNMENT_BYTES * TMA_ALIGNMENT_BYTES
    down, across = scale_shape((rows, k), block)
    strides = (1, down) if block == ROW_BLOCK else (across, 1)
    return Layout((rows, k), (pitch, 1)), Layout((down, across), strides)


def form_layouts(m: Any, n: Any, block: tuple[int, int], wanted: int) -> list[Layout]:
    """The values and scales of the straight form, and then those of the transposed one."""
    straight = operand_layouts(m, n, block) if wanted & STRAIGHT else (UNWANTED, UNWANTED)
    transposed = operand_layouts(n, m, block) if wanted & TRANSPOSED else (UNWANTED, UNWANTED)
    return [*straight, *transposed]


def wide_layout(m: Any, n: Any, wanted: int) -> Layout:
    return Layout((m, n), (n, 1)) if wanted & WIDE else UNWANTED
