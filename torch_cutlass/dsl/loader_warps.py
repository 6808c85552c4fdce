"""Warps that load what TMA cannot: block scales, and rows of `a` through an index."""

from cutlass import Int32, Int64, cute

from ..catalog.dtypes import DTYPES
from ..catalog.geometry import WARP_THREADS, geometry
from . import ptx
from .arguments import is_present
from .control_flow import Value, loop, when
from .groups import Origin
from .operands import SWIZZLE_BYTES
from .pipeline import Producer
from .scheduler import ceil_div
from .tma import swizzled

COPY_BYTES = 16
ROW_LANES = SWIZZLE_BYTES // COPY_BYTES
ROWS_AT_ONCE = WARP_THREADS // ROW_LANES
NO_ROW = -1


class LoaderWarp(Producer):
    """A warp beside the TmaProducer."""

    def load(self, origin: Origin, first_step: Value, steps: Value, warp: Value) -> None:
        """`warp` counts the warps that share the work."""
        if self._spec.gathers:
            self._gather(origin, first_step, steps, warp)
        else:
            self.load_scales(origin, first_step, steps)

    def _gather(self, origin: Origin, first_step: Value, steps: Value, warp: Value) -> None:
        tile_m, tile_k = self._spec.block_rows, self._spec.tile[2]
        args, lane = self._args, cute.arch.lane_idx()
        warps, element_bytes = geometry(self._spec).loader_warps, self._spec.operand.bytes
        share = ceil_div(tile_m, warps * ROWS_AT_ONCE) * ROWS_AT_ONCE
        first, below, byte = warp * share, lane >> 3, (lane & (ROW_LANES - 1)) * COPY_BYTES
        loaded = [self._source(origin, first + i + lane) for i in range(0, share, WARP_THREADS)]
        sources = {
            row: cute.arch.shuffle_sync(loaded[row // WARP_THREADS], row % WARP_THREADS + below)
            for row in range(0, share, ROWS_AT_ONCE)
        }
        # Rows that lie a multiple of 8 apart are swizzled alike.
        corners = {
            row: swizzled((first + row + below) * SWIZZLE_BYTES + byte, SWIZZLE_BYTES)
            for row in (0, ROWS_AT_ONCE)
        }
        stride = Int32(args.a.row_stride) * element_bytes
        with loop(first_step, first_step + steps) as step, self._empty_stage() as stage:
            k = step * tile_k + byte // element_bytes
            column = ptx.step_address(args.a.data, k, element_bytes)
            limit = ptx.select(k < Int32(args.k), Int32(args.groups.source_rows), 0)
            tile = self._pipeline.tiles(stage)[0]
            for row, source in sources.items():
                target = tile + corners[row % 8] + row // 8 * 8 * SWIZZLE_BYTES
                with when((warps - 1) * share + row < tile_m or first + row < tile_m):
                    ptx.copy_row_part(target, column, source, stride, limit)
            self._pipeline.full[stage].expect_copies()
            self._hand_over(stage)

    def _source(self, origin: Origin, row: Value) -> Value:
        """Unsigned, so that every bad index is too large."""
        index, row = self._args.groups.index, origin.row + row
        is_inside = row < origin.end
        is_read, is_long = is_inside & is_present(index), index.dtype == DTYPES["s64"].code
        address = index.data + (Int64(row) * index.column_stride << Int64(2 + Int32(is_long)))
        low = ptx.load("global", address, only_if=is_read)
        high = ptx.load("global", address + 4, only_if=is_read & is_long)
        return ptx.select(is_inside & (high == 0), ptx.select(is_read, low, row), NO_ROW)
