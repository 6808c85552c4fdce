"""How long a launch takes."""

from dataclasses import replace
from functools import cache

from ...catalog.geometry import narrowed, tile_tokens
from ...catalog.spec import KernelSpec
from ..gpus import Gpu
from ..matrices import ceil_div
from ..schedules import Schedule, Workload, tile_rows
from . import coefficients
from .blackwell import blackwell_seconds
from .counts import best_step, count_work, least_dram_bytes
from .formulas import CYCLES_PER_SECOND, Costs
from .sm80 import sm80_style_cycles

ELEMENTWISE_START_SECONDS = 1.5e-6
ELEMENTWISE_EFFICIENCY = 0.8


def gemm_seconds(spec: KernelSpec, work: Workload, schedule: Schedule, gpu: Gpu) -> float:
    if spec.is_blackwell:
        return blackwell_seconds(spec, work, schedule, gpu)
    if spec.uses_tma:
        quantized = coefficients.QUANTIZED if spec.operation.is_quantized else None
        return costs_of(spec).seconds(count_work(spec, work, schedule, gpu), quantized)
    return sm80_style_cycles(spec, work, gpu, CYCLES_PER_SECOND) / CYCLES_PER_SECOND


def least_seconds(spec: KernelSpec, work: Workload, gpu: Gpu) -> float:
    """A floor under any launches that do this work, which is far quicker to reckon."""
    if spec.is_blackwell or spec.ragged == "k" or spec.is_memory_bound:
        return 0
    if not spec.uses_tma:
        # A batch for each SM spreads evenly.
        spread = replace(work, batch=work.batch * gpu.sms)
        return sm80_style_cycles(spec, spread, gpu, CYCLES_PER_SECOND) / gpu.sms / CYCLES_PER_SECOND
    tiles_m: float = ceil_div(work.m, tile_rows(spec))
    if spec.schedule == "swapped":
        # Its widest tiles do a token's work soonest.
        spec = narrowed(spec, tile_tokens(spec, work.m, tiles_m))
        tiles_m = max(1, work.m / tile_rows(spec))
    tiles = work.batch * tiles_m * spec.cluster_size
    steps = tiles * ceil_div(work.n, spec.block_columns * spec.cluster[1]) * work.k / spec.stored_k
    costs = costs_of(spec)
    dram = least_dram_bytes(spec, work) / gpu.bandwidth * CYCLES_PER_SECOND
    return costs.least_cycles(_best_step(spec, costs), steps / gpu.sms, dram) / CYCLES_PER_SECOND


def costs_of(spec: KernelSpec) -> Costs:
    costs: Costs = getattr(coefficients, coefficients.name_for(spec))
    return costs


@cache
def _best_step(spec: KernelSpec, costs: Costs) -> tuple[float, float]:
    return costs.step(best_step(spec), coefficients.QUANTIZED)


def elementwise_seconds(bytes_moved: int, gpu: Gpu) -> float:
    """The time of a copy, a finish or a clear."""
    return ELEMENTWISE_START_SECONDS + bytes_moved / (ELEMENTWISE_EFFICIENCY * gpu.bandwidth)
