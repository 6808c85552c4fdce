"""`_realign`: a copy whose rows start on 16-byte boundaries, as TMA needs."""

from torch import Tensor

from ...planner.launcher.realignment import Realignment
from ...planner.views import TMA_ALIGNMENT_BYTES, View
from ..dispatch.autograd import differentiate
from ..dispatch.checks import Checks
from ..dispatch.derivatives import record_by
from ..dispatch.describe import describe
from ..dispatch.library import Result, TensorOp, declare, implement

REALIGN: TensorOp = declare("_realign(Tensor x) -> Tensor")


def _check(x: Tensor) -> list[Result]:
    Checks("_realign").operands(x=x)
    alignment = TMA_ALIGNMENT_BYTES // x.itemsize
    strides, extent = [1], (x.shape[-1] + alignment - 1) // alignment * alignment
    for size in x.shape[-2::-1]:
        strides.insert(0, extent)
        extent = extent * size
    return [Result(tuple(x.shape), x.dtype, tuple(strides))]


def _problem(x: View) -> Realignment:
    return Realignment(x)


implement(REALIGN, _check, lambda x: [x], _problem)
differentiate(
    REALIGN, record_by(REALIGN, lambda grad, _, x: {"x": grad}, lambda _, given, x: given["x"])
)
describe(REALIGN, "...n -> ...n")
