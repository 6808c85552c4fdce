"""Batches of matrices: views whose axes are nested in three modes, as in a CuTe layout."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from ..catalog.dtypes import DType
from .tracing import least
from .views import TMA_ALIGNMENT_BYTES, View

# The size of a cache line.
LINE_BYTES = 128
# From here on, starting each row on a cache line wastes at most an eighth of a buffer.
LONG_ROW_BYTES = 8 * LINE_BYTES
BATCH, ROWS, COLUMNS = range(3)
MAX_TMA_STRIDE_BYTES = 1 << 40
# If a tensor map spans this much, TMA reads anywhere in that range while it fills a box with zeros.
TMA_FILL_SPAN_BYTES = 128 * 1024

# Pairs of size and stride, outermost first.
Axes = tuple[tuple[int, int], ...]


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def spans(size: int, step: int) -> list[tuple[int, int]]:
    """The start and the size of each part of an axis that is cut every `step`."""
    return [(i * step, least(step, size - i * step)) for i in range(ceil_div(size, step))]


def padded_length(length: int, dtype: DType) -> int:
    """The leading stride of a temporary."""
    is_long = length * dtype.bytes >= LONG_ROW_BYTES
    return round_up(length, LINE_BYTES // dtype.bytes if is_long else dtype.tma_alignment)


def merged(axes: Iterable[tuple[int, int]]) -> Axes:
    """The fewest axes that walk the same elements. An axis of size 1 and its stride vanish."""
    kept: list[tuple[int, int]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if kept and kept[-1][1] == size * stride:
            size *= kept.pop()[0]
        kept.append((size, stride))
    return tuple(kept)


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices. Apart from `modes`, its fields are those of a View."""

    buffer: str
    dtype: DType
    # The merged axes that make up the batch, the rows and the columns.
    modes: tuple[Axes, ...]
    offset: int = 0
    misalignment: int = 0
    is_conjugate: bool = False

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(prod(size for size, _ in axes) for axes in self.modes)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """Of each mode's innermost axis, and 0 where the size is 1."""
        return tuple(axes[-1][1] if axes else 0 for axes in self.modes)

    @property
    def is_regular(self) -> bool:
        """Whether three strides describe it, as kernels want."""
        return all(len(axes) <= 1 for axes in self.modes)

    def repeats(self, mode: int) -> bool:
        """Whether it holds the same values all along this mode."""
        return not any(stride for _, stride in self.modes[mode])

    def transposed(self) -> "Matrix":
        batch, rows, columns = self.modes
        return replace(self, modes=(batch, columns, rows))

    def folded(self) -> "Matrix":
        """As one matrix that has the rows of all."""
        batch, rows, columns = self.modes
        return replace(self, modes=((), merged(batch + rows), columns))

    def with_axis(self, mode: int, size: int, stride: int) -> "Matrix":
        modes = (*self.modes[:mode], merged([(size, stride)]), *self.modes[mode + 1 :])
        return replace(self, modes=modes)

    def window(self, mode: int, start: int, size: int) -> "Matrix":
        stride = self.strides[mode]
        return replace(self.with_axis(mode, size, stride), offset=self.offset + start * stride)

    def chunked(self, mode: int, size: int) -> "Matrix":
        """One matrix as the batch of its whole chunks of `size` rows or columns."""
        count, stride = self.shape[mode] // size, self.strides[mode]
        return self.window(mode, 0, size).with_axis(BATCH, count, size * stride)

    @property
    def straddles_lines(self) -> bool:
        return max(self.strides[ROWS:]) * self.dtype.bytes % LINE_BYTES != 0

    def strides_as(self, major: str) -> tuple[int, ...]:
        """With the strides of axes of size 1 chosen to suit this layout letter, and TMA."""
        if major == "c":
            batch, columns, rows = self.transposed().strides_as("r")
            return batch, rows, columns
        batch, rows, columns = self.strides
        if not self.modes[ROWS]:
            rows = round_up(self.shape[COLUMNS], self.dtype.tma_alignment)
        return batch, rows, columns if self.modes[COLUMNS] else 1


def as_matrix(view: View, *modes: Sequence[int]) -> Matrix:
    """`view`, broadcast to the sizes of these three modes of axes."""
    rank = sum(map(len, modes))
    own = [0 if size == 1 else step for size, step in zip(view.shape, view.strides, strict=True)]
    strides = iter([0] * (rank - len(own)) + own)
    axes = tuple(merged([(size, next(strides)) for size in sizes]) for sizes in modes)
    return Matrix(view.buffer, view.dtype, axes, view.offset, view.misalignment, view.is_conjugate)


def matrix_of(view: View) -> Matrix:
    """Its last two axes are the rows and the columns, and the others the batch."""
    return as_matrix(view, view.shape[:-2], view.shape[-2:-1], view.shape[-1:])


def rows_of(view: View) -> Matrix:
    """One matrix, with a row for each index of the first axis."""
    return as_matrix(view, (), view.shape[:1], view.shape[1:])


@dataclass(frozen=True)
class Need:
    """What a kernel asks of one of its matrices. By default, only that it is regular."""

    # The layout letter, if one stride must be 1.
    major: str | None = None
    # Of the address and of the other two strides.
    alignment_bytes: int = 1
    rows_may_repeat: bool = False
    # Whether rows must also end aligned: TMA stores are trusted with whole 16 bytes only.
    whole_rows: bool = False
    # Whether the stride that must be 1 may also be 0.
    elements_may_repeat: bool = False
    # Whether the strides of rows and columns, in bytes, must fit 32 bits.
    short_strides: bool = False
    # Rows past the last that the kernel's tensor map spans, though it loads none of them.
    spare_rows: int = 0

    @property
    def outer(self) -> int:
        """The mode along which its rows lie: under "c" they are the matrix's columns."""
        return COLUMNS if self.major == "c" else ROWS

    def accepts(self, matrix: Matrix) -> bool:
        if self.short_strides and max(matrix.strides[ROWS:]) * matrix.dtype.bytes >= 1 << 32:
            return False
        if not matrix.is_regular or self.major is None:
            return matrix.is_regular
        inner, outer = ROWS + COLUMNS - self.outer, self.outer
        length, size = matrix.shape[inner], matrix.dtype.bytes
        if self.elements_may_repeat and matrix.repeats(inner):
            length = 1
        if length > 1 and matrix.strides[inner] != 1:
            return False
        leading = matrix.strides[outer]
        overlaps = matrix.shape[outer] > 1 and leading < length
        if overlaps and not (self.rows_may_repeat and leading == 0):
            return False
        steps = (leading * size, matrix.strides[BATCH] * size)
        if self.alignment_bytes == TMA_ALIGNMENT_BYTES and max(steps) >= MAX_TMA_STRIDE_BYTES:
            return False
        span = ((matrix.shape[outer] - 1) * leading + length) * size
        # A single row has no stride of its own, but its tensor map does.
        spare = self.spare_rows and self.spare_rows * matrix.strides_as(self.major)[outer] * size
        if spare and span < TMA_FILL_SPAN_BYTES <= span + spare:
            return False
        address = matrix.misalignment + matrix.offset * size
        end = length * size if self.whole_rows else 0
        return not any(value % self.alignment_bytes for value in (address, end, *steps))
