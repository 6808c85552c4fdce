"""Between the four bits of each group, as a matrix, and the order in which `meta` holds them."""

from math import prod

import torch
from torch import Tensor

from ...catalog.sparse.format import BLOCK_ROWS, Format

# By the K of a block: its rows and its bytes of a row as axes, and the order of those in memory.
# For 16 and 32 bits, that puts the two words that a thread hands to WGMMA side by side.
_THREAD_ORDER = ((4, 2, 8), (2, 2, 2), (0, 4, 2, 3, 1, 5))
_ORDERS = {128: ((BLOCK_ROWS,), (16,), (0, 1)), 64: _THREAD_ORDER, 32: _THREAD_ORDER}


def to_blocks(codes: Tensor, stored: Format) -> Tensor:
    """`codes` has a byte for each group of a matrix of whole blocks."""
    rows, columns, order = _ORDERS[stored.block_k]
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    m, row_bytes = pairs.shape
    split = pairs.reshape(m // BLOCK_ROWS, *rows, row_bytes // prod(columns), *columns)
    split = split.movedim(1 + len(rows), 0)
    return split.permute(0, 1, *(2 + axis for axis in order)).flatten(2)


def from_blocks(meta: Tensor, stored: Format) -> Tensor:
    rows, columns, order = _ORDERS[stored.block_k]
    split = meta.unflatten(2, [(*rows, *columns)[axis] for axis in order])
    split = split.movedim([2 + place for place in range(len(order))], [2 + axis for axis in order])
    pairs = split.movedim(0, 1 + len(rows)).reshape(meta.shape[1] * BLOCK_ROWS, -1)
    return torch.stack((pairs & 0xF, pairs >> 4), -1).flatten(1)
