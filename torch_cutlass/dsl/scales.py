"""Brings scales, which come in any strides, into the pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Int32, Int64, cute

from ..catalog.geometry import WARP_THREADS, ScaleTile, scale_slack, scale_table, scale_tiles
from ..catalog.quantized import SCALE_BLOCK
from ..catalog.spec import KernelSpec
from . import ptx
from .arguments import Record, is_present
from .barriers import Mbarrier
from .control_flow import Value, branches, when

BULK_ALIGNMENT = 16


def scale_offset(spec: KernelSpec, name: str, block: int) -> int:
    """Where a stage has the words of one matrix of TcScales, for one of its blocks of K."""
    tiles = scale_tiles(spec)
    before = list(tiles.values())[: list(tiles).index(name)]
    return sum(tile.bytes for tile in before) + 4 * block * tiles[name].extent


def table_offset(table: ScaleTile, count: Value) -> Value:
    return 4 * table.extent * (count & (table.depth - 1))


@dataclass(frozen=True)
class _Vectors:
    """A block's scales for each row of `a`, or column of `b`, of a tile. Strides count bytes."""

    tile: ScaleTile
    element_bytes: int
    data: Value
    first: Value
    size: Value
    shift: Value
    stride: Value
    k_stride: Value

    @classmethod
    def of(
        cls, spec: KernelSpec, args: Record, name: str, tile: ScaleTile, origin: Sequence[Value]
    ) -> "_Vectors":
        matrix, unit = getattr(args.scales, name), 2 if spec.dense_op == "mixed_gemm" else 4
        strides = [Int32(stride) * unit for stride in (matrix.row_stride, matrix.column_stride)]
        if name == "a":
            first = origin[0] & -(scale_slack(spec) or 1)
            axis = (first, Int32(args.m), 0, *strides)
        else:
            axis = (origin[1], Int32(args.n), args.scales.n_shift, *strides[::-1])
        data = matrix.data + Int64(origin[2]) * matrix.batch_stride * unit
        return cls(tile, unit, data, *axis)

    def of_block(self, k: Value, args: Record) -> Value:
        """Their address. Past K the last block's scales meet zeros."""
        block = ptx.minimum(k, args.k - 1) >> args.scales.k_shift
        return ptx.step_address(self.data, block, self.k_stride)

    def word(self, source: Value, index: Value) -> Value:
        """Its address. Past the edge the last scale repeats."""
        last = (self.size - 1) & -(4 // self.element_bytes)
        place = ptx.minimum(self.first + index * self.tile.pitch, last)
        return ptx.step_address(source, place >> self.shift, self.stride)

    @property
    def is_dense(self) -> Value:
        ends = Int32(self.data) | self.k_stride | (self.first | self.size) * self.element_bytes
        is_aligned = (ends & (BULK_ALIGNMENT - 1)) == 0
        return is_aligned & (self.stride == self.element_bytes) & (self.shift == 0)

    def copy_in_bulk(self, source: Value, target: Value, barrier: Mbarrier) -> None:
        """What stays unwritten belongs to results that are not stored."""
        unit = self.element_bytes
        first = ptx.minimum(self.first, self.size - BULK_ALIGNMENT // unit)
        count = ptx.minimum(self.size - first, self.tile.extent * self.tile.pitch) * unit
        ptx.copy_bytes(target, ptx.step_address(source, first, unit), count, barrier.address)

    def copy_by_words(self, source: Value, target: Value) -> None:
        extent, lane = self.tile.extent, cute.arch.lane_idx()
        for first in range(0, extent, WARP_THREADS):
            is_used = None if first + WARP_THREADS <= extent else first + lane < extent
            ptx.copy_word(target + 4 * (first + lane), self.word(source, first + lane), is_used)


@dataclass(frozen=True)
class ScaleCopier:
    """For one tile, by one warp. Each copy of words holds WGMMA up for some 30 cycles."""

    spec: KernelSpec
    args: Record
    origin: Sequence[Value]

    def fill_stage(self, step: Value, area: Value, full: Mbarrier) -> None:
        spec, args = self.spec, self.args
        for name, tile in scale_tiles(spec).items():
            vectors = _Vectors.of(spec, args, name, tile, self.origin)
            starts = (
                step * spec.tile[2] + i * spec.tile[2] // tile.depth for i in range(tile.depth)
            )
            sources = [vectors.of_block(k, args) for k in starts]
            copies = [(s, area + scale_offset(spec, name, i)) for i, s in enumerate(sources)]
            with when(name != "zeros" or is_present(args.scales.zeros)):
                dense, strided = branches(vectors.is_dense)
                with dense:
                    for source, target in copies:
                        vectors.copy_in_bulk(source, target, full)
                with strided:
                    for source, target in copies:
                        vectors.copy_by_words(source, target)
                    full.expect_copies()

    def fill_table(
        self, step: Value, is_first: Value, stop: Value, count: Value, table: Value, full: Mbarrier
    ) -> None:
        """`count` numbers the steps of all tiles, and so gives each its row of the table."""
        if not (tile := scale_table(self.spec)):
            return
        at_once, lane = min(tile.depth // 2, WARP_THREADS // tile.extent), cute.arch.lane_idx()
        done = count & (at_once - 1)
        with when(is_first | (done == 0)):
            vectors = _Vectors.of(self.spec, self.args, "b", tile, self.origin)
            ahead, run = lane >> (tile.extent.bit_length() - 1), lane & (tile.extent - 1)
            source = vectors.word(vectors.of_block((step + ahead) * SCALE_BLOCK, self.args), run)
            target = table + table_offset(tile, count + ahead) + 4 * run
            ptx.copy_word(target, source, (done + ahead < at_once) & (step + ahead < stop))
            full.expect_copies()
