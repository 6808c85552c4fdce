"""The epilogue for four neighbouring columns that one thread holds. It takes any strides.

Its arithmetic is that of epilogue.py, step for step, so that both give the same bits.
"""

from collections.abc import Sequence

from cutlass import Float32, Int32, Int64

from ...catalog.operations import OPERATIONS
from ...catalog.spec import KernelSpec
from .. import ptx
from ..arguments import Record, address_of, is_present, is_wide
from ..control_flow import Registers, Value, branches, when
from ..tma import Coordinates
from .activations import evaluate
from .staged import INPUTS, OUTPUTS

QUAD = 4


def finish_quad(
    spec: KernelSpec, args: Record, at: Coordinates, products: Sequence[Sequence[Value]]
) -> None:
    if not OPERATIONS[spec.op].is_linear:
        _finish(spec.dense_op, spec.dtype_out, args, at, products)
        return
    fields, values = args.epilogue, Registers(Float32, QUAD)
    values.write(products[0])
    with when(is_present(fields.bias) | (fields.alpha != 1)):
        biases = _load(spec.dtype_out, args, fields.bias, (at[0], 0, at[2] if spec.ragged else 0))
        values.write(
            [ptx.fma(x, fields.alpha, b) for x, b in zip(values.read(), biases, strict=True)]
        )
    if "c" in INPUTS[spec.dense_op]:
        with when(is_present(fields.c)):
            pairs = zip(values.read(), _load(spec.dtype_out, args, fields.c, at), strict=True)
            values.write([ptx.fma(c, fields.beta, x) for x, c in pairs])
    for arm, dtype in zip(branches(is_wide(fields.out)), ("f32", spec.dtype_out), strict=True):
        with arm:
            _finish(spec.dense_op, dtype, args, at, [values.read()])


def _finish(
    op: str, dtype: str, args: Record, at: Coordinates, products: Sequence[Sequence[Value]]
) -> None:
    fields, rounded = args.epilogue, [ptx.pack(dtype, product) for product in products]
    for name, words in zip(OUTPUTS[op][1:], rounded, strict=False):
        with when(is_present(getattr(fields, name))):
            _store(args, getattr(fields, name), at, words)
    _store(args, fields.out, at, *evaluate(op, fields.activation, dtype, rounded))


def _elements(
    args: Record, matrix: Record, at: Coordinates, bits: int
) -> list[tuple[Value, Value]]:
    """The address of each, and whether it exists."""
    column, row, batch = at
    first, step = address_of(matrix, batch, row, column), matrix.column_stride * (bits // 8)
    return [(first + index * step, column + index < Int32(args.n)) for index in range(QUAD)]


def _load(dtype: str, args: Record, matrix: Record, at: Coordinates) -> list[Value]:
    """Zeros if the matrix is absent."""
    words = Registers(Int32, QUAD)
    for arm, bits in zip(branches(is_wide(matrix)), (32, 16), strict=True):
        with arm:
            words.write(
                [
                    ptx.load("global", address, bits, only_if=exists & is_present(matrix))
                    for address, exists in _elements(args, matrix, at, bits)
                ]
            )
    return [ptx.widen(dtype, word, is_wide(matrix)) for word in words.read()]


def _store(args: Record, matrix: Record, at: Coordinates, words: Sequence[Value]) -> None:
    bits = 32 * len(words) // QUAD
    elements = _elements(args, matrix, at, bits)
    first, (_, is_whole) = elements[0][0], elements[-1]
    is_aligned = (Int32(first) & (4 * len(words) - 1)) == 0
    at_once, singly = branches(is_whole & is_aligned & (matrix.column_stride == Int64(1)))
    with at_once:
        ptx.store_vector("global", first, words)
    with singly:
        units = words if bits == 32 else [half for word in words for half in (word, word >> 16)]
        for (address, exists), unit in zip(elements, units, strict=True):
            ptx.store("global", address, unit, bits, only_if=exists)
