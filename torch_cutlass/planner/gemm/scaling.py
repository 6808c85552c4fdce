"""The scales of a quantized matmul, as matrices that have an element for every block."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...catalog.quantized import SCALE_BLOCK
from ..matrices import COLUMNS, ROWS, Matrix, as_matrix, ceil_div
from ..problem import Scales

# The field of TcScales that takes each role.
SCALE_FIELDS = {"scale_a": "a", "scale_b": "b", "zeros": "zeros"}
# The role, and the field of TcGemmArgs, of NVFP4's one factor.
GLOBAL_SCALE = "global_scale"

# A start and a size.
Span = tuple[int, int]


@dataclass(frozen=True)
class Scaling:
    """`scale_a` is M x blocks of K, and the others are blocks of K x blocks of N.

    MX and NVFP4 scales are one row each, which cannot be cut.
    """

    matrices: Mapping[str, Matrix]
    block_k: int
    block_n: int

    @classmethod
    def of(cls, scales: Scales, m: int, n: int, k: int, groups: int = 1) -> "Scaling":
        if scales.scale_type and scales.block_k:
            given = {"scale_a": scales.a, "scale_b": scales.b, GLOBAL_SCALE: scales.global_scale}
            rows = {role: as_matrix(x, (), (), x.shape) for role, x in given.items() if x}
            return cls(rows, scales.block_k, 1)
        # One block for all of K is many with a stride of 0, which is how kernels take it.
        block_k = scales.block_k if scales.block_k and scales.varies_along_k else SCALE_BLOCK
        depth, width = ceil_div(k, block_k), ceil_div(n, scales.block_n)
        views = {
            "scale_a": (scales.a, groups if scales.a and len(scales.a.shape) > 2 else 1, m, depth),
            "scale_b": (scales.b, groups, depth, width),
            "zeros": (scales.zeros, groups, depth, width),
        }
        matrices = {
            role: as_matrix(view, (batch,), (rows,), (columns,))
            for role, (view, batch, rows, columns) in views.items()
            if view
        }
        return cls(matrices, block_k, scales.block_n)

    def within(self, rows: Span, columns: Span, depth: Span) -> "Scaling":
        """For a part of M, N and K that starts at the edge of a block."""
        columns, depth = blocks_of(columns, self.block_n), blocks_of(depth, self.block_k)
        parts = {}
        for role, matrix in self.matrices.items():
            down, across = (rows, depth) if role == "scale_a" else (depth, columns)
            parts[role] = matrix.window(ROWS, *down).window(COLUMNS, *across)
        return replace(self, matrices=parts)


def blocks_of(span: Span, block: int) -> Span:
    start, size = span
    return start // block, ceil_div(size, block)
