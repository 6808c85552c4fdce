"""An operand's tile in shared memory: how TMA fills it and how WGMMA reads it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cutlass import Int32, cute

from ...catalog.dtypes import DTYPES
from ...catalog.epilogues import OPERATIONS
from ...catalog.layouts import LAYOUTS
from ...catalog.narrow import PACKED_BLOCK_BYTES, packed_block_k
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record
from ..flow import Value
from ..groups import Window
from ..scheduler import ceil_div
from ..tma import Box, Coordinates, TensorMap, shared_tensor

SWIZZLE_BYTES = 128
MMA_K_BYTES = 32


@dataclass(frozen=True)
class Operand:
    """`extent` rows of `a`, or columns of `b`, by `depth` of K.

    The tile is a row of blocks, each one swizzle wide along the contiguous axis. Along the K of a
    packed weight everything counts bytes.
    """

    dtype: str
    extent: int
    depth: int
    is_k_major: bool
    # Matrices that lie side by side in the tile: two for a gate.
    sources: int
    # Blocks of the cluster that need this tile. Each loads a slice of every block for all of them.
    peers: int
    # Whether groups cut K.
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
        return Box(width, rows // self.peers, self.peers > 1, self.element_bytes)

    def tensor_map(self, data: Value, sizes: Coordinates, strides: Coordinates) -> TensorMap:
        """On the host. Both are given along M or N, along K, and for the batch."""
        inner, outer = (1, 0) if self.is_k_major else (0, 1)
        ordered = (sizes[inner], sizes[outer], sizes[2])
        if self.is_ragged:
            window = Window(self.depth, stores=False)
            return self.box.tensor_map(*window.map_of(data, *ordered[:2], strides[outer]))
        return self.box.tensor_map(data, ordered, (strides[outer], strides[2]))

    def boxes(
        self, maps: Sequence[TensorMap], origin: Coordinates, peer: Value
    ) -> Iterator[tuple[TensorMap, Coordinates, Value]]:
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

    def mma_view(self, tile: Value, first: Value, extent: int, count: int) -> cute.Tensor:
        """`count` operands of `extent` each from `first` on, by (element, operand, K step)."""
        width, mma_k = self.box.width, self.mma_k
        strides: tuple[object, ...]
        shape: tuple[object, ...]
        if self.is_k_major:
            pitch, along_k = width, (width // mma_k, self.depth // width)
            shape = ((extent, mma_k), count, along_k)
            strides = ((pitch, 1), extent * pitch, (mma_k, self.extent * width))
        else:
            pitch = self.depth
            shape = (((width, extent // width), mma_k), count, self.depth // mma_k)
            strides = (((1, width * pitch), width), extent * pitch, mma_k * width)
        address = Int32(tile + self.element_bytes * first * pitch)
        layout = cute.make_layout(shape, stride=strides)
        return shared_tensor(ptx.ELEMENT_TYPES[self.dtype], address, self.box.row_bytes, layout)


def operands_of(spec: KernelSpec) -> tuple[Operand, Operand]:
    tile_m, tile_n, tile_k = spec.tile
    layout, weights = LAYOUTS[spec.layout], OPERATIONS[spec.op].products
    is_ragged = spec.ragged == "k"
    b_depth = tile_k * DTYPES[spec.dtype_b].bits // DTYPES[spec.dtype_b].storage.bits
    return (
        Operand(spec.dtype_a, tile_m, tile_k, layout.a_is_k_major, 1, spec.cluster[1], is_ragged),
        Operand(
            spec.dtype_b, tile_n, b_depth, layout.b_is_k_major, weights, spec.cluster[0], is_ragged
        ),
    )


def operand_maps(spec: KernelSpec, args: Record) -> list[list[TensorMap]]:
    """On the host."""
    a, b = operands_of(spec)
    a_strides = (args.a.row_stride, args.a.column_stride, args.a.batch_stride)
    b_depth = args.k
    if spec.dense_op == "mixed_gemm":
        b_depth = ceil_div(args.k, packed_block_k(spec.dtype_b)) * PACKED_BLOCK_BYTES
    return [
        [a.tensor_map(args.a.data, (args.m, args.k, args.batch), a_strides)],
        [
            b.tensor_map(
                w.data,
                (args.n, b_depth, args.batch),
                (w.column_stride, w.row_stride, w.batch_stride),
            )
            for w in (args.b, args.b_up)[: b.sources]
        ],
    ]
