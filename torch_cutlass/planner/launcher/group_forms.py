"""The shapes of FP8 experts' operands, for the ops' checks and their plans. May be symbolic."""

from typing import Any, NamedTuple

from ...catalog.quantized import SCALE_BLOCK


class Layout(NamedTuple):
    shape: tuple[int, ...]
    # The name of a dtype.
    dtype: str
    # None if it is contiguous.
    strides: tuple[int, ...] | None = None


# A form that is not wanted.
ABSENT = [Layout((0,), "e4m3"), Layout((0,), "f32")]


def blocks_in(size: int) -> int:
    return (size + SCALE_BLOCK - 1) // SCALE_BLOCK


def most_blocks(rows: int, groups: int) -> int:
    """Enough for any routing, and for the rows past the last group."""
    return rows // SCALE_BLOCK + groups + 1


def of_weights(groups: int, n: int, k: int, has_blocks: bool) -> list[Layout]:
    scales = (blocks_in(n), blocks_in(k)) if has_blocks else (n, 1)
    return [Layout((groups, n, k), "e4m3"), Layout((groups, *scales), "f32")]


def straight(rows: int, n: int, has_blocks: bool, most: Any) -> list[Layout]:
    """`most` is the `max` that suits the sizes."""
    values = Layout((rows, n), "e4m3")
    if not has_blocks:
        return [values, Layout((rows, 1), "f32")]
    return [values, Layout((rows, blocks_in(n)), "f32", (1, most(1, rows)))]


def transposed(rows: int, n: int, groups: int, has_blocks: bool) -> list[Layout]:
    blocks = most_blocks(rows, groups)
    scales = Layout((n, blocks), "f32", (1, n)) if has_blocks else Layout((groups, n, 1), "f32")
    return [Layout((n, blocks * SCALE_BLOCK), "e4m3"), scales]
