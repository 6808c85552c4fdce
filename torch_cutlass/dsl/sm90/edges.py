"""Keeps the loads of a tile at the matrices' edge inside them.

TMA is several times slower to fill a row with zeros than to load one. So the producer moves such
a tile's boxes back, and the consumers start as far into them. What they then read past the tile
gives only results that are never stored. The offsets travel with each stage, as one word.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32

from ...catalog.geometry import geometry, moves_edges
from .. import ptx
from ..control_flow import Value
from ..groups import Origin
from ..operands import Operand, operands_of
from ..pipeline import Pipeline, TmaProducer

# The rows of one period of the swizzle.
SWIZZLE_ROWS = 8
# An offset takes half a word, whose sign stays clear.
MOST_BYTES = (1 << 15) - 1


def _line_bytes(operand: Operand) -> int:
    """How far into a tile each row of `a`, or column of `b`, takes a consumer."""
    return operand.box.row_bytes if operand.is_k_major else operand.depth * operand.element_bytes


def _slot(pipeline: Pipeline, stage: Value) -> Value:
    storage: Any = pipeline.storage
    return storage.edge_offsets[stage]


class EdgeProducer(TmaProducer):
    def aim(self, origin: Origin) -> Origin:
        (a, b), shape = operands_of(self._spec), geometry(self._spec)
        # The least shared memory that follows a tile of `b`.
        staging = shape.math_warps * shape.staging_bytes
        row, down = self._moved(a, origin.row, self._args.m, b.bytes + staging)
        column, across = self._moved(b, origin.column, self._args.n, staging)
        self._word, self._true_origin = down | (across << 16), origin
        return origin._replace(row=row, column=column)

    def _moved(self, operand: Operand, first: Value, size: Value, room: int) -> tuple[Value, Value]:
        """Where its loads start, and the consumers' offset in bytes."""
        unit = SWIZZLE_ROWS if operand.is_k_major else operand.box.width
        extent, line = operand.extent // operand.sources, _line_bytes(operand)
        last = ((Int32(size) + unit - 1) & -unit) - extent
        most = min(extent - 1, min(room, MOST_BYTES) // line) // unit * unit
        # A box that lies wholly outside is quick.
        is_moved = (first > last) & (first < Int32(size))
        back = ptx.select(is_moved, ptx.minimum(ptx.minimum(first - last, first & -unit), most), 0)
        return first - back, back * line

    def _fill(self, stage: Value, origin: Origin, step: Value, other_bytes: int = 0) -> None:
        ptx.store("shared", _slot(self._pipeline, stage), self._word)
        super()._fill(stage, origin, step, other_bytes)

    def load_scales(self, origin: Origin, first_step: Value, steps: Value) -> None:
        super().load_scales(self._true_origin, first_step, steps)


def moved_tiles(pipeline: Pipeline, stage: Value) -> Sequence[Value]:
    """Where a consumer starts in the ring's first tiles, once its own first `stage` is full."""
    a, b = pipeline.tiles(0)
    if not moves_edges(pipeline.spec):
        return a, b
    word = ptx.uniform(ptx.load("shared", _slot(pipeline, stage)))
    return a + (word & 0xFFFF), b + (word >> 16)
