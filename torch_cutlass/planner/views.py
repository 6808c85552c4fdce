"""Tensors as the planner sees them: where their elements lie, not what they hold."""

from dataclasses import dataclass, replace
from itertools import zip_longest
from math import prod

from ..catalog.dtypes import DType

TMA_ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class View:
    # The name of an op's argument, or of a buffer that the plan allocates.
    buffer: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # Elements past the buffer's address, which for an argument is its `data_ptr()`.
    offset: int = 0
    # That address modulo TMA_ALIGNMENT_BYTES.
    misalignment: int = 0
    # Whether it stands for the conjugate of what it holds. Only an operand of `gemm` may.
    is_conjugate: bool = False

    def transposed(self) -> "View":
        """With the last two axes swapped."""
        shape, strides = ((*axes[:-2], *axes[-2:][::-1]) for axes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)


def common_batch(a: View, b: View) -> tuple[int, ...]:
    """The sizes that the axes before their last two broadcast to."""
    pairs = zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1], fillvalue=1)
    return tuple(of_b if of_a == 1 else of_a for of_a, of_b in pairs)[::-1]


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A contiguous tensor's. As in PyTorch, an empty axis counts as one of size 1."""
    return tuple(prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
