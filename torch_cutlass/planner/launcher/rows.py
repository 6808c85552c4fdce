"""Plans the ops that move whole rows by index. Each is one kernel of the launcher."""

from dataclasses import dataclass

from ...catalog import abi
from ...catalog.dtypes import DTYPES, DType
from ..gemm.encoding import Writer
from ..gpus import Gpu
from ..matrices import as_matrix
from ..plan import COMBINE, TAKE, Buffer, Plan, PlanError, Step
from ..standalone import LauncherProblem
from ..views import View, packed_strides


@dataclass(frozen=True)
class Taking(LauncherProblem):
    """TcTakeArgs has the formula. The results are the rows, then their dots with `partners`."""

    source: View
    index: View
    weights: View | None = None
    partners: View | None = None

    def plan(self, gpu: Gpu, overlap: bool) -> Plan:
        return plan_rows(self, overlap)


@dataclass(frozen=True)
class Combining(LauncherProblem):
    """TcCombineArgs has the formula. With `bounds`, all rows share one row of `positions`."""

    source: View
    positions: View
    weights: View | None = None
    bounds: View | None = None

    def plan(self, gpu: Gpu, overlap: bool) -> Plan:
        return plan_rows(self, overlap)


RowProblem = Taking | Combining


def plan_rows(problem: RowProblem, overlap: bool) -> Plan:
    computes = isinstance(problem, Combining) or problem.weights
    if computes and problem.source.dtype.name == "f64":
        raise PlanError(
            f"{problem.source.buffer} is float64, but on a GPU rows are weighted and summed in "
            "FP32; use bfloat16, float16 or float32"
        )
    if isinstance(problem, Taking):
        return _plan_taking(problem, overlap)
    return _plan_combining(problem, overlap)


def _plan_taking(problem: Taking, overlap: bool) -> Plan:
    (source_rows, n), (m,) = problem.source.shape, problem.index.shape
    results = {"out": _result("out", problem.source.dtype, (m, n))}
    if problem.partners:
        results["dots"] = _result("dots", DTYPES["f32"], (m,))
    writer = Writer(abi.TakeArgs, overlap, m=m, n=n, source_rows=source_rows)
    return _plan(TAKE, writer, problem, results)


def _plan_combining(problem: Combining, overlap: bool) -> Plan:
    (source_rows, n), terms = problem.source.shape, problem.positions.shape[-1]
    m = problem.bounds.shape[0] - 1 if problem.bounds else problem.positions.shape[0]
    writer = Writer(abi.CombineArgs, overlap, m=m, n=n, source_rows=source_rows, terms=terms)
    return _plan(COMBINE, writer, problem, {"out": _result("out", problem.source.dtype, (m, n))})


def _result(role: str, dtype: DType, shape: tuple[int, ...]) -> Buffer:
    return Buffer(f"result_{role}", dtype, shape, packed_strides(shape))


def _plan(entry: str, writer: Writer, problem: RowProblem, results: dict[str, Buffer]) -> Plan:
    """The problem's fields are named as the struct's."""
    written = {role: result.view for role, result in results.items()}
    for role, view in (vars(problem) | written).items():
        if view:
            writer.matrix(
                writer.arguments, role, as_matrix(view, (), view.shape[:-1], view.shape[-1:])
            )
            if len(view.shape) == 1:
                getattr(writer.arguments, role).row_stride = 0
    steps: tuple[Step, ...] = ()
    if any(all(result.shape) for result in results.values()):
        steps = (writer.step(entry),)
    return Plan(tuple(results.values()), (), steps)
