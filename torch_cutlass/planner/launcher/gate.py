"""Plans the clamped gate and its gradient. Each is one kernel of the launcher."""

from dataclasses import dataclass

from ...catalog import abi
from ...catalog.dtypes import DTYPES
from ..gemm.encoding import Writer
from ..gpus import Gpu
from ..matrices import matrix_of
from ..plan import GATE, Buffer, Plan, PlanError
from ..standalone import LauncherProblem
from ..views import View


@dataclass(frozen=True)
class Gating(LauncherProblem):
    """TcGateArgs has the formulas. With `grad` it is the backward pass."""

    pre: View
    is_interleaved: bool
    grad: View | None = None
    weights: View | None = None

    @property
    def tokens(self) -> int:
        return self.pre.shape[0]

    def plan(self, gpu: Gpu) -> Plan:
        dtype, (m, width) = self.pre.dtype, self.pre.shape
        if dtype.name == "f64":
            raise PlanError(
                "pre is float64, but on a GPU the gate is computed in FP32; "
                "use bfloat16, float16 or float32"
            )
        layouts = {"grad_pre": (dtype, (m, width)), "dots": (DTYPES["f32"], (m,))}
        layouts = (layouts if self.grad else {}) | {"hidden": (dtype, (m, width // 2))}
        results = {role: Buffer.packed(f"result_{role}", *x) for role, x in layouts.items()}
        writer = Writer(abi.GateArgs, m=m, n=width // 2, is_interleaved=self.is_interleaved)
        for name in ("alpha", "limit", "offset"):
            writer.relocate(writer.arguments, name, name)
        views = {"pre": self.pre, "grad": self.grad, "weights": self.weights}
        views |= {role: result.view for role, result in results.items()}
        writer.matrices({role: matrix_of(view) for role, view in views.items() if view})
        return Plan(tuple(results.values()), (), (writer.step(GATE),) if m else ())
