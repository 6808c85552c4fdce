"""The FP32 scales that do not change along K, which an epilogue's warp applies to its sums."""

from cutlass import Float32, Int32, Int64, cute

from ...catalog.geometry import WARP_THREADS, geometry
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record, is_present
from ..control_flow import Registers, Value, when
from ..groups import Origin


def _load(matrix: Record, batch: Value, index: Value, stride: Value) -> Value:
    offset = Int64(batch) * matrix.batch_stride + Int64(index) * stride
    return ptx.as_float(ptx.load("global", matrix.data + 4 * offset))


class ScaleFactors:
    """Of the strip of 16 rows at `corner`. They load while its sums are still being made."""

    def __init__(self, spec: KernelSpec, args: Record, corner: Origin) -> None:
        self._spec, self._args = spec, args
        if spec.scale_type:
            scale = args.global_scale
            self._global = ptx.as_float(ptx.load("global", scale.data, only_if=is_present(scale)))
            return
        a, b, lane = args.scales.a, args.scales.b, cute.arch.lane_idx()
        # Past an edge the last scale repeats, for results that are not stored.
        rows = (ptx.minimum(corner.row + (lane >> 2) + down, Int32(args.m) - 1) for down in (0, 8))
        self._rows = [_load(a, corner.batch, row, a.row_stride) for row in rows]
        columns = (
            ptx.minimum(corner.column + first + lane, Int32(args.n) - 1) >> args.scales.n_shift
            for first in range(0, geometry(spec).out_columns, WARP_THREADS)
        )
        self._columns = [_load(b, corner.batch, column, b.column_stride) for column in columns]

    def apply(self, accumulator: Registers) -> None:
        if self._spec.scale_type:
            with when(is_present(self._args.global_scale)):
                accumulator.write(
                    [ptx.multiply(value, self._global) for value in accumulator.read()]
                )
            return
        pair = (cute.arch.lane_idx() & 3) * 2
        for first in (
            4 * eighth + odd for eighth in range(len(accumulator) // 4) for odd in (0, 1)
        ):
            holder, lane = divmod(first // 4 * 8 + first % 2, WARP_THREADS)
            of_column = Float32(cute.arch.shuffle_sync(self._columns[holder], pair + lane))
            for index, of_row in zip((first, first + 2), self._rows, strict=True):
                (value,) = accumulator.read(index, 1)
                accumulator.write([ptx.multiply(ptx.multiply(value, of_row), of_column)], index)
