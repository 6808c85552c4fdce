"""The tile schedules of one launch: the raster, and split-K or stream-K."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from math import floor
from typing import NamedTuple

from ..catalog.geometry import MAX_CLUSTER, WARP_THREADS, geometry, tile_tokens
from ..catalog.quantized import SCALE_BLOCK
from ..catalog.spec import KernelSpec
from ..catalog.variants import is_variant
from .gpus import Gpu
from .grouping import expected_tiles, filled_groups, most_entries
from .matrices import ceil_div, round_up
from .problem import Options
from .tracing import gcd, least, most

# A kernel multiplies a count of K steps by a count of workers in 32 bits.
MAX_STEP_PRODUCT = (1 << 31) - 1
MAX_BLOCKS = (1 << 31) - 1
# The last worker on a tile adds the others' sums one after another.
MAX_WORKERS_PER_TILE = 4
# A stream-K worker with fewer K steps than this does not pay for its partial sum.
LEAST_SHARE = 4
# Rows or columns across one sweep of the raster: about the side of the square that one wave covers.
SWIZZLE_WIDTH = 2048
# Under batch_invariant, K is split until the columns times the split reach this: enough blocks to
# fill the memory bus for one token. The parts must then be cut at multiples of one tile K.
INVARIANT_COLUMNS, INVARIANT_TILE_K = 2048, 64
# With many tokens each tile pays about 4 us for a split, so only long parts are worth it.
INVARIANT_LEAST_K = 3072
# The op of the kernels that compute only the tiles on and below the diagonal.
TRIANGULAR = "triangular_gemm"
# How a swapped kernel cuts M: into the fewest tiles, into as many as their last wave has room for,
# or into as many as fill one wave more.
FEWEST, FULL_WAVES, EXTRA_WAVE = range(3)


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
    # Whether the rows of `a`, and of `b`, start off the boundaries of cache lines.
    straddling: tuple[bool, bool] = (False, False)
    # Of a grouped GEMM. A ragged `m` is the total, with a `batch` of 1. A ragged `k` is the total
    # too, and `batch` then counts the groups.
    groups: int = 0
    # Whether the rows of `a` come through an index.
    gathers: bool = False
    has_bias: bool = False

    def __hash__(self) -> int:
        # Hashing a size would pin it in a trace, and a plan has few workloads.
        return self.epilogue_bytes


@dataclass(frozen=True)
class Schedule:
    """The fields of TcSchedule that are a choice, and the workspace that they need."""

    workers: int
    along_m: bool = False
    # The raster's width in tiles, across the axis that it sweeps. It is TcSchedule's `group`.
    # A swapped kernel has one sweep, which spans M, so this also sets its tiles' tokens.
    swizzle: int = 1
    whole_tiles: int = 0
    stream_k_workers: int = 0
    partial_floats: int = 0
    # These must be zeroed before each launch.
    counter_words: int = 0
    cluster_split: int = 1
    is_dynamic: bool = False
    # The rule that gave a swapped kernel's `swizzle`.
    filling: int = field(default=FEWEST, compare=False)


class Split(NamedTuple):
    """A schedule without its sizes."""

    in_cluster: int = 1
    # Whether stream-K gives each tile as many workers. None if there is no stream-K.
    is_even: bool | None = None
    is_dynamic: bool = False
    filling: int = FEWEST

    @classmethod
    def of(cls, spec: KernelSpec, work: Workload, schedule: Schedule) -> "Split":
        workers, tiles = schedule.stream_k_workers, tile_grid(spec, work, schedule).tiles
        is_even = workers % (tiles - schedule.whole_tiles) == 0 if workers else None
        return cls(schedule.cluster_split, is_even, schedule.is_dynamic, schedule.filling)

    def nearest(self) -> Iterator["Split | None"]:
        """Itself, and then others by how little they differ. None is any."""
        yield self
        if self.is_even is not None:
            yield self._replace(is_even=not self.is_even)
        for parts in sorted(range(1, MAX_CLUSTER + 1), key=lambda x: abs(x - self.in_cluster)):
            yield Split(parts, filling=self.filling)
        yield None


class Grid(NamedTuple):
    """A product in tiles, where a tile is what one cluster computes."""

    tiles: int
    tiles_m: int
    tiles_n: int
    k_steps: int


def tile_grid(spec: KernelSpec, work: Workload, schedule: Schedule | None = None) -> Grid:
    """With groups these are expected values: `tiles_m` of all groups, and `k_steps` of one.

    A triangle of tiles is folded into a rectangle, as by the kernel's scheduler. Without a
    schedule, a swapped kernel has its widest tiles.
    """
    tiles_m, k_steps = ceil_div(work.m, tile_rows(spec)), ceil_div(work.k, spec.stored_k)
    tiles_n = ceil_div(work.n, spec.block_columns * spec.cluster[1])
    if spec.op == TRIANGULAR:
        tiles_m, tiles_n = tiles_m | 1, (tiles_m + 1) // 2
    elif spec.schedule == "swapped" and schedule:
        tiles_m = schedule.swizzle
    elif spec.ragged == "m":
        of_each = expected_tiles(work.groups, work.m, tile_rows(spec))
        tiles_m = least(
            floor(filled_groups(work.groups, work.m) * of_each + 0.5), _entries(spec, work)
        )
    elif spec.ragged == "k":
        k_steps = floor(expected_tiles(work.groups, work.k, spec.tile[2]) + 0.5)
    return Grid(work.batch * tiles_m * tiles_n, tiles_m, tiles_n, k_steps)


def tile_rows(spec: KernelSpec) -> int:
    return spec.block_rows * spec.cluster[0]


def _entries(spec: KernelSpec, work: Workload) -> int:
    return most_entries("m", work.groups, work.m, tile_rows(spec))


def schedules(
    spec: KernelSpec,
    work: Workload,
    gpu: Gpu,
    options: Options,
    longest: int | None = None,
    only: Split | None = None,
) -> Iterator[Schedule]:
    """Those that `options` allows, and in which no accumulator sums more of K than `longest`."""
    # A ragged K is split by cutting its groups.
    if longest is None or spec.ragged == "k" or work.k <= longest:
        return _schedules(spec, work, gpu, options, 1, only)
    parts = ceil_div(work.k, longest)
    found = _schedules(spec, work, gpu, options, parts, only)
    return (each for each in found if _parts(spec, work, each) >= parts)


def _parts(spec: KernelSpec, work: Workload, schedule: Schedule) -> int:
    """The fewest parts that any tile's K is split into."""
    if schedule.stream_k_workers and not schedule.whole_tiles:
        return schedule.stream_k_workers // tile_grid(spec, work, schedule).tiles
    return schedule.cluster_split


def _schedules(
    spec: KernelSpec, work: Workload, gpu: Gpu, options: Options, parts: int, only: Split | None
) -> Iterator[Schedule]:
    grid = tile_grid(spec, work)
    if not spec.uses_tma:
        yield Schedule(grid.tiles)
    elif spec.is_blackwell or is_variant(spec):
        whole, workers, tiles = _whole(spec, work, grid, gpu, options)
        sms = gpu.sms - options.sm_margin
        if tiles * spec.cluster_size <= MAX_BLOCKS and spec.cluster_size <= sms:
            found = _unsplit(spec, whole, workers, tiles, gpu, options)
            yield from (each for each in found if not only or each.is_dynamic == only.is_dynamic)
    else:
        for split in _cluster_splits(spec, work, grid, gpu, options, parts, only):
            for filling, each in _grids(spec, work, grid, gpu, options, split, only):
                yield from _with_split(spec, work, each, gpu, options, split, filling, only)


def _grids(
    spec: KernelSpec,
    work: Workload,
    widest: Grid,
    gpu: Gpu,
    options: Options,
    split: int,
    only: Split | None,
) -> Iterator[tuple[int, Grid]]:
    """Each distinct way to cut M, after its rule."""
    if spec.schedule != "swapped" or not only or only.filling == FEWEST:
        yield FEWEST, widest
    if spec.schedule != "swapped" or (only and only.filling == FEWEST):
        return
    workers = gpu.workers(spec.cluster_size * split, options.sm_margin)
    columns, last = work.batch * widest.tiles_n, widest.tiles_m
    for filling in [only.filling] if only else [FULL_WAVES, EXTRA_WAVE][: 1 + (split == 1)]:
        waves = ceil_div(widest.tiles, workers) + (filling == EXTRA_WAVE)
        # Rounding the tokens up may leave the last tiles empty.
        tokens = tile_tokens(spec, work.m, waves * workers // columns)
        tiles_m = ceil_div(work.m, tokens * spec.cluster[0])
        if only or tiles_m != last:
            yield filling, widest._replace(tiles=tiles_m * columns, tiles_m=(last := tiles_m))


def _whole(
    spec: KernelSpec, work: Workload, grid: Grid, gpu: Gpu, options: Options
) -> tuple[Schedule, int, int]:
    """The schedule that splits no tile, the workers that fit, and the most tiles."""
    # A launch must have room for the worst routing.
    tiles = _entries(spec, work) * grid.tiles_n if spec.ragged == "m" else grid.tiles
    workers = gpu.workers(spec.cluster_size, options.sm_margin)
    return Schedule(least(workers, tiles), *_raster(spec, work, grid), grid.tiles), workers, tiles


def _with_split(
    spec: KernelSpec,
    work: Workload,
    grid: Grid,
    gpu: Gpu,
    options: Options,
    split: int,
    filling: int,
    only: Split | None,
) -> Iterator[Schedule]:
    """With so many parts of K in a cluster."""
    whole, workers, tiles = _whole(spec, work, grid, gpu, options)
    blocks, sms = spec.cluster_size * split, gpu.sms - options.sm_margin
    if tiles * blocks > MAX_BLOCKS or not gpu.holds(blocks):
        return
    whole = replace(whole, filling=filling) if filling else whole
    if split > 1 or spec.schedule == "decode":
        # These blocks are not persistent, so only their number can keep SMs free.
        if not options.sm_margin or tiles * blocks <= sms:
            yield Schedule(
                tiles, whole.along_m, whole.swizzle, cluster_split=split, filling=filling
            )
    elif spec.cluster_size <= sms:
        if not only or only.is_even is None:
            yield whole
        if _can_split(spec) and not options.batch_invariant:
            yield from _stream_k(spec, grid, workers, whole, only)


def _unsplit(
    spec: KernelSpec, whole: Schedule, workers: int, tiles: int, gpu: Gpu, options: Options
) -> Iterator[Schedule]:
    """For at most so many tiles. A dynamic schedule starts clusters wherever there is room."""
    if not gpu.holds(spec.cluster_size):
        return
    if spec.scheduler == "streamk":
        # The sums and the locks of each block of two waves, and the padding of both arrays.
        words = 2 * workers * spec.cluster_size * (spec.block_rows * spec.tile[1] + 2) + 64
        if not (options.batch_invariant or options.sm_margin):
            yield replace(whole, workers=workers, partial_floats=words)
    elif not (
        options.sm_margin and (spec.scheduler or spec.dynamic_cluster or spec.schedule == "plain")
    ):
        yield whole
    if spec.family == "dsl" and tiles > workers and not options.sm_margin:
        yield replace(whole, workers=tiles, is_dynamic=True)


def _can_split(spec: KernelSpec) -> bool:
    if spec.ragged:
        return spec.schedule == "decode"
    return spec.family == "dsl" and spec.schedule != "pingpong"


def _cluster_splits(
    spec: KernelSpec,
    work: Workload,
    grid: Grid,
    gpu: Gpu,
    options: Options,
    parts: int,
    only: Split | None,
) -> Iterator[int]:
    if options.batch_invariant:
        split = invariant_split(spec, work.n, work.k, gpu, options, parts)
        tile_k = SCALE_BLOCK if spec.operation.is_quantized else INVARIANT_TILE_K
        if split == 1 or (spec.tile[2] == tile_k and split in _fitting_splits(spec)):
            yield split
        return
    if not only or only.in_cluster == 1:
        yield 1
    for split in _fitting_splits(spec):
        if (only and split != only.in_cluster) or grid.k_steps < 2 * split:
            continue
        # A split pays only within one wave, but a long sum may need one in any case.
        blocks = geometry(spec).resident_blocks if spec.family == "dsl" else 1
        if (split == parts) | (grid.tiles <= blocks * gpu.workers(spec.cluster_size * split)):
            yield split


def invariant_split(
    spec: KernelSpec, n: int, k: int, gpu: Gpu, options: Options, parts: int
) -> int:
    """The split is all that sets the order of a sum, so neither M nor the batch may enter it.

    It is at least `parts`, if a cluster can be that large.
    """
    # A margin needs persistent blocks, which cannot split in a cluster.
    is_able = spec.family == "dsl" and not (spec.is_blackwell or spec.epilogue.reads_matrices)
    if not is_able or options.sm_margin or spec.ragged:
        return 1
    columns, split = n * spec.epilogue.products, 1
    while split < MAX_CLUSTER and columns * split < INVARIANT_COLUMNS:
        split *= 2
    while split > 1 and (k < split * INVARIANT_LEAST_K or not gpu.holds(split)):
        split //= 2
    while split < parts <= MAX_CLUSTER and gpu.holds(2 * split):
        split *= 2
    return split


@cache
def _fitting_splits(spec: KernelSpec) -> tuple[int, ...]:
    """The numbers of parts, above 1, that the kernel can split K into within a cluster."""
    if not _can_split(spec):
        return ()
    shape, splits = geometry(spec), range(2, MAX_CLUSTER // spec.cluster_size + 1)
    # A block receives every part of the rows of its share of the warps, in its drained stages.
    of_warp = shape.accumulators * WARP_THREADS * 4
    room = shape.stages * shape.stage_bytes + shape.slack_bytes
    is_decode = spec.schedule == "decode"
    return tuple(x for x in splits if is_decode or round_up(shape.math_warps, x) * of_warp <= room)


def _stream_k(
    spec: KernelSpec, grid: Grid, workers: int, whole: Schedule, only: Split | None
) -> Iterator[Schedule]:
    """Stream-K over the last wave's tiles: with as many workers for each, or with all workers."""
    split = grid.tiles % workers
    if (only and only.is_even is None) or not split:
        return
    if split * grid.k_steps * workers > MAX_STEP_PRODUCT:
        return
    usable = least(workers, split * MAX_WORKERS_PER_TILE, split * grid.k_steps // LEAST_SHARE)
    even = usable // split * split
    if only:
        counts = [even if only.is_even else usable]
    else:
        counts = [even] if even == usable else [even, usable]
    for count in counts:
        if count > split:
            yield replace(
                whole,
                workers=most(whole.workers, count),
                whole_tiles=grid.tiles - split,
                stream_k_workers=count,
                partial_floats=(count + split) * spec.cluster_size * spec.tile[0] * spec.tile[1],
                counter_words=split * spec.cluster_size * geometry(spec).math_warps,
            )


def _raster(spec: KernelSpec, work: Workload, grid: Grid) -> tuple[bool, int]:
    if spec.schedule == "swapped":
        return False, grid.tiles_m
    if spec.family == "cutlass" and spec.ragged:
        return work.m // (work.groups if spec.ragged == "m" else 1) < work.n, 1
    if spec.family == "cutlass":
        # CUTLASS pads both axes of the grid to a multiple of its swizzle, so that must divide both.
        return work.m < work.n, gcd(8, grid.tiles_m, grid.tiles_n)
    along_m = work.n <= (work.m // work.groups if spec.ragged == "m" else work.m)
    breadth = grid.tiles_n if along_m else grid.tiles_m
    wanted = max(
        1, SWIZZLE_WIDTH // (spec.tile[1] * spec.cluster[1] if along_m else tile_rows(spec))
    )
    return along_m, ceil_div(breadth, ceil_div(breadth, wanted))
