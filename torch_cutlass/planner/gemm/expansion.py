"""A packed weight for kernels that do not read its format: most multiply by expanded slices."""

from collections.abc import Iterator
from dataclasses import replace

from ...catalog.dtypes import DType
from ...catalog.quantized import PACKED_BLOCK_BYTES, SCALE_BLOCK, packed_block_k
from ..gpus import MIB
from ..matrices import COLUMNS, ROWS, Matrix, ceil_div, merged, round_up, spans
from .launches import Expand, Gemm
from .matmul import Matmul
from .scaling import Scaling, blocks_of

# Up to this many rows, reading the weight takes most of the time, and memory is what a user saves.
FEW_ROWS = 256
# Past this many, a weight stays packed only for a swapped kernel.
MOST_PACKED_ROWS = 1536
MAX_SLICE_BYTES = 256 * MIB
# For few rows a weight goes in at least this many slices, unless it is tiny.
LEAST_SLICES = 4
TINY_BYTES = MIB
# Slices of a multiple of this width end where tiles do.
WIDEST_TILE = 256


def in_packed_order(a: Matrix, weight: DType) -> Matrix:
    """`a`, whose K fills whole blocks, with its columns in the order of the weight's memory."""
    block, per_half = packed_block_k(weight.name), 16 // weight.bits
    # Blocks, their lanes, a lane's words, a word's halves, and the values in a half.
    axes = ((a.shape[COLUMNS] // block, block), (4, 2), (4, 8 * per_half), (2, 1), (per_half, 8))
    columns = merged((size, step * a.strides[COLUMNS]) for size, step in axes)
    return replace(a, modes=(*a.modes[:COLUMNS], columns))


def expanded_major(operation: str) -> str:
    """The layout letter of an expanded slice as `b`: it runs along the weight's K."""
    return "r" if operation == "mixed_grad" else "c"


def slice_columns(matmul: Matmul) -> int:
    _, m, n = matmul.shape
    column_bytes = matmul.k * matmul.dtype.bytes
    most = MAX_SLICE_BYTES // column_bytes
    # A slice's width sets its split of K, so under batch_invariant M must not choose it.
    if (m <= FEW_ROWS or matmul.is_batch_invariant) and n * column_bytes > TINY_BYTES:
        most = min(most, n // LEAST_SLICES)
    if most >= n:
        return n
    # Backward, a slice holds whole packed blocks and groups. Forward, it keeps the result aligned.
    step = SCALE_BLOCK if matmul.problem.operation == "mixed_grad" else matmul.dtype.tma_alignment
    if most >= 4 * WIDEST_TILE:
        step = WIDEST_TILE
    slices = ceil_div(n, max(step, most - most % step))
    return min(n, round_up(ceil_div(n, slices), step))


def sliced(
    matmul: Matmul, gemm: Gemm, scaling: Scaling, room: Matrix
) -> Iterator[tuple[Expand, Gemm]]:
    """`gemm`, whose `b` is packed, in slices of the result's columns that each fit in `room`."""
    _, m, n = matmul.shape
    packed, width = gemm.operands["b"], room.shape[COLUMNS]
    rows, depth = (0, m), (0, matmul.k)
    for columns in spans(n, width):
        b = room.window(COLUMNS, 0, columns[1])
        if matmul.problem.operation == "mixed_grad":
            blocks = blocks_of(columns, packed_block_k(matmul.problem.b_dtype.name))
            weight = packed.transposed().window(ROWS, *(PACKED_BLOCK_BYTES * x for x in blocks))
            expand = Expand(weight, scaling.within(rows, depth, columns), b.transposed())
        else:
            weight = packed.window(COLUMNS, *columns)
            expand = Expand(weight, scaling.within(rows, columns, depth), b)
        epilogue = gemm.ports.within(((0, 1), rows, columns))
        yield expand, replace(gemm, operands={**gemm.operands, "b": b}, ports=epilogue)
