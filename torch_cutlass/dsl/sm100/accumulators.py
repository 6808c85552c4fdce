"""The accumulator buffers in TMEM, and how the epilogue's warps read them into registers."""

from collections.abc import Iterator
from dataclasses import dataclass

from cutlass import Float32

from ...catalog.epilogues.graph import STRIP_ROWS
from ...catalog.geometry import WARP_THREADS, geometry
from ...catalog.spec import KernelSpec
from ...catalog.tensor_memory import LANES, is_folded, tensor_memory
from .. import ptx
from ..barriers import Ring
from ..control_flow import Registers, Value
from ..pipeline import PipelineState
from . import instructions

WIDEST_LOAD = 128


@dataclass(frozen=True)
class AccumulatorPipeline:
    """Each block of a pair learns when a buffer is full. Only the first learns when it is empty."""

    spec: KernelSpec
    ring: Ring
    # The rank of that first block.
    leader: Value

    def init(self) -> None:
        """By one warp."""
        self.ring.init(producers=1, consumers=geometry(self.spec).math_warps * self.spec.mma_blocks)


@dataclass(frozen=True)
class Share:
    """The 16 rows of a block's sums that a warp takes. It reaches only a quarter of the lanes."""

    lane: Value
    row: Value
    # Of the result.
    column: Value

    @classmethod
    def of(cls, spec: KernelSpec, warp: Value) -> "Share":
        lane = (warp & 3) * WARP_THREADS + (warp >> 2) * STRIP_ROWS
        if is_folded(spec):
            return cls(lane, lane & (LANES // 2 - 1), (lane >> 6) * geometry(spec).out_columns)
        # One SM leaves 64 rows in the lower half of each quarter.
        return cls(lane, lane if spec.block_rows == LANES else warp * STRIP_ROWS, 0)


def column_loads(spec: KernelSpec) -> Iterator[tuple[int, int]]:
    """Their first columns and widths, in the epilogue's order: the gate's, then the up product's.

    Each block of a pair brings half the columns of both weights, so there the two alternate.
    """
    total, products = geometry(spec).mma_columns, spec.epilogue.products
    parts = 1 if is_folded(spec) or products == 1 else spec.mma_blocks
    length = total // (parts * products)
    for run in (part * products + weight for weight in range(products) for part in range(parts)):
        start, stop = run * length, (run + 1) * length
        while start < stop:
            width = min(WIDEST_LOAD, 1 << (stop - start).bit_length() - 1)
            yield start, width
            start += width


class AccumulatorReader:
    """One warp. It takes its whole share at once, and so frees a buffer before its epilogue."""

    def __init__(self, buffers: AccumulatorPipeline, tmem: Value, share: Share) -> None:
        self._buffers, self._spec = buffers, buffers.spec
        self._address = tmem + share.lane * instructions.LANE
        self._state = PipelineState(tensor_memory(self._spec).buffers, parity=0)
        self.accumulators = Registers(Float32, geometry(self._spec).accumulators)

    def take(self) -> None:
        spec, buffer = self._spec, self._state.stage.value
        self._buffers.ring.full[buffer].wait(self._state.parity.value)
        instructions.fence_after_sync()
        first = self._address + buffer * tensor_memory(spec).buffer_columns
        words = [
            w
            for at, width in column_loads(spec)
            for w in instructions.load_strip(first + at, width)
        ]
        instructions.fence_before_sync()
        self._buffers.ring.empty[buffer].signal(self._buffers.leader, spec.cluster_size > 1)
        self._state.advance()
        # Integers that are scaled become FP32. Those that are not keep their bits.
        converts = spec.operand.is_integer and spec.dtype_out != "s32"
        self.accumulators.write([Float32(w) if converts else ptx.as_float(w) for w in words])
