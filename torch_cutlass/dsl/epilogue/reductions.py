"""Sums and maxima of a warp's chunks, written as partials that a `finish` completes.

A row vector has a partial for each strip of 16 rows, and a column vector for each tile's width.
"""

import math
from collections.abc import Sequence
from functools import reduce

from cutlass import Float32, Int32, cute

from ...catalog.epilogues.graph import STRIP_ROWS, Output
from ...catalog.geometry import geometry
from .. import ptx
from ..arguments import address_of
from ..control_flow import Registers, Value, branches, when
from ..tma import Coordinates
from .lowering import Lowering

# How to combine two values, and the value that changes nothing.
REDUCTIONS = {"sum": (ptx.add, -0.0), "max": (ptx.maximum, -math.inf)}


class Reduction:
    """Each method takes a lane's FP32 values of one chunk, in the order of staging.py."""

    def __init__(self, lowering: Lowering, output: Output) -> None:
        self._args, self._matrix = lowering.args, lowering.matrix(output.name)
        self._columns = geometry(lowering.spec).out_columns
        self._combine, self._neutral = REDUCTIONS[str(output.reduction)]
        # Of this lane's two rows, over the chunks so far.
        self._running = Registers(Float32, 2)
        self._running.write([self._neutral] * 2)

    def over_rows(self, at: Coordinates, values: Sequence[Value]) -> None:
        """Each exchange halves the columns that a lane looks after."""
        (column, row, batch), lane = at, cute.arch.lane_idx()
        rows_left = Int32(self._args.m) - row - (lane >> 2)
        values = [self._masked(x, rows_left > i // 2 % 2 * 8) for i, x in enumerate(values)]
        sums = [self._combine(values[i], values[i + 2]) for i in range(len(values)) if i % 4 < 2]
        kept, is_writer = Int32(0), row < Int32(self._args.m)
        for bit in (16, 8, 4):
            upper, half = (lane & bit) != 0, len(sums) // 2
            if half:
                pairs = list(zip(sums[:half], sums[half:], strict=True))
                sums = [ptx.select(upper, high, low) for low, high in pairs]
                given = [ptx.select(upper, low, high) for low, high in pairs]
                kept += Int32(upper) * half
            else:
                given, is_writer = sums, is_writer & ((lane & bit) == 0)
            received = [cute.arch.shuffle_sync_bfly(value, bit) for value in given]
            sums = [self._combine(*pair) for pair in zip(sums, received, strict=True)]
        for index, total in enumerate(sums):
            own = column + (kept >> 1) * 8 + (lane & 3) * 2 + (kept & 1) + index
            address = address_of(self._matrix, batch, row // STRIP_ROWS, own, 32)
            ptx.store("global", address, total, only_if=is_writer & (own < Int32(self._args.n)))

    def over_columns(
        self,
        at: Coordinates,
        values: Sequence[Value],
        first_column: Value,
        is_last: Value,
        end: Value,
    ) -> None:
        """The chunks of a strip come in order, from the tile's `first_column` on.

        The rows from `end` on are past the matrix, or another group's.
        """
        (column, row, batch), lane = at, cute.arch.lane_idx()
        columns_left = Int32(self._args.n) - column
        inside, at_edge = branches(columns_left >= 2 * len(values))
        with inside:
            self._add_to_rows(values)
        with at_edge:
            left = columns_left - (lane & 3) * 2
            self._add_to_rows(
                [self._masked(x, left > i // 4 * 8 + i % 2) for i, x in enumerate(values)]
            )
        with when(is_last):
            is_writer = ((lane & 3) == 0) & (first_column < Int32(self._args.n))
            for below, total in enumerate(self._running.read()):
                for bit in (1, 2):
                    total = self._combine(total, cute.arch.shuffle_sync_bfly(total, bit))
                own = row + (lane >> 2) + 8 * below
                address = address_of(self._matrix, batch, own, first_column // self._columns, 32)
                ptx.store("global", address, total, only_if=is_writer & (own < end))
            self._running.write([self._neutral] * 2)

    def _add_to_rows(self, values: Sequence[Value]) -> None:
        for below, running in enumerate(self._running.read()):
            own = reduce(self._combine, (x for i, x in enumerate(values) if i // 2 % 2 == below))
            self._running.write([self._combine(running, own)], below)

    def _masked(self, value: Value, is_inside: Value) -> Value:
        return ptx.select(is_inside, value, self._neutral)
