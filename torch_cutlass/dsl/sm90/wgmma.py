"""WGMMA's operands in the ring of stages, and one batch of instructions on those of a stage."""

from collections.abc import Sequence

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from ...catalog.dtypes import DTYPES
from ...catalog.geometry import WGMMA_ROWS
from .. import ptx
from ..control_flow import Registers, Value
from ..operands import Operand
from ..tma import shared_tensor

# Words of a thread in the rows of one instruction.
FRAGMENT_WORDS = 4


def _view(
    operand: Operand, tile: Value, first: Value, extent: int, starts: range, stages: range
) -> cute.Tensor:
    """Operands of `extent` each, at `starts` past `first`, by (element, operand, K step, stage)."""
    count, apart = len(starts), starts.step
    width, mma_k = operand.box.width, operand.mma_k
    strides: tuple[object, ...]
    shape: tuple[object, ...]
    if operand.is_k_major:
        pitch, along_k = width, (width // mma_k, operand.depth // width)
        shape = ((extent, mma_k), count, along_k)
        strides = ((pitch, 1), apart * pitch, (mma_k, operand.extent * width))
    else:
        pitch = operand.depth
        shape = (((width, extent // width), mma_k), count, operand.depth // mma_k)
        strides = (((1, width * pitch), width), apart * pitch, mma_k * width)
    address = Int32(tile + operand.element_bytes * first * pitch)
    shape, strides = (*shape, len(stages)), (*strides, stages.step // operand.element_bytes)
    layout = cute.make_layout(shape, stride=strides)
    return shared_tensor(ptx.ELEMENT_TYPES[operand.dtype], address, operand.box.swizzle, layout)


def in_stage(operands: cute.Tensor, stage: Value) -> cute.Tensor:
    """One addition to each descriptor, where making them anew would take a dozen instructions."""
    return operands[None, None, None, stage]


class Wgmma:
    """The first operand gives the rows, and the second `width` columns.

    Quantized rows for 16-bit columns come from registers, already expanded to that type.
    """

    def __init__(
        self, operands: Sequence[Operand], tiles: Sequence[Value], width: int, stages: range
    ) -> None:
        """`tiles` are those of the first stage, and `stages` has each stage's offset in bytes."""
        self._operands, self._tiles, self._width, self._stages = operands, tiles, width, stages
        left, right = operands
        types = [ptx.ELEMENT_TYPES[right.dtype]]
        sources = warpgroup.OperandSource
        source = sources.SMEM if left.element_bytes == right.element_bytes else sources.RMEM
        if right.element_bytes == 2:
            kind, accumulator = warpgroup.MmaF16BF16Op, Float32
        else:
            types.insert(0, ptx.ELEMENT_TYPES[left.dtype])
            is_integer = DTYPES[left.dtype].is_integer
            kind, accumulator = (
                (warpgroup.MmaI8Op, Int32) if is_integer else (warpgroup.MmaF8Op, Float32)
            )
        majors = [OperandMajorMode.K if o.is_k_major else OperandMajorMode.MN for o in operands]
        shape = (WGMMA_ROWS, width, right.mma_k)
        self._op = kind(*types, accumulator, shape, source, *majors)

    @property
    def _mma(self) -> cute.TiledMma:
        """A new one, since setting a field ties it to the loop or branch that does so."""
        return cute.make_tiled_mma(self._op)

    def rows(self, first: Value, count: int, apart: int = WGMMA_ROWS) -> cute.Tensor:
        """In strips of 64, whose starts lie so far apart."""
        starts = range(0, count // WGMMA_ROWS * apart, apart)
        view = _view(self._operands[0], self._tiles[0], first, WGMMA_ROWS, starts, self._stages)
        return self._mma.make_fragment_A(view)

    def rows_in(self, fragments: Registers, count: int) -> cute.Tensor:
        """The words go through the instructions along M, and then through K."""
        right, along_m = self._operands[1], count // WGMMA_ROWS
        depth = len(fragments) // (FRAGMENT_WORDS * along_m) * right.mma_k
        pointer = cute.recast_ptr(fragments.tensor.iterator, dtype=ptx.ELEMENT_TYPES[right.dtype])
        layout = cute.make_layout(self._mma.partition_shape_A((count, depth)))
        return cute.make_tensor(pointer, layout)

    def columns(self, first: int) -> cute.Tensor:
        view = _view(self._operands[1], self._tiles[1], first, self._width, range(1), self._stages)
        return self._mma.make_fragment_B(view)

    def issue(
        self,
        accumulator: Registers,
        rows: cute.Tensor,
        columns: cute.Tensor,
        accumulate: bool,
        k_slices: range | None = None,
    ) -> None:
        """Rows in registers hold only the `k_slices`; those in shared memory hold all."""
        mma, present = self._mma, cute.size(rows, mode=[2])
        shape = (cute.size(rows, mode=[1]) * WGMMA_ROWS, self._width)
        total = cute.make_tensor(
            accumulator.tensor.iterator, cute.make_layout(mma.partition_shape_C(shape))
        )
        warpgroup.fence()
        for index, k in enumerate(k_slices or range(present)):
            mma.set(warpgroup.Field.ACCUMULATE, accumulate or index > 0)
            cute.gemm(mma, total, rows[None, None, k % present], columns[None, None, k], total)
        warpgroup.commit_group()
