"""The stored form of a 2:4-sparse matrix, which docs/sparse.md describes, and its types.

Users keep these tensors, so the format never changes. Another would get a `meta` of another form.
"""

from dataclasses import dataclass
from itertools import product

from ..dtypes import FP8_TYPES, HALF_TYPES

FORMAT_VERSION = 1
# Of a block of metadata, which has four bits for each group.
BLOCK_ROWS = 64


@dataclass(frozen=True)
class Format:
    """Sizes may be symbolic."""

    # Neighbours along K, of which half are kept.
    group: int
    block_k: int

    @property
    def block_bytes(self) -> int:
        return BLOCK_ROWS * self.block_k // self.group // 2

    def columns(self, k: int) -> int:
        """Of `values`."""
        return (k + self.group - 1) // self.group * (self.group // 2)

    def meta_shape(self, m: int, k: int) -> tuple[int, int, int]:
        blocks_k = (k + self.block_k - 1) // self.block_k
        return blocks_k, (m + BLOCK_ROWS - 1) // BLOCK_ROWS, self.block_bytes


# By the bytes of an element. The tensor cores keep one of each two values of TF32.
FORMATS = {1: Format(4, 128), 2: Format(4, 64), 4: Format(2, 32)}

# The results of each pair of operands that WGMMA has a sparse form for. The first is the default.
RESULTS: dict[tuple[str, str], tuple[str, ...]] = {
    **{(half, half): (half, "f32") for half in HALF_TYPES},
    **dict.fromkeys(product(FP8_TYPES, FP8_TYPES), (*HALF_TYPES, "f32")),
    **dict.fromkeys(product(("s8", "u8"), ("s8", "u8")), ("s32",)),
    ("tf32", "tf32"): ("f32",),
}
