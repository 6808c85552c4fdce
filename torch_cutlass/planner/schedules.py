"""The ways in which one kernel can walk one product."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..catalog.geometry import MAX_DECODE_SPLIT, geometry
from ..catalog.spec import KernelSpec
from .gpus import Gpu
from .matrices import ceil_div
from .problem import Options

# A kernel multiplies a count of K steps by a count of workers in 32 bits.
MAX_STEP_PRODUCT = (1 << 31) - 1
# The last worker on a tile adds the others' sums one after another.
MAX_SHARERS_OF_TILE = 4
# Fewer K steps than this do not pay for a partial sum.
LEAST_SHARE = 4
GROUP_WIDTH = 2048


@dataclass(frozen=True)
class Workload:
    """One launch, as far as its speed depends on it. Every size is positive."""

    batch: int
    m: int
    n: int
    k: int
    # Bytes that the epilogue reads and writes for each element of the result.
    epilogue_bytes: int
    activation: str | None = None
    tma_stores: bool = True


@dataclass(frozen=True)
class Schedule:
    """The fields of TcSchedule that are a choice, and the workspace that they need."""

    workers: int
    along_m: bool = False
    group: int = 1
    whole_tiles: int = 0
    sharers: int = 0
    partial_floats: int = 0
    # These must be zeroed before each launch.
    counter_words: int = 0


class Grid(NamedTuple):
    """A product in tiles, where a tile is what one cluster computes."""

    tiles: int
    tiles_m: int
    tiles_n: int
    k_steps: int


def tile_grid(spec: KernelSpec, work: Workload) -> Grid:
    columns = geometry(spec).out_columns if spec.family == "dsl" else spec.tile[1]
    tiles_m = ceil_div(work.m, spec.tile[0] * spec.cluster[0])
    tiles_n = ceil_div(work.n, columns * spec.cluster[1])
    return Grid(work.batch * tiles_m * tiles_n, tiles_m, tiles_n, ceil_div(work.k, spec.tile[2]))


def schedules(spec: KernelSpec, work: Workload, gpu: Gpu, options: Options) -> Iterator[Schedule]:
    """None, if `options` rules the kernel out for this workload."""
    grid = tile_grid(spec, work)
    if not spec.uses_tma:
        yield Schedule(grid.tiles)
    elif spec.schedule == "decode":
        yield from _decode(spec, grid, gpu, options)
    else:
        yield from _persistent(spec, work, grid, gpu, options)


def _decode(spec: KernelSpec, grid: Grid, gpu: Gpu, options: Options) -> Iterator[Schedule]:
    shape, sms = geometry(spec), gpu.sms - options.sm_margin
    most = min(MAX_DECODE_SPLIT, grid.k_steps, sms * shape.resident_blocks // grid.tiles)
    for split in range(1, 2 if options.batch_invariant else max(1, most) + 1):
        # Its blocks are not persistent, so only their number can keep SMs free.
        if not options.sm_margin or grid.tiles * split <= sms:
            yield Schedule(grid.tiles, group=shape.stages, sharers=split)


def _persistent(
    spec: KernelSpec, work: Workload, grid: Grid, gpu: Gpu, options: Options
) -> Iterator[Schedule]:
    if spec.cluster_size > gpu.sms - options.sm_margin:
        return
    workers = gpu.workers(spec.cluster_size, options.sm_margin)
    along_m, group = _raster(spec, work, grid)
    yield Schedule(min(workers, grid.tiles), along_m, group, grid.tiles)

    split = grid.tiles % workers
    can_split = spec.family == "dsl" and spec.schedule == "cooperative"
    if not can_split or options.batch_invariant or not split:
        return
    if split * grid.k_steps * workers > MAX_STEP_PRODUCT:
        return
    most = min(workers, split * MAX_SHARERS_OF_TILE, split * grid.k_steps // LEAST_SHARE)
    for sharers in sorted({most // split * split, most}):
        if sharers > split:
            yield Schedule(
                workers=min(workers, max(grid.tiles, sharers)),
                along_m=along_m,
                group=group,
                whole_tiles=grid.tiles - split,
                sharers=sharers,
                partial_floats=(sharers + split) * spec.cluster_size * spec.tile[0] * spec.tile[1],
                counter_words=split * spec.cluster_size * geometry(spec).math_warps,
            )


def _raster(spec: KernelSpec, work: Workload, grid: Grid) -> tuple[bool, int]:
    along_m = work.n <= work.m
    breadth = grid.tiles_n if along_m else grid.tiles_m
    wanted = max(1, GROUP_WIDTH // (spec.tile[along_m] * spec.cluster[along_m]))
    if spec.family == "cutlass":
        # CUTLASS pads both axes of the grid to a multiple of its group.
        sizes = (size for size in (8, 4, 2, 1) if grid.tiles_m % size == grid.tiles_n % size == 0)
        return along_m, next(sizes)
    return along_m, ceil_div(breadth, ceil_div(breadth, wanted))
