"""An operand's tile in shared memory, and how TMA fills it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..catalog.dtypes import DTYPES
from ..catalog.layouts import LAYOUTS
from ..catalog.quantized import PACKED_BLOCK_BYTES, packed_block_k
from ..catalog.spec import KernelSpec
from .arguments import Record
from .control_flow import Value
from .groups import Window
from .scheduler import ceil_div
from .tma import Box, Coordinates, TensorMap

SWIZZLE_BYTES = 128
MMA_K_BYTES = 32


@dataclass(frozen=True)
class Operand:
    """`extent` rows of `a`, or columns of `b`, by `depth` of K.

    The tile is a row of blocks, each one swizzle wide along the contiguous axis. Along the K of a
    packed weight, or of FP4, everything counts bytes.
    """

    dtype: str
    extent: int
    depth: int
    is_k_major: bool
    # Matrices that lie side by side in the tile: two for a gate.
    sources: int
    # Blocks of the cluster that need this tile. Each loads a slice of every block for all of them.
    peers: int
    # Whether groups cut K anywhere, and not just between steps.
    is_ragged: bool

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.dtype].storage.bytes

    @property
    def bytes(self) -> int:
        return self.element_bytes * self.extent * self.depth

    @property
    def mma_k(self) -> int:
        return MMA_K_BYTES // self.element_bytes

    @property
    def box(self) -> Box:
        part = self.extent // self.sources
        length, rows = (self.depth, part) if self.is_k_major else (part, self.depth)
        width = math.gcd(SWIZZLE_BYTES // self.element_bytes, length)
        # The tensor cores transpose TF32 only from a swizzle of its own.
        grain = 32 if self.element_bytes == 4 and not self.is_k_major else 16
        return Box(width, rows // self.peers, self.peers > 1, self.element_bytes, grain)

    def tensor_map(self, data: Value, sizes: Coordinates, strides: Coordinates) -> TensorMap:
        """On the host. Both are given along M or N, along K, and for the batch."""
        inner, outer = (1, 0) if self.is_k_major else (0, 1)
        ordered = (sizes[inner], sizes[outer], sizes[2])
        if self.is_ragged:
            window = Window(self.depth, stores=False)
            return self.box.tensor_map(*window.map_of(data, *ordered[:2], strides[outer]))
        return self.box.tensor_map(data, ordered, (strides[outer], strides[2]))

    def boxes(
        self, maps: Sequence[Value], origin: Coordinates, peer: Value
    ) -> Iterator[tuple[Value, Coordinates, Value]]:
        """What this peer loads of the tile at `origin`, and to which byte of the tile."""
        index, k, batch = origin
        box, part = self.box, self.extent // self.sources
        row = peer * box.rows
        for source, tensor_map in enumerate(maps):
            for start in range(0, self.depth if self.is_k_major else part, box.width):
                if self.is_k_major:
                    at = (k + start, index + row, batch)
                    offset = start * self.extent + (source * part + row) * box.width
                else:
                    at = (index + start, k + row, batch)
                    offset = (source * part + start) * self.depth + row * box.width
                yield tensor_map, at, self.element_bytes * offset


def operands_of(spec: KernelSpec) -> tuple[Operand, Operand]:
    """What one block holds."""
    _, tile_n, tile_k = spec.tile
    layout, weights = LAYOUTS[spec.layout], spec.epilogue.products
    is_ragged, columns = spec.ragged == "k" and not spec.has_k_blocks, tile_n // spec.mma_blocks
    a_peers, b_peers = spec.cluster[1], spec.cluster[0] // spec.mma_blocks
    b_depth = tile_k * DTYPES[spec.dtype_b].bits // DTYPES[spec.dtype_b].storage.bits
    return (
        Operand(
            spec.dtype_a, spec.block_rows, spec.stored_k, layout.a_is_k_major, 1, a_peers, is_ragged
        ),
        Operand(spec.dtype_b, columns, b_depth, layout.b_is_k_major, weights, b_peers, is_ragged),
    )


def operand_maps(spec: KernelSpec, args: Record) -> list[list[TensorMap]]:
    """On the host: those of `a` and of `b`, and then those of their extension."""
    maps = []
    for part in (args, args.extension) if spec.is_extended else (args,):
        strides = (part.a.row_stride, part.a.column_stride, part.a.batch_stride)
        a = operands_of(spec)[0].tensor_map(part.a.data, (args.m, part.k, args.batch), strides)
        maps += [[a], weight_maps(spec, args, part)]
    return maps


def weight_maps(spec: KernelSpec, args: Record, part: Record | None = None) -> list[TensorMap]:
    """On the host. `part` holds the weights and their K, if `args` itself does not."""
    part = args if part is None else part
    b, depth = operands_of(spec)[1], part.k
    if spec.dense_op == "mixed_gemm":
        depth = ceil_div(args.k, packed_block_k(spec.dtype_b)) * PACKED_BLOCK_BYTES
    sizes = (args.n, depth, args.batch)
    return [
        b.tensor_map(w.data, sizes, (w.column_stride, w.row_stride, w.batch_stride))
        for w in (part.b, part.b_up)[: b.sources]
    ]
