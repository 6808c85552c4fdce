"""Brings scales, which come in any strides, into the pipeline."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from ..catalog.geometry import WARP_THREADS, ScaleTile, scale_slack, scale_table, scale_tiles
from ..catalog.quantized import SCALE_BLOCK
from ..catalog.spec import KernelSpec
from . import ptx
from .arguments import Record, is_present
from .barriers import Mbarrier
from .control_flow import Value, branches, when
from .scheduler import least

BULK_ALIGNMENT = 16
# Takes a K step, its stage's room for scales, and that stage's full barrier.
Filler = Callable[[Value, Value, Mbarrier], None]


def scale_offset(spec: KernelSpec, name: str, block: int) -> int:
    """Where a stage has the words of one matrix of TcScales, for one of its blocks of K."""
    tiles = scale_tiles(spec)
    before = list(tiles.values())[: list(tiles).index(name)]
    return sum(tile.bytes for tile in before) + 4 * block * tiles[name].extent


def table_offset(table: ScaleTile, count: Value) -> Value:
    return 4 * table.extent * (count & (table.depth - 1))


class _Span(NamedTuple):
    """A tile's scales, where those of each block of K are one run of bytes."""

    data: Value
    k_stride: Value
    count: Value

    def copy(self, block: Value, target: Value, barrier: Mbarrier) -> None:
        source = ptx.step_address(self.data, block, self.k_stride)
        ptx.copy_bytes(target, source, self.count, barrier.address)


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

    def of_block(self, block: Value) -> Value:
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

    def in_bulk(self) -> _Span:
        """What stays unwritten belongs to results that are not stored."""
        unit = self.element_bytes
        first = ptx.minimum(self.first, self.size - BULK_ALIGNMENT // unit)
        count = ptx.minimum(self.size - first, self.tile.extent * self.tile.pitch) * unit
        return _Span(ptx.step_address(self.data, first, unit), self.k_stride, count)

    def copy_by_words(self, block: Value, target: Value) -> None:
        source = self.of_block(block)
        extent, lane = self.tile.extent, cute.arch.lane_idx()
        for first in range(0, extent, WARP_THREADS):
            is_used = None if first + WARP_THREADS <= extent else first + lane < extent
            ptx.copy_word(target + 4 * (first + lane), self.word(source, first + lane), is_used)


class ScaleCopier:
    """For one tile, by one warp. Each copy of words holds WGMMA up for some 30 cycles."""

    def __init__(self, spec: KernelSpec, args: Record, origin: Sequence[Value]) -> None:
        self._spec, self._args, self._origin = spec, args, origin
        tiles = scale_tiles(spec).items()
        self._vectors = {name: _Vectors.of(spec, args, name, tile, origin) for name, tile in tiles}
        self._is_there = {x: x != "zeros" or is_present(args.scales.zeros) for x, _ in tiles}

    def cases(self) -> Iterator[Filler]:
        """The body becomes each arm of a branch, so that no K step need choose how to copy."""
        dense = (x.is_dense | ~Boolean(self._is_there[name]) for name, x in self._vectors.items())
        in_bulk, otherwise = branches(reduce(and_, dense))
        with in_bulk:
            spans = {
                name: _Span(*map(ptx.uniform, x.in_bulk())) for name, x in self._vectors.items()
            }
            yield partial(self._fill_in_bulk, spans)
        with otherwise:
            yield self._fill

    def _block(self, k: Value) -> Value:
        """Past K the last block's scales meet zeros."""
        return least(k, Int32(self._args.k) - 1) >> self._args.scales.k_shift

    def _copies(self, name: str, step: Value, area: Value) -> list[tuple[Value, Value]]:
        """Each block of K in the step, and where its scales go."""
        spec, depth = self._spec, self._vectors[name].tile.depth
        starts = (step * spec.tile[2] + i * spec.tile[2] // depth for i in range(depth))
        return [(self._block(k), area + scale_offset(spec, name, i)) for i, k in enumerate(starts)]

    def _fill_in_bulk(
        self, spans: dict[str, _Span], step: Value, area: Value, full: Mbarrier
    ) -> None:
        for name, span in spans.items():
            with when(self._is_there[name]):
                for block, target in self._copies(name, step, area):
                    span.copy(block, target, full)

    def _fill(self, step: Value, area: Value, full: Mbarrier) -> None:
        for name, vectors in self._vectors.items():
            copies = self._copies(name, step, area)
            with when(self._is_there[name]):
                dense, strided = branches(vectors.is_dense)
                with dense:
                    for block, target in copies:
                        vectors.in_bulk().copy(block, target, full)
                with strided:
                    for block, target in copies:
                        vectors.copy_by_words(block, target)
                    full.expect_copies()

    def fill_table(
        self, step: Value, is_first: Value, stop: Value, count: Value, table: Value, full: Mbarrier
    ) -> None:
        """`count` numbers the steps of all tiles, and so gives each its row of the table."""
        if not (tile := scale_table(self._spec)):
            return
        at_once, lane = min(tile.depth // 2, WARP_THREADS // tile.extent), cute.arch.lane_idx()
        done = count & (at_once - 1)
        with when(is_first | (done == 0)):
            vectors = _Vectors.of(self._spec, self._args, "b", tile, self._origin)
            ahead, run = lane >> (tile.extent.bit_length() - 1), lane & (tile.extent - 1)
            source = vectors.word(vectors.of_block(self._block((step + ahead) * SCALE_BLOCK)), run)
            target = table + table_offset(tile, count + ahead) + 4 * run
            ptx.copy_word(target, source, (done + ahead < at_once) & (step + ahead < stop))
            full.expect_copies()
