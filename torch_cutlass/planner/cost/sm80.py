"""How long an SM80-style kernel takes. Only Hopper's rates were measured."""

from ...catalog.spec import KernelSpec
from ..gpus import Gpu
from ..matrices import ceil_div, round_up
from ..schedules import Workload
from ..tracing import least, most
from .small import BLOCKS_PER_SM, TILE_SIDE, small_cycles

START_CYCLES = 8000
# Multiply-adds of one SM in a cycle, by the schedule and the operands' bytes.
RATES = {
    "tensorop": {1: 1800, 2: 900, 4: 450, 8: 110, 16: 27},
    "simt": {1: 200, 2: 80, 4: 100, 8: 25, 16: 12},
}
# Unlike those of a data centre, these architectures have half the tensor cores' rate.
HALF_RATE_ARCHS = (70, 75, 86, 89, 120)
# The share of that rate that a small FP32 tile reaches, by the operands' bytes.
SMALL_TILE_EFFICIENCY = {4: 0.5, 8: 0.78}
# Loads of any width that an SM gets through in a cycle.
LOADS_PER_CYCLE = 3.125
# For each store of any width. From a product with a K of 16, which is mostly stores.
STORE_CYCLES = 0.23

GEMV_START_CYCLES = 4000
GEMV_EFFICIENCY = 0.85
GEMV_LATENCY_CYCLES = 1800
GEMV_BLOCKS_PER_SM = 4
# Loads of 16 bytes that lie side by side, if a matrix runs across K.
GEMV_LANES = 8


def is_small_fp32_tile(spec: KernelSpec) -> bool:
    """It adds in two levels (csrc/kernels/staged_sums.cuh), and loads much for each product."""
    return spec.dtype_a in ("f32", "c64") and spec.warp_tile == (32, 32, 8)


def sm80_style_cycles(spec: KernelSpec, work: Workload, gpu: Gpu, frequency: float) -> float:
    bytes_per_cycle = gpu.bandwidth / frequency
    if spec.schedule == "gemv":
        return _gemv_cycles(spec, work, bytes_per_cycle)
    if spec.schedule == "small":
        return small_cycles(spec, work, gpu, bytes_per_cycle)
    rows, columns, depth = spec.tile
    rate = RATES[spec.schedule][spec.operand.bytes]
    if spec.schedule == "tensorop" and gpu.arch in HALF_RATE_ARCHS:
        rate //= 2
    if is_small_fp32_tile(spec):
        rate = round(rate * SMALL_TILE_EFFICIENCY[spec.operand.bytes])
    loading = (rows + columns) / (LOADS_PER_CYCLE * spec.operand_alignment)
    tiles = work.batch * ceil_div(work.m, rows) * ceil_div(work.n, columns)
    main_loop = round_up(work.k, depth) * max(rows * columns / rate, loading)
    stores = STORE_CYCLES * min(rows, work.m) * min(columns, work.n) / spec.operand_alignment
    busiest = ceil_div(tiles, gpu.workers(1)) * (main_loop + stores)
    moved = (work.m + work.n) * work.k * spec.operand.bytes + work.m * work.n * work.epilogue_bytes
    return START_CYCLES + max(busiest, work.batch * moved / bytes_per_cycle)


def copies_that_fit(spec: KernelSpec, m: int, n: int, gpu: Gpu) -> int:
    """How many products of this size the GPU works on at once."""
    if spec.schedule == "small":
        return BLOCKS_PER_SM * gpu.sms // (ceil_div(m, TILE_SIDE) * ceil_div(n, TILE_SIDE))
    if spec.schedule != "gemv":
        return gpu.sms // (ceil_div(m, spec.block_rows) * ceil_div(n, spec.tile[1]))
    outputs = 1 if spec.layout == "rc" else GEMV_LANES * spec.operand.tma_alignment
    return GEMV_BLOCKS_PER_SM * gpu.sms // (least(m, n) * ceil_div(most(m, n), outputs))


def _gemv_cycles(spec: KernelSpec, work: Workload, bytes_per_cycle: float) -> float:
    """Bound by memory, or by the rounds of loads that one block makes along K."""
    (threads, _, loads), run = spec.tile, spec.operand.tma_alignment
    count, length = sorted((work.m, work.n))
    if spec.layout == "rc":
        elements, depth = length * round_up(work.k, run), threads * run
    else:
        elements, depth = round_up(length, run) * work.k, threads // GEMV_LANES
    memory = work.batch * count * elements * spec.operand.bytes / bytes_per_cycle
    rounds = ceil_div(work.k, depth * loads)
    return GEMV_START_CYCLES + max(memory / GEMV_EFFICIENCY, rounds * GEMV_LATENCY_CYCLES)
