"""Plans the ops that move whole rows by index. Each is one kernel of the launcher."""

from dataclasses import dataclass

from ...catalog import abi
from ...catalog.dtypes import DTYPES
from ..gemm.encoding import Writer
from ..gpus import Gpu
from ..matrices import matrix_of
from ..plan import COMBINE, TAKE, Buffer, Plan, PlanError
from ..standalone import LauncherProblem
from ..views import View


@dataclass(frozen=True)
class Taking(LauncherProblem):
    """TcTakeArgs has the formula. The results are the rows, then their dots with `partners`."""

    source: View
    index: View
    weights: View | None = None
    partners: View | None = None

    @property
    def tokens(self) -> int:
        return self.index.shape[0]

    def plan(self, gpu: Gpu) -> Plan:
        (source_rows, n), (m,) = self.source.shape, self.index.shape
        results = {"out": Buffer.packed("result_out", self.source.dtype, (m, n))}
        if self.partners:
            results["dots"] = Buffer.packed("result_dots", DTYPES["f32"], (m,))
        writer = Writer(abi.TakeArgs, m=m, n=n, source_rows=source_rows)
        return _plan(TAKE, writer, self, results)


@dataclass(frozen=True)
class Combining(LauncherProblem):
    """TcCombineArgs has the formula. With `bounds`, all rows share one row of `positions`."""

    source: View
    positions: View
    weights: View | None = None
    bounds: View | None = None

    @property
    def tokens(self) -> int:
        return self.positions.shape[0]

    def plan(self, gpu: Gpu) -> Plan:
        (source_rows, n), terms = self.source.shape, self.positions.shape[-1]
        m = self.bounds.shape[0] - 1 if self.bounds else self.positions.shape[0]
        writer = Writer(abi.CombineArgs, m=m, n=n, source_rows=source_rows, terms=terms)
        out = Buffer.packed("result_out", self.source.dtype, (m, n))
        return _plan(COMBINE, writer, self, {"out": out})


def _plan(
    entry: str, writer: Writer, problem: Taking | Combining, results: dict[str, Buffer]
) -> Plan:
    """The problem's fields have the names of the struct's."""
    if (entry == COMBINE or problem.weights) and problem.source.dtype.name == "f64":
        raise PlanError(
            f"{problem.source.buffer} is float64, but on a GPU rows are weighted and summed in "
            "FP32; use bfloat16, float16 or float32"
        )
    written = {role: result.view for role, result in results.items()}
    for role, view in (vars(problem) | written).items():
        if view:
            writer.matrices({role: matrix_of(view)})
            if len(view.shape) == 1:
                writer.set(getattr(writer.arguments, role), row_stride=0)
    has_work = any(all(result.shape) for result in results.values())
    return Plan(tuple(results.values()), (), (writer.step(entry),) if has_work else ())
