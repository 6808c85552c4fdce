"""A problem in canonical form: one batch of M x N x K products."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from ...catalog.dtypes import DTYPES, DType
from ...catalog.epilogues.definitions.linear import LINEAR
from ...catalog.epilogues.graph import COLUMN, MATRIX, PAIRS, ROW, Input, Output
from ..grouping import Grouping
from ..matrices import BATCH, COLUMNS, ROWS, Matrix, Need, as_matrix, matrix_of, rows_of
from ..plan import Buffer
from ..problem import Groups, Options, Problem, Scales
from ..views import View, common_batch
from .scaling import Scaling

# Operands go by the name of their field in TcGemmArgs, and the others by that of their port.
Matrices = Mapping[str, Matrix]

# The workspace that stands for both operands, and their scales, where only a bias is left.
ZEROS = "zeros_"


@dataclass(frozen=True)
class Matmul:
    problem: Problem
    operands: Matrices
    # What the epilogue reads and writes. All have the product's shape, or half its width for pairs.
    inputs: Matrices
    outputs: Matrices
    results: tuple[Buffer, ...]
    # The results of its reductions, each as one row.
    reductions: Matrices
    scaling: Scaling | None = None
    is_batch_invariant: bool = False
    # If set, a matrix with the ragged axis has a batch of 1, and the others a batch of the groups.
    grouping: Grouping | None = None
    # By the operands' names, what follows them along K.
    extension: Matrices = field(default_factory=dict)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Batch, M and N."""
        if out := self.outputs.get("out"):
            return out.shape
        return *self.operands["a"].shape[:COLUMNS], self.operands["b"].shape[COLUMNS]

    @cached_property
    def k(self) -> int:
        return depth_of(self.operands, self.extension)

    @property
    def dtype(self) -> DType:
        return self.problem.a.dtype

    @property
    def multiplies(self) -> bool:
        return all(self.shape) and all(all(x.shape) for x in self.operands.values())


def depth_of(operands: Matrices, extension: Matrices) -> int:
    k = operands["a"].shape[COLUMNS]
    return k + extension["a"].shape[COLUMNS] if extension else k


def canonicalize(problem: Problem, options: Options) -> Matmul:
    scales = problem.scales
    if problem.groups:
        return _in_groups(problem, problem.groups)
    matmul = _quantized(problem, scales) if scales else _fold(_batch_of_matrices(problem))
    # Swapping the operands would change the order of a row's arithmetic.
    return replace(matmul, is_batch_invariant=True) if options.batch_invariant else _orient(matmul)


def _batch_of_matrices(problem: Problem) -> Matmul:
    a, b = problem.a, problem.b
    batch = common_batch(a, b)
    # A vector has no axis for M, or for N.
    rows, depth = a.shape[-2:-1], a.shape[-1:]
    columns = b.shape[-1:] if len(b.shape) > 1 else ()

    def matrices(views: Mapping[str, View | None], *groups: Sequence[int]) -> dict[str, Matrix]:
        return {role: as_matrix(view, batch, *groups) for role, view in views.items() if view}

    operands = matrices({"a": a}, rows, depth)
    operands |= matrices({"b": b, "b_up": problem.b_up}, depth, columns)

    def matrix(port: Input | Output, view: View) -> Matrix:
        return as_matrix(view, batch, rows, width(port))

    def width(port: Input | Output) -> tuple[int, ...]:
        if port.kind == PAIRS:
            return (columns[0] // 2,)
        return (columns or (1,)) if port.kind == ROW else columns

    # Tuning keys list the matrices before the vectors.
    given = sorted(problem.epilogue.inputs, key=lambda port: port.kind in (ROW, COLUMN))
    inputs = {x.name: matrix(x, view) for x in given if (view := problem.inputs.get(x.name))}
    outputs, reductions, results = {}, {}, {}
    for port in problem.outputs:
        leading = () if port.kind == ROW else (*batch, *rows)
        sizes = leading if port.kind == COLUMN else (*leading, *width(port))
        if port.name == "out" and problem.out:
            view = problem.out
        else:
            view, result = _fresh_output(problem, port, sizes)
            results[result.name] = result
        if port.reduction:
            reductions[port.name] = as_matrix(view, (), (), sizes)
        else:
            outputs[port.name] = matrix(port, view)
    further = vars(problem.extension) if problem.extension else {}
    extension = {role: matrix_of(view) for role, view in further.items() if view}
    fields = problem, operands, inputs, outputs, tuple(results.values()), reductions
    return Matmul(*fields, extension=extension)


def _quantized(problem: Problem, scales: Scales) -> Matmul:
    """One product, with all the leading axes of `a` as rows. A packed `b` is a matrix of bytes."""
    a, b = problem.a, problem.b
    rows, k = a.shape[:-1], a.shape[-1]
    weight = rows_of(b).transposed() if problem.is_mixed else rows_of(b)
    n = weight.shape[COLUMNS]
    columns = n
    if problem.operation == "mixed_grad":
        columns = k = problem.weight_k or 0
        weight = weight.transposed()
    out = Buffer.packed("result_out", problem.out_dtype, (*rows, columns))
    return Matmul(
        problem,
        operands={"a": as_matrix(a, (), rows, a.shape[-1:]), "b": weight},
        inputs={
            name: as_matrix(x, (), rows, (columns,)) for name, x in problem.inputs.items() if x
        },
        outputs={"out": as_matrix(out.view, (), rows, (columns,))},
        results=(out,),
        reductions={},
        scaling=Scaling.of(scales, prod(rows), n, k),
    )


def _in_groups(problem: Problem, groups: Groups) -> Matmul:
    a, b, (count,) = problem.a, problem.b, groups.offs.shape
    m, n = (groups.index.shape[0] if groups.index else a.shape[-2]), b.shape[-1]
    shape = (count, m, n) if groups.ragged == "k" else (m, n)
    written, results = _fresh_outputs(problem, shape)
    operands = {"a": a, "b": b, "b_up": problem.b_up}
    if groups.ragged == "n":
        operands = {"a": b, "b": a}

    def matrices(views: Mapping[str, View | None]) -> dict[str, Matrix]:
        is_transposed = groups.ragged == "n"
        return {r: matrix_of(x.transposed() if is_transposed else x) for r, x in views.items() if x}

    inputs = matrices({**problem.inputs, "bias": None, "weight": None})
    if weight := problem.inputs.get("weight"):
        inputs["weight"] = as_matrix(weight, (), (m,), ()).with_axis(COLUMNS, n, 0)
    if bias := problem.inputs.get("bias"):
        inputs["bias"] = as_matrix(bias, (count,), (), (n,)).with_axis(ROWS, m, 0)
    offs = as_matrix(groups.offs, (), (), (count,))
    index = as_matrix(groups.index, (), (), (m,)) if groups.index else None
    scales = problem.scales
    scaling = Scaling.of(scales, a.shape[0], n, a.shape[1], count) if scales else None
    grouping = Grouping("k" if groups.ragged == "k" else "m", count, offs, index)
    sums = {
        x.name: as_matrix(written.pop(x.name), (), (), (m,)) for x in problem.epilogue.reductions
    }
    parts = matrices(operands), inputs, matrices(written), results, sums
    matmul = Matmul(problem, *parts, scaling, grouping=grouping)
    has_no_k = groups.ragged == "m" and count and m and n and not matmul.multiplies
    return _with_zero_operands(matmul, grouping) if has_no_k and inputs else matmul


def _with_zero_operands(matmul: Matmul, grouping: Grouping) -> Matmul:
    """Only a grouped kernel knows a row's group, so it gets one step of K to multiply."""
    _, m, n = matmul.shape

    def zero(dtype: DType) -> View:
        return View(ZEROS, dtype, (1, 1), (0, 0))

    operands = {
        "a": as_matrix(zero(matmul.dtype), (), (m,), ()),
        "b": as_matrix(zero(matmul.problem.b.dtype), (grouping.count,), (), (n,)),
    }
    scales = Scales(zero(DTYPES["f32"]), zero(DTYPES["f32"]))
    scaling = matmul.scaling and Scaling.of(scales, m, n, 1, grouping.count)
    return replace(
        matmul, operands=operands, scaling=scaling, grouping=replace(grouping, index=None)
    )


def _fresh_outputs(
    problem: Problem, shape: tuple[int, ...]
) -> tuple[dict[str, View], tuple[Buffer, ...]]:
    """Each output, and the results that hold them."""
    views, results = {}, {}
    for port in problem.outputs:
        view, result = _fresh_output(problem, port, shape if port.kind == MATRIX else shape[:-1])
        views[port.name], results[result.name] = view, result
    return views, tuple(results.values())


def _fresh_output(problem: Problem, port: Output, shape: tuple[int, ...]) -> tuple[View, Buffer]:
    """Joined outputs have one result, which takes the place of the first."""
    dtype, joined = problem.dtype_of(port), problem.joined
    if port.name not in joined:
        result = Buffer.packed(f"result_{port.name}", dtype, shape)
        return result.view, result
    *leading, n = shape
    whole = Buffer.packed(f"result_{joined[0]}", dtype, (*leading, len(joined) * n))
    return View(whole.name, dtype, shape, whole.strides, joined.index(port.name) * n), whole


def _fold(matmul: Matmul) -> Matmul:
    """Folds a batch that shares its weights into M, which fills the tiles better."""
    a = matmul.operands["a"]
    weights = {role: matrix for role, matrix in matmul.operands.items() if role != "a"}
    if not a.modes[BATCH] or not all(matrix.repeats(BATCH) for matrix in weights.values()):
        return matmul
    # A matrix that is not regular is copied in either case.
    tall = (a, *matmul.inputs.values(), *matmul.outputs.values())
    if any(matrix.is_regular and not matrix.folded().is_regular for matrix in tall):
        return matmul
    return replace(
        matmul,
        operands={"a": a.folded()} | {role: m.window(BATCH, 0, 1) for role, m in weights.items()},
        inputs={role: matrix.folded() for role, matrix in matmul.inputs.items()},
        outputs={role: matrix.folded() for role, matrix in matmul.outputs.items()},
    )


def _orient(matmul: Matmul) -> Matmul:
    """Kernels write rows, so a column-major `out` gets the transposed product."""
    is_plain = {*matmul.operands, *matmul.inputs, *matmul.outputs} <= {"a", "b", "c", "out"}
    problem = matmul.problem
    if (
        matmul.scaling
        or matmul.extension
        or problem.limit
        or not is_plain
        or problem.epilogue is not LINEAR
    ):
        return matmul
    out = matmul.outputs["out"]
    if Need("r").accepts(out) or not Need("c").accepts(out):
        return matmul
    return replace(
        matmul,
        operands={"a": matmul.operands["b"].transposed(), "b": matmul.operands["a"].transposed()},
        inputs={role: matrix.transposed() for role, matrix in matmul.inputs.items()},
        outputs={"out": out.transposed()},
    )
