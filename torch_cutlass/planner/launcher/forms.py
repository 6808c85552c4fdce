"""The forms in which FP8 training wants a matrix, and how they lie in memory."""

from typing import Any, NamedTuple

from ..matrices import LINE_BYTES
from ..views import TMA_ALIGNMENT_BYTES
from .scale_blocks import ROW_BLOCK, scale_shape

# To be added up. WIDE is before it is quantized.
STRAIGHT, TRANSPOSED, WIDE = 1, 2, 4


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# An op has a result for every form, wanted or not.
UNWANTED = Layout((0,), (1,))


def form_layouts(
    m: Any, n: Any, block: tuple[int, int], wanted: int, is_weight: bool = False
) -> list[Layout]:
    """The values and scales of the straight form, then of the transposed. Sizes may be symbolic."""
    # Rows of tokens are always padded. Otherwise a compiled graph would guard on whether they are.
    pitch = _aligned(m) if is_weight else (m // LINE_BYTES + 1) * LINE_BYTES
    straight = _operand(m, n, _aligned(n), block) if wanted & STRAIGHT else (UNWANTED, UNWANTED)
    transposed = _operand(n, m, pitch, block) if wanted & TRANSPOSED else (UNWANTED, UNWANTED)
    return [*straight, *transposed]


def wide_layout(m: Any, n: Any, wanted: int) -> Layout:
    return Layout((m, n), (n, 1)) if wanted & WIDE else UNWANTED


def _aligned(length: Any) -> Any:
    return (length + TMA_ALIGNMENT_BYTES - 1) // TMA_ALIGNMENT_BYTES * TMA_ALIGNMENT_BYTES


def _operand(rows: Any, k: Any, pitch: Any, block: tuple[int, int]) -> tuple[Layout, Layout]:
    down, across = scale_shape((rows, k), block)
    strides = (1, down) if block == ROW_BLOCK else (across, 1)
    return Layout((rows, k), (pitch, 1)), Layout((down, across), strides)
