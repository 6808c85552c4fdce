"""A matmul without its sizes: all else that the ranking of kernels may depend on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from operator import index
from typing import NamedTuple

from ...catalog.dtypes import DType
from ...catalog.epilogues.graph import PAIRS, ROW
from ...catalog.quantized import PACKED_BLOCK_BYTES, packed_block_k
from ..grouping import Grouping
from ..ladders import BLOCKED_DEPTHS, COARSE, DEPTHS, EXACT, FEATURES, TOKENS
from ..matrices import BATCH, COLUMNS, ROWS, Matrix, Need, ceil_div, merged, round_up
from ..problem import Problem, Scales
from ..tracing import Extent, Ladder
from ..views import TMA_ALIGNMENT_BYTES, View
from .matmul import Matmul, Matrices
from .scaling import Scaling

# Positions among a matmul's extents, after the batch.
M, N, K = 1, 2, 3
# A class does not know how much of K its extension has. It is priced as a usual LoRA's.
EXTENSION_DEPTH = 16


class Layout(NamedTuple):
    """A matrix without its sizes."""

    role: str
    dtype: DType
    # None if neither rows nor columns are contiguous.
    major: str | None
    alignment_bytes: int
    # For each mode, whether it is broadcast or has size 1.
    repeats: tuple[bool, ...]
    has_batch: bool

    @classmethod
    def of(cls, role: str, matrix: Matrix, alignments: Sequence[int]) -> "Layout":
        """With the first of `alignments` that it has."""
        needs = (Need(major, each, rows_may_repeat=True) for each in alignments for major in "rc")
        need = next((each for each in needs if each.accepts(matrix)), Need())
        repeats = tuple(matrix.repeats(mode) for mode in (BATCH, ROWS, COLUMNS))
        has_batch = bool(matrix.modes[BATCH])
        return cls(role, matrix.dtype, need.major, need.alignment_bytes, repeats, has_batch)

    def matrix(self, batch: int, rows: int, columns: int) -> Matrix:
        step = 1 if self.major else 2
        inner = rows if self.major == "c" else columns
        leading = round_up(step * inner, self.dtype.tma_alignment)
        strides = (step, leading) if self.major == "c" else (leading, step)
        batch_stride = leading * (rows + columns - inner)
        sizes = (batch if self.has_batch else 1, rows, columns)
        axes = zip(sizes, (batch_stride, *strides), self.repeats, strict=True)
        modes = tuple(merged([(size, 0 if repeats else stride)]) for size, stride, repeats in axes)
        misalignment = max(self.alignment_bytes, self.dtype.bytes) % TMA_ALIGNMENT_BYTES
        return Matrix(self.role, self.dtype, modes, misalignment=misalignment)


@dataclass(frozen=True)
class MatmulClass:
    # Its views have no axes.
    problem: Problem
    operands: tuple[Layout, ...]
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    reductions: tuple[Layout, ...]
    scales: tuple[Layout, ...]
    # Of the scales, along K and N.
    blocks: tuple[int, int] | None
    ragged: str | None
    # A grouped product's `offs`, and its index if it has one.
    routing: tuple[Layout, ...]
    is_batch_invariant: bool
    extension: tuple[Layout, ...] = ()

    @classmethod
    def of(cls, matmul: Matmul, alignments: Iterable[int]) -> "MatmulClass":
        """`alignments` are those in bytes that some kernel asks of its operands."""
        wanted = sorted({1, TMA_ALIGNMENT_BYTES, *alignments}, reverse=True)

        def layouts(matrices: Matrices) -> tuple[Layout, ...]:
            return tuple(Layout.of(role, matrix, wanted) for role, matrix in matrices.items())

        def small(matrices: Matrices) -> tuple[Layout, ...]:
            """A copy of these costs too little for their alignment to tell classes apart."""
            found = (Layout.of(role, matrix, (1,)) for role, matrix in matrices.items())
            return tuple(each._replace(alignment_bytes=TMA_ALIGNMENT_BYTES) for each in found)

        scaling, grouping = matmul.scaling, matmul.grouping
        routing = {"offs": grouping.offs, "index": grouping.index} if grouping else {}
        return cls(
            _without_sizes(matmul.problem),
            operands=layouts(matmul.operands),
            inputs=layouts(matmul.inputs),
            outputs=layouts(matmul.outputs),
            reductions=small(matmul.reductions),
            scales=small(scaling.matrices if scaling else {}),
            blocks=(index(scaling.block_k), scaling.block_n) if scaling else None,
            ragged=grouping.ragged if grouping else None,
            routing=small({role: matrix for role, matrix in routing.items() if matrix}),
            is_batch_invariant=matmul.is_batch_invariant,
            extension=layouts(matmul.extension),
        )

    def extents(self, matmul: Matmul) -> tuple[list[Extent], int | None]:
        """The batch or the groups, M, N and K, and which of them is likely to count tokens."""
        (batch, m, n), (a, b, *_) = matmul.shape, self.operands
        ladders: tuple[Ladder, ...]
        ladders, tokens = (COARSE, TOKENS, FEATURES, FEATURES), M
        if self.ragged == "k" or (a.major, b.major, a.repeats[ROWS]) == ("c", "r", False):
            depths = BLOCKED_DEPTHS if self.ragged and self.blocks else DEPTHS
            ladders, tokens = (COARSE, FEATURES, FEATURES, depths), K  # A weight's gradient.
        if matmul.grouping:
            batch, ladders = matmul.grouping.count, (EXACT, *ladders[M:])
        is_batched = a.has_batch and not self.ragged
        ladders = 4 * (COARSE,) if is_batched else ladders
        extents = map(Extent, (batch, m, n, matmul.k), ladders, _axes(matmul))
        return list(extents), None if is_batched else tokens

    def instance(self, batch: int, m: int, n: int, k: int) -> Matmul:
        problem, ports = self.problem, self.problem.epilogue.ports
        further = min(EXTENSION_DEPTH, k // 2) if self.extension else 0
        k -= further
        b_shape, depth, width = (k, n), k, n
        if problem.is_mixed:
            depth, width = (n, k) if problem.operation == "mixed_grad" else (k, n)
            packed = ceil_div(depth, packed_block_k(problem.b_dtype.name)) * PACKED_BLOCK_BYTES
            b_shape = (k, packed) if problem.operation == "mixed_grad" else (packed, n)

        def of_ports(layouts: Sequence[Layout]) -> Matrices:
            widths = (ceil_div(n, 2) if ports[x.role].kind == PAIRS else n for x in layouts)
            return {
                x.role: x.matrix(batch, m, size) for x, size in zip(layouts, widths, strict=True)
            }

        scaling = grouping = None
        if self.blocks:
            depth, width = map(ceil_div, (depth, width), self.blocks)
            shapes = {x: (m, depth) if x.role == "scale_a" else (depth, width) for x in self.scales}
            matrices = {x.role: x.matrix(batch, *shape) for x, shape in shapes.items()}
            scaling = Scaling(matrices, *self.blocks)
        if self.ragged:
            offs, *indices = map(Layout.matrix, self.routing, (1, 1), (1, 1), (batch, m))
            grouping = Grouping(self.ragged, batch, offs, indices[0] if indices else None)
        lengths = {x: n if ports[x.role].kind == ROW else batch * m for x in self.reductions}
        return Matmul(
            problem,
            {
                x.role: x.matrix(batch, *((m, k) if x.role == "a" else b_shape))
                for x in self.operands
            },
            of_ports(self.inputs),
            of_ports(self.outputs),
            results=(),
            reductions={x.role: x.matrix(1, 1, length) for x, length in lengths.items()},
            scaling=scaling,
            is_batch_invariant=self.is_batch_invariant,
            grouping=grouping,
            extension={
                x.role: x.matrix(batch, *((m, further) if x.role == "a" else (further, n)))
                for x in self.extension
            },
        )


def _without_sizes(problem: Problem) -> Problem:
    a, b = (View("", view.dtype, (), ()) for view in (problem.a, problem.b))
    scales = problem.scales and Scales(None, b)
    problem = replace(problem, a=a, b=b, b_up=None, inputs={}, out=None, extension=None)
    return replace(problem, scales=scales, weight_k=None, groups=None, limit=None)


def _axes(matmul: Matmul) -> tuple[int | None, ...]:
    """For each extent, the size of the argument's axis that sets it."""
    problem, groups = matmul.problem, matmul.problem.groups
    *leading, m, k = 1, *problem.a.shape
    n = None if problem.is_mixed or len(problem.b.shape) < 2 else problem.b.shape[-1]
    if groups and groups.index:
        (m,) = groups.index.shape
    is_swapped = matmul.operands["a"].buffer != problem.a.buffer
    batch = leading[1] if len(leading) > 1 and not groups else None
    return (batch, n, m, k) if is_swapped else (batch, m, n, k)
