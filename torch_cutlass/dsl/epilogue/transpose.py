"""Turns the sums of swapped operands into quads, by shuffles.

Of 16 weights by 8 tokens, WGMMA leaves a lane the tokens 2 * (lane % 4) and the next, for weight
lane // 4 and then for the one 8 further on. The lanes that differ only in bits 2 and 3 transpose
their 4 x 4 values, which leaves each with four neighbouring weights for one token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from ...catalog.epilogues.graph import STRIP_ROWS
from ...catalog.geometry import WGMMA_ROWS, geometry
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record
from ..control_flow import Registers, Value, cases, loop
from ..groups import Origin
from ..scheduler import ceil_div
from .direct import Quads

QUAD_TOKENS = 8
# Beside its accumulators, what a thread needs to finish four quads at once.
WIDE_CHUNK_REGISTERS = 96


def moved_inside(spec: KernelSpec, args: Record, origin: Origin, tokens: Value) -> Origin:
    """Where a swapped kernel's tile really starts: TMA is slow to fill rows with zeros.

    It moves by whole boxes of the results, so that each box has one owner.
    """

    def moved(first: Value, size: Value, extent: Value, step: int) -> Value:
        last = ((Int32(size) + step - 1) & -step) - extent
        return ptx.minimum(first, ptx.select(last > 0, last, 0))

    return origin._replace(
        row=moved(origin.row, args.m, tokens, QUAD_TOKENS),
        column=moved(origin.column, args.n, spec.block_columns, WGMMA_ROWS),
    )


@dataclass(frozen=True)
class SwappedTile:
    """A warp's sums. Each strip starts its equal share of `accumulators`, the gate's first."""

    spec: KernelSpec
    args: Record
    accumulators: Registers
    tokens: Value
    # Before it was moved. What lies ahead of this is another tile's to store.
    origin: Origin
    warp: Value

    @property
    def corner(self) -> Origin:
        return moved_inside(self.spec, self.args, self.origin, self.tokens)

    def quads(self, dtype: str) -> Iterator[Quads]:
        """A run-time loop over chunks, which are a strip's 16 columns by 16 or 32 rows."""
        spec, shape, origin, lane = (
            self.spec,
            geometry(self.spec),
            self.origin,
            cute.arch.lane_idx(),
        )
        corner = self.corner
        has_room = shape.accumulators + WIDE_CHUNK_REGISTERS <= shape.math_registers
        count = 4 if has_room or (dtype != "f32" and spec.operation.is_linear) else 2
        strips, height = shape.strips // spec.epilogue.products, count * QUAD_TOKENS
        token, weight = 2 * (lane & 3) + ((lane >> 2) & 1), (lane & 8) + ((lane >> 4) << 2)
        end = ptx.minimum(corner.row + self.tokens, self.args.m)
        with loop(0, strips) as strip, loop(0, ceil_div(self.tokens, height)) as chunk:
            column = corner.column + (strip * shape.math_warps + self.warp) * STRIP_ROWS + weight
            rows = [corner.row + chunk * height + token + i * QUAD_TOKENS for i in range(count)]
            stop = ptx.select(column >= origin.column, end, 0)
            owned = [(row, (row >= origin.row) & (row < stop)) for row in rows]
            products = [_transposed(x, dtype) for x in self.chunk(strip, chunk, count, dtype)]
            yield Quads(column, origin.batch, owned, products)

    def sums(self, strip: int, chunk: int, quads: int) -> list[Value]:
        """Past the widest tile, any values will do."""
        length = geometry(self.spec).mma_columns // 2
        places = (min(4 * (chunk * quads + index), length - 4) for index in range(quads))
        return [x for place in places for x in self.accumulators.read(strip * length + place, 4)]

    def chunk(self, strip: Value, chunk: Value, quads: int, dtype: str) -> list[list[Value]]:
        """The sums of each product, at a place that is known only at run time."""
        shape, products = geometry(self.spec), self.spec.epilogue.products
        strips, chunks = shape.strips // products, ceil_div(shape.mma_columns, quads * QUAD_TOKENS)
        kind, words = (Float32, 4) if dtype == "f32" else (Int32, 2)
        chosen = [Registers(kind, quads * words) for _ in range(products)]
        arms = [(index, divmod(index, chunks)) for index in range(strips * chunks)]
        for own_strip, own_chunk in cases(strip * chunks + chunk, arms):
            for product, registers in enumerate(chosen):
                values = self.sums(product * strips + own_strip, own_chunk, quads)
                registers.write(ptx.pack(dtype, values))
        return [registers.read() for registers in chosen]


def _transposed(registers: Sequence[Value], dtype: str) -> list[Value]:
    """For each 8 tokens, four FP32 values or two words."""
    size, turn = (4, _floats) if dtype == "f32" else (2, _words)
    return [x for i in range(0, len(registers), size) for x in turn(*registers[i : i + size])]


def _exchanged(low: Value, high: Value, bit: int) -> tuple[Value, Value]:
    """Two lanes transpose their 2 x 2 values."""
    is_upper = (cute.arch.lane_idx() & bit) != 0
    received = cute.arch.shuffle_sync_bfly(ptx.select(is_upper, low, high), bit)
    return ptx.select(is_upper, received, low), ptx.select(is_upper, high, received)


def _floats(*values: Value) -> list[Value]:
    (x0, x2), (x1, x3) = _exchanged(values[0], values[2], 8), _exchanged(values[1], values[3], 8)
    return [*_exchanged(x0, x1, 4), *_exchanged(x2, x3, 4)]


def _words(near: Value, far: Value) -> list[Value]:
    """A word starts as two tokens of one weight, and ends as two weights of one token."""
    first, second = _exchanged(near, far, 8)
    is_upper = (cute.arch.lane_idx() & 4) != 0

    def picked(word: Value, other: Value, upper: int, lower: int) -> Value:
        return ptx.pick_bytes(word, ptx.select(is_upper, Int32(upper), lower), other)

    received = cute.arch.shuffle_sync_bfly(picked(first, second, 0x5410, 0x7632), 4)
    return [picked(first, received, 0x3254, 0x5410), picked(second, received, 0x3276, 0x7610)]
