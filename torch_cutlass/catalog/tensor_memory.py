"""How a Blackwell kernel of the `dsl` family divides its tensor memory."""

from dataclasses import dataclass
from functools import cache

from .microscaling import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS
from .spec import KernelSpec

LANES = 128
COLUMNS = 512
LEAST_ALLOCATION = 32
MAX_BUFFERS = 2
# An atom of scales takes a column for each 32 of its rows.
ATOM_COLUMNS = ATOM_ROWS // 32


@dataclass(frozen=True)
class TensorMemory:
    """The buffers of sums come first, then the scales of `a`, then those of `b`."""

    buffer_columns: int
    # A K step's atoms of scales: this many along K, for one band of `a` and `b_bands` of `b`.
    k_atoms: int = 0
    b_bands: int = 0

    @property
    def scale_bytes(self) -> int:
        return self.k_atoms * (1 + self.b_bands) * ATOM_BYTES

    @property
    def scale_columns(self) -> int:
        return self.k_atoms * (1 + self.b_bands) * ATOM_COLUMNS

    @property
    def buffers(self) -> int:
        return min(MAX_BUFFERS, (COLUMNS - self.scale_columns) // self.buffer_columns)

    @property
    def allocated_columns(self) -> int:
        used = self.buffers * self.buffer_columns + self.scale_columns
        return max(LEAST_ALLOCATION, 1 << (used - 1).bit_length())

    def atom_column(self, band: int, k_atom: int) -> int:
        """Band 0 is `a`'s. An instruction takes those of `b` side by side."""
        atom = self.k_atoms + k_atom * self.b_bands + band - 1 if band else k_atom
        return self.buffers * self.buffer_columns + atom * ATOM_COLUMNS


def is_folded(spec: KernelSpec) -> bool:
    """Whether a block's upper 64 lanes hold the second half of the columns of its 64 rows."""
    return spec.mma_blocks == 2 and spec.block_rows < LANES


@cache
def tensor_memory(spec: KernelSpec) -> TensorMemory:
    _, tile_n, tile_k = spec.tile
    columns = tile_n // 2 if is_folded(spec) else tile_n
    if not (spec.scale_type and spec.scale_block):
        return TensorMemory(columns)
    k_atoms = tile_k // (ATOM_BLOCKS * spec.scale_block[2])
    return TensorMemory(columns, k_atoms, b_bands=-(-tile_n // ATOM_ROWS))
