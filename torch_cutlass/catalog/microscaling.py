"""The MX and NVFP4 formats, whose scales the tensor cores apply, and the layout of those scales."""

from dataclasses import dataclass

from .dtypes import FP8_TYPES

# No earlier GPU can multiply them.
FIRST_ARCH = 100
# The scales of an operand lie in atoms: first along K, then along its rows. Within an atom, the
# scale of row r and block j is byte (r % 32) * 16 + (r // 32) * 4 + j.
ATOM_ROWS = 128
ATOM_BLOCKS = 4
ATOM_BYTES = ATOM_ROWS * ATOM_BLOCKS


@dataclass(frozen=True)
class Format:
    name: str
    elements: tuple[str, ...]
    scale_type: str
    # Elements along K that share a scale.
    block: int

    def atoms(self, rows: int, k: int) -> tuple[int, int]:
        """Along the rows and along K, which counts elements. Sizes may be symbolic."""
        depth = ATOM_BLOCKS * self.block
        return (rows + ATOM_ROWS - 1) // ATOM_ROWS, (k + depth - 1) // depth


FORMATS = (
    Format("MXFP8", FP8_TYPES, "e8m0", 32),
    Format("MXFP4", ("e2m1",), "e8m0", 32),
    Format("NVFP4", ("e2m1",), "e4m3", 16),
)


def format_of(element: str, scale_type: str | None) -> Format | None:
    """`element` may also name the type of a tensor of FP4 pairs."""
    element = element.removesuffix("x2")
    return next((f for f in FORMATS if element in f.elements and scale_type == f.scale_type), None)
