"""How long a Blackwell launch should take. Its rates are nominal: none was fitted or measured."""

from dataclasses import replace

from ...catalog.spec import KernelSpec
from ..gpus import Gpu
from ..matrices import ceil_div
from ..schedules import Schedule, Workload, tile_grid
from .counts import dram_bytes

CYCLES_PER_SECOND = 1.85e9
# An SM multiplies this many elements of the result by one byte of K in a cycle.
MMA_RATE = 8192
# Bytes that an SM can read in a cycle.
SMEM_RATE = 128
L2_RATE = 64
DRAM_EFFICIENCY = 0.85
# In cycles, about as on Hopper.
START_CYCLES = 4000
RESULT_BYTE_CYCLES = 0.02
PROMOTED_ELEMENT_CYCLES = 0.02
# SMs differ in speed, and a static round of several waves waits for the slowest.
STATIC_SLOWDOWN = 0.02


def blackwell_seconds(spec: KernelSpec, work: Workload, schedule: Schedule, gpu: Gpu) -> float:
    grid, (cluster_m, cluster_n, _) = tile_grid(spec, work), spec.cluster
    rows, columns, depth = spec.block_rows, spec.tile[1], spec.stored_k * spec.operand.storage.bytes
    # One SM takes as long for 64 rows as for 128.
    mma = (rows if spec.mma_blocks > 1 else 128) * columns * depth / MMA_RATE
    smem = (rows + columns / spec.mma_blocks) * depth / SMEM_RATE
    l2 = (rows / cluster_n + columns / cluster_m) * depth / L2_RATE
    step = max(mma, smem, l2, spec.promotes * PROMOTED_ELEMENT_CYCLES * rows * columns)
    epilogue = RESULT_BYTE_CYCLES * rows * columns * work.epilogue_bytes

    workers = min(schedule.workers, gpu.workers(spec.cluster_size))
    waves = ceil_div(grid.tiles, workers)
    # Each epilogue but the last runs beside the next tile's main loop.
    busiest = grid.k_steps * step + (waves - 1) * max(grid.k_steps * step, epilogue)
    traffic = dram_bytes(spec, work, replace(schedule, workers=workers), grid, gpu)
    main = max(busiest / CYCLES_PER_SECOND, traffic / (DRAM_EFFICIENCY * gpu.bandwidth))
    if waves > 1 and not (schedule.is_dynamic or spec.scheduler):
        main *= 1 + STATIC_SLOWDOWN
    return main + (START_CYCLES + epilogue) / CYCLES_PER_SECOND
