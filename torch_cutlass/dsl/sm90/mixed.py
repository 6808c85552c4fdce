"""The consumer of packed weights, which it expands in registers to be WGMMA's rows.

A stage holds the packed bytes. A loader warp puts their 16-bit scales and zero points beside it.
The stage is released once the next one's first batch is issued and its own last has finished.
"""

from collections.abc import Callable, Iterator
from functools import cache

from cutlass import Int32, cute
from cutlass.cute.nvgpu import warpgroup

from ...catalog.geometry import WGMMA_ROWS, scale_tiles
from ...catalog.quantized import DEFAULT_ZEROS, PACKED_BLOCK_BYTES
from .. import ptx
from ..arguments import is_present
from ..control_flow import Registers, Value
from ..operands import operands_of
from ..scales import scale_offset
from ..tma import swizzled
from ..weights import ScaleGroup, pairs_in_word, twice
from .mainloop import Consumer
from .wgmma import in_stage

# A lane has one pair of weights in this much of K, and an instruction takes two pairs of a row.
PAIR_K = 8
SLICE_K = 2 * PAIR_K
# One batch of instructions runs while the next is expanded. A step needs at least two: the
# assembler lets a loop's next round overwrite the registers of its only one.
BATCH_SLICES = 4


class ExpandingConsumer(Consumer):
    def start(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        self._await_tile()
        for _ in self._batches(accumulate=False):
            pass
        self._advance()

    def step(self) -> None:
        for batch in self._batches(accumulate=True):
            if batch == 0:
                self._release_previous()
        self._advance()

    def _batches(self, accumulate: bool) -> Iterator[int]:
        """Yields after each, once the one before it has finished."""
        spec, shape = self._pipeline.spec, self._shape
        wgmma = self._wgmma
        columns, per_word = (
            in_stage(wgmma.columns(0), self._state.stage.value),
            pairs_in_word(spec.dtype_b),
        )
        group_pairs = spec.tile[2] // scale_tiles(spec)["b"].depth // PAIR_K
        load_block, load_group = cache(self._load_block), cache(self._load_scale_group)

        def expand(row: int, pair: int) -> Value:
            block, word = divmod(pair // per_word, 4)
            packed = load_block(row, block)[word]
            return load_group(row, pair // group_pairs).expand(packed, pair % per_word)

        if accumulate:
            self._await_stage()
        for batch in range(spec.tile[2] // SLICE_K // BATCH_SLICES):
            k_slices = range(batch * BATCH_SLICES, (batch + 1) * BATCH_SLICES)
            words = [
                expand(mma_row + below, pair)
                for k in k_slices
                for mma_row in range(0, shape.mma_rows, WGMMA_ROWS)
                for pair in (2 * k, 2 * k + 1)
                for below in (0, 8)
            ]
            fragments = Registers(Int32, len(words))
            fragments.write(words)
            rows = wgmma.rows_in(fragments, shape.mma_rows)
            wgmma.issue(self.accumulators, rows, columns, accumulate or batch > 0, k_slices)
            warpgroup.wait_group(1)
            yield batch

    def _load_block(self, row: int, block: int) -> list[Value]:
        """This lane's four words of a packed block."""
        operand = operands_of(self._pipeline.spec)[1]
        width, tile = operand.box.row_bytes, self._pipeline.tiles(self._state.stage.value)[1]
        box, start = divmod(block * PACKED_BLOCK_BYTES, width)
        offset = self._lane_row() * width + start + 16 * (cute.arch.lane_idx() & 3)
        # Rows that lie a multiple of 8 apart are swizzled alike.
        corner = tile + (box * operand.extent + row) * width
        return ptx.load_words("shared", corner + swizzled(offset, width))

    def _load_scale_group(self, row: int, index: int) -> ScaleGroup:
        spec = self._pipeline.spec
        first = self._pipeline.scales(self._state.stage.value) + 2 * (self._lane_row() + row)
        scale, zero = (
            ptx.pick_bytes(ptx.load("shared", first + scale_offset(spec, name, index), 16), 0x1010)
            for name in ("b", "zeros")
        )
        default = twice(spec.dtype_a, DEFAULT_ZEROS.get(spec.dtype_b, 0))
        zero = ptx.select(is_present(self._args.scales.zeros), zero, default)
        return ScaleGroup(spec.dtype_b, spec.dtype_a, scale, zero)
