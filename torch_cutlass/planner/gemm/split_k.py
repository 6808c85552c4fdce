"""A product as the sum of the products of chunks of K, in a workspace of bounded size."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ...catalog.dtypes import DType
from ..gpus import MIB
from ..matrices import BATCH, COLUMNS, ROWS, Matrix, ceil_div, padded_length, round_up, spans
from ..tracing import least, most
from .launches import Finish, Gemm, Ports, Window
from .matmul import Matmul, Matrices

MAX_SPLIT_BYTES = 64 * MIB
# Pieces of the result are cut at multiples of this, where tiles end.
PIECE_STEP = 256
# Smaller pieces still start aligned in any type.
LEAST_SIDE = 32


def piece_shape(matmul: Matmul, count: int, dtype: DType) -> tuple[int, int, int]:
    """As much of the result as has room for `count` terms of each product."""
    batch, m, n = matmul.shape
    room = (MAX_SPLIT_BYTES - 1) // (count * (len(matmul.operands) - 1) * dtype.bytes)
    # A launch's width sets its own split of K, so under batch_invariant M must not choose it.
    least_rows = PIECE_STEP if matmul.is_batch_invariant else least(m, PIECE_STEP)
    fits = least_rows * padded_length(n, dtype) <= room
    columns = n if fits else _piece(n, room // least_rows)
    padded = padded_length(columns, dtype)
    rows = m if m * padded <= room else _piece(m, room // padded)
    return least(batch, most(1, room // (rows * padded))), rows, columns


def _piece(size: int, limit: int) -> int:
    """The size of each of the fewest even pieces that are no larger than `limit`."""
    step = PIECE_STEP if limit >= PIECE_STEP else LEAST_SIDE
    pieces = ceil_div(size, most(step, limit - limit % step))
    return least(size, round_up(ceil_div(size, pieces), step))


def side_by_side(whole: Gemm, chunk: int, rooms: dict[str, Matrix]) -> Iterator[Gemm | Finish]:
    """Each chunk gives one term, and a finish adds them and does the rest of the epilogue.

    `rooms` has the terms of one piece for `b` and `b_up`, in the order of K.
    """
    count = ceil_div(whole.operands["a"].shape[COLUMNS], chunk)
    slots, *sides = rooms["b"].shape
    alpha = tuple(name for name in whole.ports.scalars if name == "alpha")
    beta = tuple(name for name in whole.ports.scalars if name == "beta")
    for window in product(*map(spans, whole.ports.shape, (slots // count, *sides))):
        piece, products = whole.within(window), {}
        batch = window[BATCH][1]
        for weight, room in rooms.items():
            terms = _corner(room, window)
            for operands, out in _chunks(piece.operands["a"], piece.operands[weight], terms, chunk):
                yield Gemm(operands, Ports({}, {"out": out}, scalars=alpha), spills=whole.spills)
            products["product" + weight.removeprefix("b")] = terms.window(BATCH, 0, batch)
        stride = batch * rooms["b"].strides[BATCH]
        yield Finish(replace(piece.ports, scalars=beta), products, count, stride)


def in_turn(whole: Gemm, chunk: int) -> Iterator[Gemm]:
    """Each chunk's launch adds to what the last one wrote, so there is no workspace."""
    a, b, first = whole.operands["a"], whole.operands["b"], whole.ports
    alpha = tuple(name for name in first.scalars if name == "alpha")
    later = replace(first, inputs={"c": first.outputs["out"]}, scalars=alpha)
    for index in range(ceil_div(a.shape[COLUMNS], chunk)):
        operands = along_k(a, b, index * chunk, chunk)
        yield replace(whole, operands=operands, ports=later if index else first)


def _corner(room: Matrix, window: Window) -> Matrix:
    return room.window(ROWS, 0, window[ROWS][1]).window(COLUMNS, 0, window[COLUMNS][1])


def along_k(a: Matrix, b: Matrix, start: int, chunk: int) -> Matrices:
    span = start, least(chunk, a.shape[COLUMNS] - start)
    return {"a": a.window(COLUMNS, *span), "b": b.window(ROWS, *span)}


def _chunks(a: Matrix, b: Matrix, terms: Matrix, chunk: int) -> Iterator[tuple[Matrices, Matrix]]:
    """A launch takes the whole chunks of one matrix, or else one chunk of every matrix."""
    batch, _, k = a.shape
    batched = k // chunk if batch == 1 or batch < k // chunk else 0
    for index in range(batch if batched else 0):
        left, right, out = (x.window(BATCH, index, 1) for x in (a, b, terms))
        operands = {"a": left.chunked(COLUMNS, chunk), "b": right.chunked(ROWS, chunk)}
        yield operands, out.with_axis(BATCH, batched, batch * terms.strides[BATCH])
    for index in (batched + each for each in range(ceil_div(k, chunk) - batched)):
        yield along_k(a, b, index * chunk, chunk), terms.window(BATCH, index * batch, batch)
