"""A problem in the kernels' terms: one batch of M x N x K products."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import prod

from ..catalog.dtypes import DType
from .matrices import BATCH, COLUMNS, Matrix, Need, grouped
from .plan import Buffer
from .problem import Options, Problem, Scales
from .scaling import Scaling
from .views import View, packed_strides

# Matrices go by the name of their field in TcGemmArgs or TcEpilogue.
Matrices = Mapping[str, Matrix]


@dataclass(frozen=True)
class Task:
    problem: Problem
    operands: Matrices
    # What the epilogue reads and writes. All have the shape of `out`.
    inputs: Matrices
    outputs: Matrices
    results: tuple[Buffer, ...]
    # The one row that takes the sum of all rows of `out`.
    sums: Matrix | None
    scaling: Scaling | None = None
    is_batch_invariant: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Batch, M and N."""
        return self.outputs["out"].shape

    @property
    def k(self) -> int:
        return self.operands["a"].shape[COLUMNS]

    @property
    def dtype(self) -> DType:
        return self.problem.a.dtype

    @property
    def operation(self) -> str:
        """Of the epilogue. A quantized product ends as a plain one does."""
        return "gemm" if self.scaling else self.problem.operation

    @property
    def multiplies(self) -> bool:
        return all(self.shape) and self.k > 0


def normalise(problem: Problem, options: Options) -> Task:
    scales = problem.scales
    task = _quantized(problem, scales) if scales else _fold(_batch_of_matrices(problem))
    # Swapping the operands would change the order of a row's arithmetic.
    return replace(task, is_batch_invariant=True) if options.batch_invariant else _orient(task)


def _batch_of_matrices(problem: Problem) -> Task:
    a, b = problem.a, problem.b
    pairs = zip_longest(reversed(a.shape[:-2]), reversed(b.shape[:-2]), fillvalue=1)
    batch = tuple(of_b if of_a == 1 else of_a for of_a, of_b in pairs)[::-1]
    # A vector has no axis for M, or for N.
    rows, depth = a.shape[-2:-1], a.shape[-1:]
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    shape = (*batch, *rows, *columns)

    def matrices(views: Mapping[str, View | None], *groups: Sequence[int]) -> dict[str, Matrix]:
        return {role: grouped(view, batch, *groups) for role, view in views.items() if view}

    operands = matrices({"a": a}, rows, depth)
    operands |= matrices({"b": b, "b_up": problem.b_up}, depth, columns)
    saved = {"c": problem.c, "pre": problem.pre, "pre_up": problem.pre_up}
    inputs = matrices(saved, rows, columns) | matrices(
        {"bias": problem.bias}, rows, columns or (1,)
    )

    def result(role: str, sizes: tuple[int, ...]) -> View:
        return View(f"result_{role}", problem.out_dtype, sizes, packed_strides(sizes))

    written = {role: result(role, shape) for role in _output_roles(problem)}
    fresh = [view for role, view in written.items() if role != "out" or problem.out is None]
    outputs = matrices({**written, "out": problem.out or written["out"]}, rows, columns)
    sums = None
    if problem.sums_rows:
        fresh.append(result("sums", columns or (1,)))
        sums = grouped(fresh[-1], (), (), fresh[-1].shape)
    results = tuple(Buffer(view.buffer, view.dtype, view.shape, view.strides) for view in fresh)
    return Task(problem, operands, inputs, outputs, results, sums)


def _quantized(problem: Problem, scales: Scales) -> Task:
    """One product, with all the leading axes of `a` as rows. A packed `b` is a matrix of bytes."""
    a, b = problem.a, problem.b
    rows, k = a.shape[:-1], a.shape[-1]
    if problem.is_mixed:
        n, weight = b.shape[0], grouped(b, (), b.shape[:1], b.shape[1:]).transposed()
    else:
        n, weight = b.shape[1], grouped(b, (), b.shape[:1], b.shape[1:])
    columns = n
    if problem.operation == "mixed_grad":
        columns = k = problem.weight_k or 0
        weight = weight.transposed()
    shape = (*rows, columns)
    out = View("result_out", problem.out_dtype, shape, packed_strides(shape))
    return Task(
        problem,
        operands={"a": grouped(a, (), rows, a.shape[-1:]), "b": weight},
        inputs={"bias": grouped(problem.bias, (), rows, (columns,))} if problem.bias else {},
        outputs={"out": grouped(out, (), rows, (columns,))},
        results=(Buffer(out.buffer, out.dtype, out.shape, out.strides),),
        sums=None,
        scaling=Scaling.of(scales, prod(rows), n, k),
    )


def _output_roles(problem: Problem) -> tuple[str, ...]:
    if problem.operation == "gate_grad":
        return "out", "out_up"
    if not problem.saves_pre:
        return ("out",)
    return ("out", "pre", "pre_up") if problem.b_up else ("out", "pre")


def _fold(task: Task) -> Task:
    """A batch that shares its weights is one taller product, which fills its tiles better."""
    a = task.operands["a"]
    weights = {role: matrix for role, matrix in task.operands.items() if role != "a"}
    if not a.groups[BATCH] or not all(matrix.repeats(BATCH) for matrix in weights.values()):
        return task
    # A matrix that is not regular is copied in either case.
    tall = (a, *task.inputs.values(), *task.outputs.values())
    if any(matrix.is_regular and not matrix.folded().is_regular for matrix in tall):
        return task
    return replace(
        task,
        operands={"a": a.folded()} | {role: m.window(BATCH, 0, 1) for role, m in weights.items()},
        inputs={role: matrix.folded() for role, matrix in task.inputs.items()},
        outputs={role: matrix.folded() for role, matrix in task.outputs.items()},
    )


def _orient(task: Task) -> Task:
    """Kernels write rows, so a column-major `out` gets the transposed product."""
    out = task.outputs["out"]
    is_plain = {*task.operands, *task.inputs, *task.outputs} <= {"a", "b", "c", "out"}
    if task.scaling or not is_plain or Need("r").accepts(out) or not Need("c").accepts(out):
        return task
    return replace(
        task,
        operands={"a": task.operands["b"].transposed(), "b": task.operands["a"].transposed()},
        inputs={role: matrix.transposed() for role, matrix in task.inputs.items()},
        outputs={"out": out.transposed()},
    )
