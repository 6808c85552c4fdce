"""The raster of a sparse kernel, and an estimate of its time."""

from itertools import product

from ...catalog.dtypes import DTYPES
from ...catalog.geometry import WGMMA_ROWS
from ...catalog.sparse.rules import stage_bytes
from ...catalog.spec import KernelSpec, Shape
from ..matrices import ceil_div
from ..schedules import Schedule

# Round figures for one SM, which only have to rank tiles. They are not fitted.
CYCLES_PER_SECOND = 1.6e9
SHARED_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE, STORED_BYTES_PER_CYCLE = 128, 40, 32
LAUNCH_SECONDS = 3e-6


def cluster_tiles(spec: KernelSpec, sizes: Shape) -> tuple[int, int]:
    """Along M and N, where a tile is what one cluster computes."""
    m, n, _ = sizes
    return ceil_div(m, spec.tile[0] * spec.cluster[0]), ceil_div(n, spec.tile[1] * spec.cluster[1])


def best_schedule(spec: KernelSpec, sizes: Shape, workers: int) -> Schedule:
    """The one whose waves read the fewest different bytes."""
    tiles = cluster_tiles(spec, sizes)
    workers = min(workers, tiles[0] * tiles[1])
    of_tile = [size * blocks for size, blocks in zip(stage_bytes(spec), spec.cluster, strict=False)]

    def wave_bytes(schedule: Schedule) -> float:
        along, across = (0, 1) if schedule.along_m else (1, 0)
        swept = min(workers / schedule.swizzle, tiles[along])
        return swept * of_tile[along] + workers / swept * of_tile[across]

    # CUTLASS's swizzles are powers of two, and one that does not divide its axis would pad it.
    rasters = product((False, True), [1 << shift for shift in range(workers.bit_length())])
    schedules = (Schedule(workers, *raster) for raster in rasters)
    return min((x for x in schedules if tiles[x.along_m] % x.swizzle == 0), key=wave_bytes)


def kernel_seconds(spec: KernelSpec, sizes: Shape, workers: int) -> float:
    rows, columns, depth = spec.tile
    of_a, of_b = stage_bytes(spec)
    # Shared memory bounds a sparse WGMMA: each 64 rows read all of the stage's `b` again.
    multiplying = (of_a + rows // WGMMA_ROWS * of_b) / SHARED_BYTES_PER_CYCLE
    loading = (of_a / spec.cluster[1] + of_b / spec.cluster[0]) / L2_BYTES_PER_CYCLE
    storing = rows * columns * DTYPES[spec.dtype_out].bytes / STORED_BYTES_PER_CYCLE
    cycles = ceil_div(sizes[2], depth) * max(multiplying, loading) + storing
    tiles_m, tiles_n = cluster_tiles(spec, sizes)
    return LAUNCH_SECONDS + ceil_div(tiles_m * tiles_n, workers) * cycles / CYCLES_PER_SECOND
