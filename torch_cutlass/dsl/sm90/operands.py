"""An operand's tile in shared memory: how TMA fills it and how WGMMA reads it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cutlass import Int32, cute

from ...catalog.epilogues import OPERATIONS
from ...catalog.layouts import LAYOUTS
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record
from ..flow import Value
from ..tma import Box, Coordinates, TensorMap, shared_tensor

SWIZZLE_ELEMENTS = 64
MMA_K = 16


@dataclass(frozen=True)
class Operand:
    """`extent` rows of `a`, or columns of `b`, by `depth` of K.

    The tile is a row of blocks, each one swizzle wide along the contiguous axis.
    """

    dtype: str
    extent: int
    depth: int
    is_k_major: bool
    # Matrices that lie side by side in the tile: two for a gate.
    sources: int
    # Blocks of the cluster that need this tile. Each loads a slice of every block for all of them.
    peers: int

    @property
    def bytes(self) -> int:
        return 2 * self.extent * self.depth

    @property
    def box(self) -> Box:
        if self.is_k_major:
            width, rows = SWIZZLE_ELEMENTS, self.extent // self.sources
        else:
            width, rows = math.gcd(SWIZZLE_ELEMENTS, self.extent // self.sources), self.depth
        return Box(width, rows // self.peers, multicast=self.peers > 1)

    def tensor_map(self, data: Value, sizes: Coordinates, strides: Coordinates) -> TensorMap:
        """On the host. Both are given along M or N, along K, and for the batch."""
        inner, outer = (1, 0) if self.is_k_major else (0, 1)
        ordered = (sizes[inner], sizes[outer], sizes[2])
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
                yield tensor_map, at, 2 * offset

    def mma_view(self, tile: Value, first: Value, extent: int, count: int) -> cute.Tensor:
        """`count` operands of `extent` each from `first` on, by (element, operand, K step)."""
        width = self.box.width
        strides: tuple[object, ...]
        shape: tuple[object, ...]
        if self.is_k_major:
            pitch, along_k = width, (width // MMA_K, self.depth // width)
            shape = ((extent, MMA_K), count, along_k)
            strides = ((pitch, 1), extent * pitch, (MMA_K, self.extent * width))
        else:
            pitch = self.depth
            shape = (((width, extent // width), MMA_K), count, self.depth // MMA_K)
            strides = (((1, width * pitch), width), extent * pitch, MMA_K * width)
        address, layout = Int32(tile + 2 * first * pitch), cute.make_layout(shape, stride=strides)
        return shared_tensor(ptx.ELEMENT_TYPES[self.dtype], address, 2 * width, layout)


def operands_of(spec: KernelSpec) -> tuple[Operand, Operand]:
    tile_m, tile_n, tile_k = spec.tile
    layout, weights = LAYOUTS[spec.layout], OPERATIONS[spec.op].products
    return (
        Operand(spec.dtype_a, tile_m, tile_k, layout.a_is_k_major, 1, spec.cluster[1]),
        Operand(spec.dtype_b, tile_n, tile_k, layout.b_is_k_major, weights, spec.cluster[0]),
    )


def operand_maps(spec: KernelSpec, args: Record) -> list[list[TensorMap]]:
    """On the host."""
    a, b = operands_of(spec)
    a_strides = (args.a.row_stride, args.a.column_stride, args.a.batch_stride)
    return [
        [a.tensor_map(args.a.data, (args.m, args.k, args.batch), a_strides)],
        [
            b.tensor_map(
                w.data,
                (args.n, args.k, args.batch),
                (w.column_stride, w.row_stride, w.batch_stride),
            )
            for w in (args.b, args.b_up)[: b.sources]
        ],
    ]
