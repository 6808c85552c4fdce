"""Plans `_realign`."""

from ..gemm.encoding import copy_steps
from ..gemm.launches import Copy
from ..matrices import as_matrix, round_up
from ..plan import Buffer, Plan
from ..views import View, packed_strides


def plan_realignment(source: View, overlap: bool) -> Plan:
    dtype, shape = source.dtype, source.shape
    padded = (*shape[:-1], *(round_up(size, dtype.tma_alignment) for size in shape[-1:]))
    result = Buffer("result_out", dtype, shape, packed_strides(padded))
    copy = Copy(*(as_matrix(view, (), shape[:-1], shape[-1:]) for view in (source, result.view)))
    steps = tuple(copy_steps(copy, overlap)) if all(shape) else ()
    return Plan((result,), (), steps, copies=(source.buffer,))
