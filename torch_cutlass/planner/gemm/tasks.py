"""A problem in the kernels' terms: one batch of M x N x K products."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from ...catalog.dtypes import DTYPES, DType
from ..grouping import Grouping
from ..matrices import BATCH, COLUMNS, ROWS, Matrix, Need, grouped
from ..plan import Buffer
from ..problem import Groups, Options, Problem, Scales
from ..views import View, common_batch, packed_strides
from .scaling import Scaling

# Matrices go by the name of their field in TcGemmArgs or TcEpilogue.
Matrices = Mapping[str, Matrix]

# The workspace that stands for both operands, and their scales, where only a bias is left.
ZEROS = "zeros_"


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
    # If set, the matrices that its axis runs through are one each, and the others one a group.
    grouping: Grouping | None = None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Batch, M and N."""
        return self.outputs["out"].shape

    @cached_property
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
        return all(all(x.shape) for x in (*self.operands.values(), self.outputs["out"]))


def normalise(problem: Problem, options: Options) -> Task:
    scales = problem.scales
    if problem.groups:
        return _in_groups(problem, problem.groups)
    task = _quantized(problem, scales) if scales else _fold(_batch_of_matrices(problem))
    # Swapping the operands would change the order of a row's arithmetic.
    return replace(task, is_batch_invariant=True) if options.batch_invariant else _orient(task)


def _batch_of_matrices(problem: Problem) -> Task:
    a, b = problem.a, problem.b
    batch = common_batch(a, b)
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
    results = tuple(map(Buffer.of, fresh))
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
        results=(Buffer.of(out),),
        sums=None,
        scaling=Scaling.of(scales, prod(rows), n, k),
    )


def _in_groups(problem: Problem, groups: Groups) -> Task:
    a, b, (count,) = problem.a, problem.b, groups.offs.shape
    m, n = (groups.index.shape[0] if groups.index else a.shape[-2]), b.shape[-1]
    shape = (count, m, n) if groups.ragged == "k" else (m, n)
    written, results = _fresh_outputs(problem, shape)
    saved = {"pre": problem.pre, "pre_up": problem.pre_up}
    operands = {"a": a, "b": b, "b_up": problem.b_up}
    if groups.ragged == "n":
        operands = {"a": b, "b": a}

    def matrices(views: Mapping[str, View | None]) -> dict[str, Matrix]:
        given = {role: view for role, view in views.items() if view}
        if groups.ragged == "n":
            given = {role: view.transposed() for role, view in given.items()}
        return {r: grouped(v, v.shape[:-2], v.shape[-2:-1], v.shape[-1:]) for r, v in given.items()}

    inputs = matrices(saved)
    if bias := problem.bias:
        inputs["bias"] = grouped(bias, (count,), (), (n,)).with_axis(ROWS, m, 0)
    offs = grouped(groups.offs, (), (), (count,))
    index = grouped(groups.index, (), (), (m,)) if groups.index else None
    scales = problem.scales
    scaling = Scaling.of(scales, a.shape[0], n, a.shape[1], count) if scales else None
    grouping = Grouping("k" if groups.ragged == "k" else "m", count, offs, index)
    outputs = matrices(written)
    task = Task(
        problem, matrices(operands), inputs, outputs, results, None, scaling, grouping=grouping
    )
    is_bias_alone = bias and groups.ragged == "m" and count and m and n and not task.multiplies
    return _with_zero_operands(task, grouping) if is_bias_alone else task


def _with_zero_operands(task: Task, grouping: Grouping) -> Task:
    """Only a grouped kernel knows which bias a row takes, so it gets one step of K to multiply."""
    _, m, n = task.shape

    def zero(dtype: DType) -> View:
        return View(ZEROS, dtype, (1, 1), (0, 0))

    operands = {
        "a": grouped(zero(task.dtype), (), (m,), ()),
        "b": grouped(zero(task.problem.b.dtype), (grouping.count,), (), (n,)),
    }
    scales = Scales(zero(DTYPES["f32"]), zero(DTYPES["f32"]))
    scaling = task.scaling and Scaling.of(scales, m, n, 1, grouping.count)
    return replace(task, operands=operands, scaling=scaling, grouping=replace(grouping, index=None))


def _fresh_outputs(
    problem: Problem, shape: tuple[int, ...]
) -> tuple[dict[str, View], tuple[Buffer, ...]]:
    """Each output, and the results that hold them."""
    roles, dtype, n = _output_roles(problem), problem.out_dtype, shape[-1]
    if problem.joins_results:
        joined = (*shape[:-1], len(roles) * n)
        whole = Buffer("result_out", dtype, joined, packed_strides(joined))
        parts = {
            r: View(whole.name, dtype, shape, whole.strides, i * n) for i, r in enumerate(roles)
        }
        return parts, (whole,)
    views = {role: View(f"result_{role}", dtype, shape, packed_strides(shape)) for role in roles}
    return views, tuple(map(Buffer.of, views.values()))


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
