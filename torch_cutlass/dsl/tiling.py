"""From a tile's number to a block's part of it. Here a tile is what one cluster computes."""

from dataclasses import replace

from cutlass import Int32, cute

from ..catalog.spec import KernelSpec
from . import ptx
from .arguments import Record, is_present
from .control_flow import Value
from .groups import Origin, Routing
from .scheduler import Raster, StreamKSplit, Triangle, ceil_div, choose


class Tiling:
    def __init__(self, spec: KernelSpec, args: Record, peer: Value, tokens: Value = None) -> None:
        """`peer` counts through the blocks of a tile, first along M.

        A swapped kernel gives its block's `tokens`. One sweep of its raster spans all of M.
        """
        self._spec, self._args, (cluster_m, cluster_n, _) = spec, args, spec.cluster
        self.position = (peer & (cluster_m - 1), peer >> (cluster_m.bit_length() - 1))
        self._block_rows = spec.block_rows if tokens is None else tokens
        self._rows = self._block_rows * cluster_m
        tiles_m = ceil_div(Int32(args.m), self._rows) if tokens is None else args.schedule.group
        tiles_n = ceil_div(Int32(args.n), spec.block_columns * cluster_n)
        self._triangle = Triangle(tiles_m) if spec.op == "triangular_gemm" else None
        if self._triangle:
            tiles_m, tiles_n = self._triangle.rectangle
        self.raster = Raster(tiles_m, tiles_n, args.schedule.along_m, args.schedule.group)
        # Of a grouped product, only once the routing is read.
        self.tiles = Int32(args.batch) * tiles_m * tiles_n
        self.k_steps = ceil_div(Int32(args.k), spec.stored_k)
        if spec.is_extended:
            self.k_steps += ceil_div(Int32(args.extension.k), spec.stored_k)

    def read_routing(self, ragged: str) -> None:
        """After the wait for the previous kernel."""
        self.routing = Routing(ragged, self._args.groups.table, self.raster, self._rows)
        self.tiles = self.routing.tiles

    def read_limit(self, split: StreamKSplit, is_in_cluster: Value) -> StreamKSplit:
        """After the wait for the previous kernel. Returns the split of the work that is left.

        Only the host can plan a split of K, so what is left runs as whole tiles. Where those
        could take longer than the host's plan, that stays.
        """
        args, limit, cuts_rows = self._args, self._args.groups.index, self._spec.limited_axis == "m"
        size, step = (
            (Int32(args.m), self._rows) if cuts_rows else (Int32(args.k), self._spec.stored_k)
        )
        given = ptx.load("global", limit.data, only_if=is_present(limit))
        extent = ptx.select(is_present(limit) & (given < size), given * (given > 0), size)
        count = cute.arch.make_warp_uniform((extent + step - 1) // step)
        if cuts_rows:
            tiles = Int32(args.batch) * count * self.raster.tiles_n
            is_cut = (count < self.raster.tiles_m) & (tiles <= split.whole_tiles)
            self.raster = replace(self.raster, tiles_m=choose(is_cut, count, self.raster.tiles_m))
            return split.cut(is_cut, tiles, split.k_steps)
        is_cut = (count == 0) | ((count < split.k_steps) & ~is_in_cluster)
        return split.cut(is_cut, split.tiles * (count > 0), count + (count == 0))

    @property
    def is_b_read_once(self) -> Value:
        """Two blocks along M run side by side, and so read `b` as one."""
        return self.raster.tiles_m * self._spec.cluster[0] <= 2

    def steps(self, tile: Value, only_if: Value = None) -> Value:
        if self._spec.ragged != "k":
            return self.k_steps
        entry, depth = self.routing.entry(tile, only_if), self._spec.tile[2]
        return cute.arch.make_warp_uniform((entry.end - entry.start + depth - 1) // depth)

    def blocks(self, tile: Value, only_if: Value) -> tuple[Value, Value]:
        """The first step and the number of steps of a tile, if its group's entry counts steps."""
        entry, uniform = self.routing.entry(tile, only_if), cute.arch.make_warp_uniform
        return uniform(entry.start), uniform(entry.end - entry.start)

    def origin(self, tile: Value) -> Origin:
        spec, start, end = self._spec, None, None
        if spec.ragged:
            (batch, start, end, _), along_m, along_n = self.routing.place(tile)
        else:
            batch, along_m, along_n = self.raster.place(tile)
        if self._triangle:
            along_m, along_n = self._triangle.place(along_m, along_n)
        row = (along_m * spec.cluster[0] + self.position[0]) * self._block_rows
        column = (along_n * spec.cluster[1] + self.position[1]) * spec.block_columns
        return Origin(row + start if spec.ragged == "m" else row, column, batch, start, end)
