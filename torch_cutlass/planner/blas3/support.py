"""Why a kernel may not run a BLAS 3 call."""

from ...catalog.spec import KernelSpec
from ..gemm.long_sums import DRIFTS, MOST_TURNS, longest_chain
from ..gemm.requirements import MAX_EXTENT, MAX_GRID_EXTENT, SM80_SWIZZLE
from ..gpus import Gpu
from ..problem import Options
from ..support import why_not_these_options, why_not_this_gpu
from .call import Blas3Call


def why_unsupported(spec: KernelSpec, call: Blas3Call, gpu: Gpu, options: Options) -> str | None:
    traits = spec.traits
    if reason := why_not_this_gpu(spec, gpu):
        return reason
    if spec.operand.torch_name != call.a.dtype.torch_name:
        return f"it multiplies {spec.operand.torch_name}, not {call.a.dtype.torch_name}"
    for argument in ("hermitian",) if call.is_rank_update else ("hermitian", "left", "upper"):
        if (argument in traits) != getattr(call, argument):
            return f"it takes {argument}={argument in traits}"
    if "unit" in traits and not call.unit_diagonal:
        return "it takes unit_diagonal=True"
    if options.batch_invariant and options.kernel != spec.name:
        return "batch_invariant keeps to the plain GEMM, whose sums do not depend on the batch"
    if reason := _why_too_large(spec, call) or why_not_these_options(spec, options):
        return reason
    is_cutlass = spec.family == "cutlass"
    return DRIFTS if is_cutlass and not options.kernel and _drifts(spec, call, gpu) else None


def adds_in_turn(spec: KernelSpec, call: Blas3Call) -> bool:
    """Whether the results of a `cutlass` kernel for chunks of K can be added up unrounded."""
    return call.is_rank_update and call.out.dtype == spec.accumulator


def _drifts(spec: KernelSpec, call: Blas3Call, gpu: Gpu) -> bool:
    turns = MOST_TURNS if adds_in_turn(spec, call) else 1
    # The mean row of a triangle has half of K.
    return call.k // (2 if call.op == "trmm" else 1) > turns * longest_chain(spec, call.sums, gpu)


def _why_too_large(spec: KernelSpec, call: Blas3Call) -> str | None:
    batch, m, n = call.batched(call.out).shape
    if max(batch, m, n, call.k) >= MAX_EXTENT:
        return f"it takes sizes below {MAX_EXTENT}"
    columns = MAX_GRID_EXTENT * SM80_SWIZZLE * spec.tile[1]
    if spec.family == "cutlass" and (batch > MAX_GRID_EXTENT or n > columns):
        return f"its grid holds {MAX_GRID_EXTENT} batches of {columns} columns"
    return None
