"""The blocks of a matrix that `quantize` can give one scale, and the shapes of its results."""

from ...catalog.dtypes import DTYPES
from ...catalog.microscaling import ATOM_BYTES, FORMATS, Format
from ...catalog.quantized import SCALE_BLOCK

# A block's size along an axis that it spans.
WHOLE = -1
BLOCKS = (
    (WHOLE, WHOLE),
    (1, WHOLE),
    (WHOLE, 1),
    (1, SCALE_BLOCK),
    (SCALE_BLOCK, 1),
    (SCALE_BLOCK, SCALE_BLOCK),
)
# The one block whose scales are column-major, as GEMM kernels read them best.
ROW_BLOCK = (1, SCALE_BLOCK)
# Those of MX and NVFP4, whose scales lie in atoms.
MICROSCALED_BLOCKS = tuple(dict.fromkeys((1, each.block) for each in FORMATS))


def scale_shape(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    """Sizes may be symbolic."""
    sizes = zip(shape, block, strict=True)
    return tuple(1 if extent == WHOLE else (size + extent - 1) // extent for size, extent in sizes)


def microscaled_shapes(
    shape: tuple[int, ...], recipe: Format
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the values, where FP4 counts bytes, and of the scales. May be symbolic."""
    m, n = shape
    down, along = recipe.atoms(m, n)
    is_packed = DTYPES[recipe.elements[0]].bits == 4
    return (m, (n + 1) // 2 if is_packed else n), (down * along * ATOM_BYTES,)
