"""The tile scheduler: which worker computes which tile, and which part of its K.

This is integer arithmetic and nothing else, so it runs on Python's ints as it does in a kernel.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

Integer: TypeAlias = Any


def choose(condition: Any, if_true: Integer, if_false: Integer) -> Integer:
    return if_false + (if_true - if_false) * condition


def least(x: Integer, y: Integer) -> Integer:
    return choose(x < y, x, y)


def ceil_div(size: Integer, divisor: Integer) -> Integer:
    """Of a positive size, in a form that cannot overflow."""
    return (size - 1) // divisor + 1


@dataclass(frozen=True)
class Raster:
    """An order of tiles in which neighbours share operands in L2. It never pads the grid.

    A band is `swizzle` tiles wide (the last may be narrower) and sweeps the whole other axis.
    Every second band sweeps backwards, and so starts on operands that are still cached.
    """

    tiles_m: Integer
    tiles_n: Integer
    along_m: Any
    swizzle: Integer

    def place(self, tile: Integer) -> tuple[Integer, Integer, Integer]:
        """The batch, and the tile's index along M and along N."""
        length = choose(self.along_m, self.tiles_m, self.tiles_n)
        breadth = self.tiles_m + self.tiles_n - length
        batch = tile // (length * breadth)
        in_batch = tile - batch * length * breadth
        sweep = in_batch // (length * self.swizzle)
        in_sweep = in_batch - sweep * length * self.swizzle
        width = least(self.swizzle, breadth - sweep * self.swizzle)
        progress = in_sweep // width
        across = sweep * self.swizzle + in_sweep - progress * width
        along = choose(sweep & 1, length - 1 - progress, progress)
        return batch, choose(self.along_m, along, across), choose(self.along_m, across, along)


@dataclass(frozen=True)
class Triangle:
    """The tiles on and below the diagonal of a square. Its right part, turned over, fills what the
    left part leaves of a rectangle, which a Raster walks.
    """

    side: Integer

    @property
    def rectangle(self) -> tuple[Integer, Integer]:
        return self.side | 1, (self.side + 1) >> 1

    def place(self, row: Integer, column: Integer) -> tuple[Integer, Integer]:
        is_even = 1 - (self.side & 1)
        is_left = row - is_even >= column
        return (
            choose(is_left, row - is_even, self.side - 1 - row),
            choose(is_left, column, self.side - is_even - column),
        )


@dataclass(frozen=True)
class WorkTile:
    tile: Integer
    first_step: Integer
    steps: Integer


@dataclass(frozen=True)
class StreamKSplit:
    """Whole tiles go round the workers. The stream-K workers share the others' K steps evenly.

    There are at least as many of those as split tiles, so each works on at most two of them,
    and at most as many as steps to share.
    """

    tiles: Integer
    k_steps: Integer
    workers: Integer
    whole_tiles: Integer
    stream_k_workers: Integer

    @property
    def shared_steps(self) -> Integer:
        return (self.tiles - self.whole_tiles) * self.k_steps

    def cut(self, is_cut: Any, tiles: Integer, k_steps: Integer) -> "StreamKSplit":
        """If `is_cut`, so many whole tiles of so many steps."""
        return StreamKSplit(
            tiles=choose(is_cut, tiles, self.tiles),
            k_steps=choose(is_cut, k_steps, self.k_steps),
            workers=self.workers,
            whole_tiles=choose(is_cut, tiles, self.whole_tiles),
            stream_k_workers=choose(is_cut, 0, self.stream_k_workers),
        )

    def share_begin(self, worker: Integer) -> Integer:
        return (
            least(worker, self.stream_k_workers)
            * self.shared_steps
            // (self.stream_k_workers + (self.stream_k_workers == 0))
        )

    def contributors(self, tile: Integer) -> tuple[Integer, Integer]:
        """The first and the last worker that have a part of a split tile."""
        begin = (tile - self.whole_tiles) * self.k_steps
        first, last = (
            (end * self.stream_k_workers - 1) // self.shared_steps
            for end in (begin + 1, begin + self.k_steps)
        )
        return first, last

    def slot(self, worker: Integer, tile: Integer) -> Integer:
        """Where a worker keeps its partial sum of a split tile."""
        return worker + tile - self.whole_tiles


class TileScheduler:
    """One worker's work tiles: its whole tiles, then its share of the split ones."""

    def __init__(self, split: StreamKSplit, worker: Integer) -> None:
        self._split, self._worker = split, worker
        self._wholes = (split.whole_tiles + split.workers - 1 - worker) // split.workers
        begin = split.share_begin(worker)
        share = split.share_begin(worker + 1) - begin
        self._split_tile = begin // split.k_steps
        self._split_step = begin - self._split_tile * split.k_steps
        self._head = least(share, split.k_steps - self._split_step)
        self._tail = share - self._head
        self.length = self._wholes + (self._head > 0) + (self._tail > 0)

    def work_tile(self, index: Integer) -> WorkTile:
        """Past the end, a work has no steps."""
        split, past = self._split, index - self._wholes
        split_steps = self._head * (past == 0) + self._tail * (past == 1)
        split_tile = split.whole_tiles + self._split_tile + past
        return WorkTile(
            tile=choose(past < 0, self._worker + index * split.workers, split_tile),
            first_step=self._split_step * (past == 0),
            steps=choose(past < 0, split.k_steps, split_steps),
        )
