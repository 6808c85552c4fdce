"""Finds a grouped product's tiles in the routing table, and keeps TMA within a group."""

from dataclasses import replace
from typing import NamedTuple

from cutlass import Int64

from ..catalog.abi import GROUP_ENTRY_BYTES
from . import ptx
from .flow import Value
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


# A tensor map has one size for each axis, so it cannot stop at the end of each group. But it can
# have two axes that both step by one row: a short one of `window` rows, and one that slides it so
# that it ends where the group does. Past that, loads give zeros and stores do nothing.


def sliding_map(
    data: Value, sizes: tuple[Value, Value], stride: Value, unit_bytes: int, window: int
) -> tuple[Value, Coordinates, tuple[Value, Value]]:
    """The address, sizes and strides of a map for `sizes[1]` rows that lie `stride` apart."""
    return data - stride * (unit_bytes * window), (sizes[0], window, sizes[1] + 1), (stride, stride)


def slid_to(row: Value, end: Value, window: int) -> tuple[Value, Value]:
    """The last two coordinates of the box that starts at `row`, in such a map."""
    stop = ptx.minimum(row + window, end)
    return window + row - stop, stop
