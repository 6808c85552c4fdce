"""Plans the ops of a loss that work row by row."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...catalog import abi
from ...catalog.dtypes import DTYPES
from ..gemm.encoding import Writer
from ..gpus import Gpu
from ..matrices import matrix_of
from ..plan import LOSSES, ORDER, SCALE, SHIFTS, SOFTMAX, STARTS, Buffer, Plan
from ..standalone import LauncherProblem
from ..views import View

_STRUCTS = {
    SOFTMAX: abi.SoftmaxArgs,
    SCALE: abi.ScaleArgs,
    ORDER: abi.OrderArgs,
    STARTS: abi.StartsArgs,
    SHIFTS: abi.ShiftsArgs,
    LOSSES: abi.LossesArgs,
}


@dataclass(frozen=True)
class RowPass(LauncherProblem):
    """All goes by the struct's fields. The first view's first axis counts the rows."""

    entry: str
    views: Mapping[str, View | None] = field(hash=False)
    numbers: Mapping[str, float] = field(hash=False)
    # Each result's dtype and shape.
    results: Mapping[str, tuple[str, tuple[int, ...]]] = field(hash=False)

    @property
    def tokens(self) -> int:
        return next(view for view in self.views.values() if view).shape[0]

    def plan(self, gpu: Gpu) -> Plan:
        results = {
            name: Buffer.packed(f"result_{name}", DTYPES[dtype], shape)
            for name, (dtype, shape) in self.results.items()
        }
        views = {**self.views, **{name: x.view for name, x in results.items()}}
        writer = Writer(_STRUCTS[self.entry], m=self.tokens, **self.numbers)
        writer.matrices({name: matrix_of(view) for name, view in views.items() if view})
        # These two write one value, even if there are no rows.
        has_work = self.entry in (ORDER, SHIFTS) or self.tokens
        return Plan(tuple(results.values()), (), (writer.step(self.entry),) if has_work else ())
