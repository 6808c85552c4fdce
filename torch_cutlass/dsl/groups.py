"""Finds a grouped product's tiles in the routing table, and keeps TMA within a group."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Int64

from ..catalog.abi import GROUP_ENTRY_BYTES
from . import ptx
from .control_flow import Value
from .scheduler import Raster, ceil_div
from .tma import Coordinates


class Origin(NamedTuple):
    """Where a block's tile starts. In a grouped product the batch is the group."""

    row: Value
    column: Value
    batch: Value
    # The group's part of the ragged axis.
    start: Value = None
    end: Value = None


class Entry(NamedTuple):
    """TcGroupEntry."""

    group: Value
    start: Value
    end: Value
    first: Value


class Routing:
    """The table is the previous kernel's result, so this comes after the wait for it.

    `raster` orders the tiles of a group, whose rows it does not know if they are ragged.
    """

    def __init__(self, ragged: str, table: Value, raster: Raster, tile_rows: int) -> None:
        self._ragged, self._table, self._raster, self._tile_rows = ragged, table, raster, tile_rows
        self._entry_tiles = raster.tiles_n * (raster.tiles_m if ragged == "k" else 1)
        self.tiles = ptx.load("global", table) * self._entry_tiles

    def entry(self, tile: Value, only_if: Value = None) -> Entry:
        address = self._table + GROUP_ENTRY_BYTES * Int64(tile // self._entry_tiles + 1)
        return Entry(*ptx.load_words("global", address, only_if))

    def place(self, tile: Value) -> tuple[Entry, Value, Value]:
        """The tile's group, and its index there along M and along N."""
        entry, raster = self.entry(tile), self._raster
        if self._ragged == "m":
            raster = replace(raster, tiles_m=ceil_div(entry.end - entry.start, self._tile_rows))
            tile -= entry.first * raster.tiles_n
        return entry, *raster.place(tile)[1:]


@dataclass(frozen=True)
class Window:
    """Keeps TMA's boxes of `rows` rows within a group.

    A tensor map has one size for each axis, so it cannot stop at the end of every group. But it can
    have two axes that both step by one row: a window as long as the box, and one that slides it.
    Outside the window, loads give zeros and stores do nothing.

    A load that gives zeros reads from its map's start, which must therefore exist: its window
    starts with the group's rows, and the zeros come before them. A store's coordinates cannot be
    negative, so its window ends where the group does. The window of a group that ends within the
    first `rows` rows would then start before the matrix. On Hopper the map does so too. Blackwell
    may touch a map's first 128 KiB for any access out of bounds, so there it `stays_inside`: such a
    group gets a negative coordinate, and must be stored without TMA.
    """

    rows: int
    stores: bool
    stays_inside: bool = False

    def map_of(
        self, data: Value, width: Value, height: Value, stride: Value
    ) -> tuple[Value, Coordinates, tuple[Value, Value]]:
        """The address, sizes and strides, in 16-bit units, of a matrix's tensor map."""
        if self.stays_inside:
            slides = (height - self.rows) * (height > self.rows) + 1
            return data, (width, self.rows, slides), (stride, stride)
        spare = self.rows * self.stores
        return data - 2 * spare * stride, (width, self.rows, height + self.stores), (stride, stride)

    def at(self, row: Value, end: Value) -> tuple[Value, Value]:
        """The last two coordinates of a box for the rows from `row` on."""
        stop = ptx.minimum(row + self.rows, end)
        missing = row + self.rows - stop
        if self.stays_inside:
            return missing, stop - self.rows
        return (missing, stop) if self.stores else (-missing, row)
