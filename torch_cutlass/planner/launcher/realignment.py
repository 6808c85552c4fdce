"""Plans `_realign`."""

from dataclasses import dataclass

from ..gemm.launches import Copy
from ..gpus import Gpu
from ..matrices import as_matrix, round_up
from ..plan import Buffer, Plan
from ..standalone import LauncherProblem
from ..views import View, packed_strides


@dataclass(frozen=True)
class Realignment(LauncherProblem):
    """A copy of `source` whose last axis is contiguous and padded to a multiple of 16 bytes."""

    source: View

    @property
    def tokens(self) -> int:
        return (1, 1, *self.source.shape)[-2]

    def plan(self, gpu: Gpu) -> Plan:
        dtype, shape = self.source.dtype, self.source.shape
        padded = (*shape[:-1], *(round_up(size, dtype.tma_alignment) for size in shape[-1:]))
        result = Buffer("result_out", dtype, shape, packed_strides(padded))
        copy = Copy(*(as_matrix(x, (), shape[:-1], shape[-1:]) for x in (self.source, result.view)))
        steps = tuple(copy.steps()) if all(shape) else ()
        return Plan((result,), (), steps, copies=(self.source.buffer,))
