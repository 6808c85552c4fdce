"""Where the padding of MX and NVFP4 scales lies past K."""

from ...catalog.microscaling import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, format_of
from ..matrices import Matrix, ceil_div, merged
from .matmul import Matmul


def padding_windows(matmul: Matmul) -> dict[str, tuple[Matrix, Matrix]]:
    """In a contiguous copy of each operand's scales: every row's last scale, and those after it.

    The first may overwrite the second, since a NaN there spoils its row in any case.
    """
    scales = matmul.problem.scales
    recipe = scales and format_of(matmul.dtype.name, scales.scale_type)
    if not (recipe and matmul.scaling):
        return {}
    k = matmul.k * (2 if matmul.dtype.name.endswith("x2") else 1)
    if not (used := ceil_div(k, recipe.block) % ATOM_BLOCKS):
        return {}
    windows = {}
    for role, rows in zip(("scale_a", "scale_b"), matmul.shape[1:], strict=True):
        down, along = recipe.atoms(rows, k)
        dtype, start = matmul.scaling.matrices[role].dtype, (along - 1) * ATOM_BYTES + used
        outer = merged([(down, along * ATOM_BYTES)]), ((ATOM_ROWS, ATOM_BLOCKS),)
        last, padding = ((*outer, merged([(ATOM_BLOCKS - used, step)])) for step in (0, 1))
        windows[role] = Matrix(role, dtype, last, start - 1), Matrix(role, dtype, padding, start)
    return windows
