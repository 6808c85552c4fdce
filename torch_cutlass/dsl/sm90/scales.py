"""Brings scales into the pipeline's stages. TMA could not: they come in any strides."""

from collections.abc import Sequence

from cutlass import Int32, Int64, cute

from ...catalog.geometry import WARP_THREADS, geometry, scale_tiles
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record, is_present
from ..flow import Value, loop, when
from .mainloop import Cursor, Pipeline


def scale_offset(spec: KernelSpec, name: str, block: int) -> int:
    """Where a stage has the words of one matrix of TcScales, for one of its blocks of K."""
    tiles = scale_tiles(spec)
    before = list(tiles.values())[: list(tiles).index(name)]
    return sum(tile.bytes for tile in before) + 4 * block * tiles[name].extent


class ScaleLoader:
    """One warp, which walks the ring as the Producer does, and shares its barriers."""

    def __init__(self, pipeline: Pipeline, args: Record) -> None:
        self._pipeline, self._spec, self._args = pipeline, pipeline.spec, args
        self._cursor = Cursor(geometry(self._spec).stages, parity=1)
        cute.arch.griddepcontrol_wait()

    def load(self, origin: Sequence[Value], first_step: Value, steps: Value) -> None:
        """Scales that cannot change along K come with the last step only."""
        with loop(first_step, first_step + steps) as step:
            stage = self._cursor.stage.value
            ptx.wait(self._pipeline.empty(stage), self._cursor.parity.value)
            with when(bool(self._spec.scale_block) or step == first_step + steps - 1):
                for name in scale_tiles(self._spec):
                    with when(name != "zeros" or is_present(self._args.scales.zeros)):
                        self._copy(name, origin, step, self._pipeline.scales(stage))
            ptx.arrive_after_copies(self._pipeline.full(stage))
            self._cursor.advance()

    def close(self) -> None:
        ptx.wait_for_copies()

    def _copy(self, name: str, origin: Sequence[Value], step: Value, scales: Value) -> None:
        """Past an edge the last scale repeats. It meets zeros, or a result that is not stored."""
        spec, args, lane = self._spec, self._args, cute.arch.lane_idx()
        tile, matrix = scale_tiles(spec)[name], getattr(args.scales, name)
        if name == "a":
            first, size, shift = origin[0], args.m, 0
            stride, k_stride = matrix.row_stride, matrix.column_stride
        else:
            first, size, shift = origin[1], args.n, args.scales.n_shift
            stride, k_stride = matrix.column_stride, matrix.row_stride
        element_bytes = 4
        if spec.op == "mixed_gemm":
            element_bytes, stride, shift = 2, 1, 0
        last = (Int32(size) - 1) & -(4 // element_bytes)
        for block in range(tile.depth):
            start = Int64(origin[2]) * matrix.batch_stride
            if spec.scale_block:
                k = ptx.minimum(step * spec.tile[2] + block * spec.scale_block[2], args.k - 1)
                start += Int64(k >> args.scales.k_shift) * k_stride
            source = matrix.data + start * element_bytes
            target = scales + scale_offset(spec, name, block) + 4 * lane
            for word in range(0, tile.extent, WARP_THREADS):
                index = ptx.minimum(first + (word + lane) * tile.pitch, last) >> shift
                with when(word + WARP_THREADS <= tile.extent or word + lane < tile.extent):
                    ptx.copy_word(target + 4 * word, source + Int64(index) * stride * element_bytes)
