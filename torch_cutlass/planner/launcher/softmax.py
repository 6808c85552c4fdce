"""Plans the ops that work on the rows of one matrix, with a few values for each row."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...catalog import abi
from ...catalog.dtypes import DTYPES
from ..gemm.encoding import Writer
from ..gpus import Gpu
from ..matrices import matrix_of
from ..plan import SCALE, SOFTMAX, Buffer, Plan
from ..standalone import LauncherProblem
from ..views import View

# Each entry's struct, and the field that holds its matrix.
_STRUCTS = {SOFTMAX: (abi.SoftmaxArgs, "logits"), SCALE: (abi.ScaleArgs, "x")}


@dataclass(frozen=True)
class RowPass(LauncherProblem):
    """The views and the results, which are vectors, go by the struct's fields."""

    entry: str
    matrix: View
    vectors: Mapping[str, View | None] = field(hash=False)
    results: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        return self.matrix.shape[0]

    def plan(self, gpu: Gpu) -> Plan:
        (m, n), (kind, role) = self.matrix.shape, _STRUCTS[self.entry]
        dtype = DTYPES[self.matrix.dtype.accumulator]
        results = {name: Buffer.packed(f"result_{name}", dtype, (m,)) for name in self.results}
        views = {role: self.matrix, **self.vectors} | {x: y.view for x, y in results.items()}
        writer = Writer(kind, m=m, n=n)
        writer.matrices({name: matrix_of(view) for name, view in views.items() if view})
        return Plan(tuple(results.values()), (), (writer.step(self.entry),) if m else ())
