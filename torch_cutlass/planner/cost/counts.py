"""What a launch of a Hopper kernel asks of the GPU, counted without regard to speed."""

from dataclasses import replace
from functools import cache
from math import ceil
from typing import NamedTuple

from ...catalog.dtypes import DTYPES
from ...catalog.epilogues.nodes import TRANSCENDENTAL
from ...catalog.epilogues.stages import stages
from ...catalog.geometry import (
    WARP_GROUP_THREADS,
    WGMMA_ROWS,
    Geometry,
    geometry,
    moves_edges,
    narrowed,
    tile_tokens,
)
from ...catalog.quantized import BLOCKWISE, GROUPWISE
from ...catalog.spec import KernelSpec
from ..gpus import Gpu
from ..grouping import filled_groups
from ..matrices import LINE_BYTES, ceil_div
from ..schedules import TRIANGULAR, Grid, Schedule, Workload, tile_grid, tile_rows

# An SM multiplies this many elements of the result by one byte of K in a cycle, in any type.
MMA_RATE = 4096
# An operand stays cached if it fits in this much of L2, whose two halves each keep a copy.
L2_SHARE = 0.4
# Beside a main loop, a chunk of the epilogue lasts as long as one K step of a tile this large.
CHUNK_ELEMENTS = 128 * 160
# The elements of a chunk in all of a block's warps.
SWAPPED_CHUNK = 128 * 32
# Pingpong hides this many times as much of an FP32 epilogue. From four timed at 8192 x 4096 x 1024.
FP32_SHARE = 1.7
# A warp group that both multiplies and finishes has this share of the time for finishing.
DEFERRED_SHARE = 0.6
# An epilogue that spills takes this many times as long. From one timed at 65536 x 768 x 2048.
SPILL_FACTOR = 3
# Cheap nodes that take as long as an activation.
NODES_PER_ACTIVATION = 12
# Loading a quantization group's scale and zero point costs as much as expanding so many weights.
SCALE_OVERHEAD = 14
# Below this K, blocks that drift apart still ask for the same few lines of a narrow operand.
SPREADING_K = 512


class Counts(NamedTuple):
    """Traffic counts lines of 128 bytes. Times are at the peak bandwidth of memory."""

    # One K step of one block.
    mma_cycles: float
    smem_reads: float
    smem_writes: float
    l2_reads: float
    # Lines that an unaligned row makes it read twice.
    straddles: float
    # Lines outside the matrices. TMA is slower to fill these with zeros than to read real ones.
    outside: float
    # The share of a tile's K that lies outside them.
    padded_depth: float
    # Rows along K that end early, weighted by how early. TMA is slowest on these.
    short_rows: float
    # From all SMs for one line, which L2 serves in turn. Each row of a narrow operand is a request.
    line_requests: float
    stages: float
    # What quantized operands add to a step. A warp group does these one after another: its share
    # of the MMAs, its waits for them, and the values that each thread works on in between.
    warp_group_cycles: float
    pieces: float
    promoted: float
    scaled_in_blocks: float
    scaled_singly: float
    expanded: float
    # Warp groups on the SM that fill each other's waits, in a block and as blocks.
    warp_groups: float
    overlap: float
    # The blocks missing from the busiest SM's last wave, as a share of all its blocks.
    odd_wave: float
    # Whether it takes half an SM, and so has half as many loads in flight.
    is_half_size: float
    # The block with the most to do.
    steps: float
    tiles: float
    tile_changes: float
    tile_elements: float
    # Whether its stores take half a line at a time, and whether rows start off the lines.
    has_narrow_stores: float
    straddles_result: float
    # Tiles whose plain epilogue no main loop hides, and the same in chunks of a longer epilogue.
    exposed_tiles: float
    exposed_chunks: float
    # The whole launch.
    mean_steps: float
    dram_seconds: float
    # Of those, for the results, and for each operand if several clusters ask for it at once.
    write_seconds: float
    contended_a: float
    contended_b: float
    # Whether its blocks must wait for room until those of the previous kernel leave.
    starts_late: float
    # If they start late, the share of the block slots that they leave empty. They then load some
    # parts of the chip more than others.
    unevenness: float
    # How likely two of its blocks are to land on one SM while another has none.
    crowding: float
    # The share of its waves that is missing from the last.
    tail: float
    # The share of the SMs that it uses.
    occupancy: float
    has_peers: float
    has_many_peers: float
    has_bias: float
    is_pingpong: float
    is_one_warp_group: float
    has_two_strips: float
    is_cutlass: float
    is_grouped: float
    # The parts of a split-K in a cluster, and the stream-K workers of each split tile.
    parts: float
    workers_per_tile: float
    # The share of the busiest block's steps that it takes out of step with its neighbours.
    shared_steps: float
    shares_unevenly: float
    partial_seconds: float
    # What workers that are out of step read for themselves, as far as L2 cannot keep it for others.
    unshared_seconds: float


def count_work(spec: KernelSpec, work: Workload, schedule: Schedule, gpu: Gpu) -> Counts:
    grid = tile_grid(spec, work, schedule)
    if spec.schedule == "swapped":
        spec = narrowed(spec, tile_tokens(spec, work.m, grid.tiles_m))
    shape = _shape(spec)
    (tile_m, tile_n, tile_k), (cluster_m, cluster_n, _) = spec.tile, spec.cluster
    is_decode, parts = spec.schedule == "decode", schedule.cluster_split
    a_lines, b_lines = (tile_k * size / LINE_BYTES for size in _element_bytes(spec))
    column_lines, row_lines = (a_lines, b_lines) if spec.swaps_operands else (b_lines, a_lines)
    width = shape.promoted_columns or shape.mma_columns
    mma_cycles = tile_m * tile_n * a_lines * LINE_BYTES / MMA_RATE
    is_staged = spec.family == "dsl" and not spec.swaps_operands
    is_mixed = spec.op == "mixed_gemm"
    promoted = spec.promotes * shape.accumulators * a_lines
    tiles_m, tiles_n = grid.tiles_m, grid.tiles_n
    if spec.op == TRIANGULAR:
        tiles_m = tiles_n = ceil_div(work.m, tile_rows(spec))
    a_inside = a_lines * work.m / (tiles_m * cluster_m)
    if spec.ragged == "m":
        # The next group's rows are loaded in place of missing ones.
        a_inside = a_lines * tile_m
    b_inside = b_lines * work.n * spec.epilogue.products / (tiles_n * cluster_n)
    if spec.schedule == "swapped" or moves_edges(spec):
        # A tile at an edge loads from inside the matrices.
        a_inside = a_lines * min(work.m, tile_m)
        b_inside = b_lines * min(work.n * spec.epilogue.products, tile_n)
    a_reads, b_reads = a_inside / cluster_n, b_inside / cluster_m

    split_tiles = grid.tiles - schedule.whole_tiles if schedule.stream_k_workers else 0
    shared_steps = ceil_div(split_tiles * grid.k_steps, schedule.stream_k_workers or 1)
    blocks = (grid.tiles if is_decode else schedule.workers) * spec.cluster_size * parts
    resident = gpu.workers(spec.cluster_size * parts)
    if is_decode or parts > 1:
        tiles = ceil_div(grid.tiles, resident)
        steps = tiles * ceil_div(grid.k_steps, parts)
    else:
        tiles = ceil_div(schedule.whole_tiles, schedule.workers)
        steps = tiles * grid.k_steps + shared_steps
        tiles += split_tiles > 0
    waves = (grid.tiles if is_decode else schedule.workers) / resident
    copies = 0 if spec.ragged else work.batch
    a_seconds, b_seconds = (copies * x / gpu.bandwidth for x in _operand_bytes(spec, work))
    is_uneven = split_tiles > 0 and schedule.stream_k_workers % split_tiles != 0
    unshared = split_tiles * spec.cluster_size * grid.k_steps * (a_reads + b_reads) * LINE_BYTES
    padding = 0 if spec.ragged else grid.k_steps - work.k / spec.stored_k
    along_k = a_reads * (spec.layout[0] == "r") + b_reads * (spec.layout[1] == "c")
    starts_late = 2 * waves > shape.resident_blocks
    exposed_tiles, exposed_chunks = _exposed_epilogues(spec, work, grid, tiles, parts)
    return Counts(
        mma_cycles=mma_cycles,
        smem_reads=tile_m * tile_n * (column_lines / WGMMA_ROWS + row_lines / width),
        smem_writes=shape.stage_bytes / LINE_BYTES,
        l2_reads=a_reads + b_reads,
        straddles=a_reads * work.straddling[0] + b_reads * work.straddling[1],
        outside=tile_m * a_lines / cluster_n + tile_n * b_lines / cluster_m - a_reads - b_reads,
        padded_depth=padding / grid.k_steps,
        short_rows=along_k * padding**2 / grid.k_steps,
        line_requests=_line_requests(spec, work, grid, resident),
        stages=shape.stages * min(shape.resident_blocks, tiles),
        warp_group_cycles=(spec.promotes or is_mixed) * mma_cycles / shape.math_warp_groups,
        pieces=promoted / (width / 2),
        promoted=promoted,
        scaled_in_blocks=promoted * (spec.scale_block == BLOCKWISE),
        scaled_singly=promoted * (spec.scale_block == GROUPWISE),
        expanded=is_mixed * _expanded(spec),
        warp_groups=shape.math_warp_groups,
        overlap=tiles / ceil_div(tiles, shape.resident_blocks),
        odd_wave=(tiles > 1) * (-tiles % shape.resident_blocks) / tiles,
        is_half_size=shape.resident_blocks > 1,
        steps=steps,
        tiles=tiles,
        tile_changes=(tiles - 1) * (spec.schedule != "pingpong"),
        tile_elements=min(tile_m, work.m) * tile_n if is_decode else tile_m * tile_n,
        has_narrow_stores=is_staged and shape.wide_columns < 64,
        straddles_result=work.n * 2 % LINE_BYTES != 0,
        exposed_tiles=exposed_tiles,
        exposed_chunks=exposed_chunks,
        mean_steps=grid.tiles * spec.cluster_size * grid.k_steps / gpu.sms,
        dram_seconds=dram_bytes(spec, work, schedule, grid, gpu) / gpu.bandwidth,
        write_seconds=work.batch * work.m * work.n * work.epilogue_bytes / gpu.bandwidth,
        contended_a=a_seconds * (1 - 1 / min(tiles_n, 4)),
        contended_b=b_seconds * (1 - 1 / min(tiles_m, 4)),
        starts_late=starts_late,
        unevenness=starts_late * max(0, 1 - blocks / (gpu.sms * shape.resident_blocks)),
        crowding=max(0, 2 * waves - 1) if shape.resident_blocks > 1 and waves <= 1 else 0,
        tail=1 - waves / ceil(waves) if waves > 1 else 0,
        occupancy=min(1, blocks / gpu.sms),
        has_peers=spec.cluster_size > 1,
        has_many_peers=spec.cluster_size > 2,
        has_bias=work.has_bias,
        is_pingpong=spec.schedule == "pingpong",
        has_two_strips=shape.strips > 1 and spec.schedule != "pingpong",
        is_one_warp_group=shape.math_warp_groups == 1,
        is_cutlass=spec.family == "cutlass",
        is_grouped=spec.ragged == "m",
        parts=parts,
        workers_per_tile=schedule.stream_k_workers / (split_tiles or 1),
        shared_steps=shared_steps / steps,
        shares_unevenly=is_uneven,
        unshared_seconds=is_uneven
        * unshared
        * min(1, unshared / (4 * gpu.l2_bytes + 1))
        / gpu.bandwidth,
        partial_seconds=4
        * schedule.stream_k_workers
        * spec.cluster_size
        * tile_m
        * tile_n
        / gpu.bandwidth,
    )


def best_step(spec: KernelSpec) -> Counts:
    """Of a launch that loses nothing at edges, and keeps every SM full."""
    blocks = _shape(spec).resident_blocks
    gpu = Gpu("", spec.arch, spec.cluster_size, l2_bytes=0, bandwidth=1)
    work = Workload(blocks, tile_rows(spec), spec.block_columns * spec.cluster[1], spec.stored_k, 2)
    work = replace(work, groups=1) if spec.ragged else work
    return count_work(spec, work, Schedule(1, whole_tiles=blocks), gpu)


def least_dram_bytes(spec: KernelSpec, work: Workload) -> float:
    return work.batch * (sum(_operand_bytes(spec, work)) + work.m * work.n * work.epilogue_bytes)


def _operand_bytes(spec: KernelSpec, work: Workload) -> tuple[float, float]:
    a_size, b_size = _element_bytes(spec)
    return work.m * work.k * a_size, work.n * work.k * b_size * spec.epilogue.products


def _line_requests(spec: KernelSpec, work: Workload, grid: Grid, resident: int) -> float:
    of_a = (spec.layout[0] == "c") * min(grid.tiles_n, resident) / work.m
    of_b = (spec.layout[1] == "r") * min(grid.tiles_m, resident) / work.n
    # Rows past a K that is shorter than the tile are never asked for.
    sharing = max(1, min(SPREADING_K / work.k, SPREADING_K * work.k / spec.tile[2] ** 2))
    return sharing * max(of_a, of_b) * LINE_BYTES / spec.operand.bytes


def _expanded(spec: KernelSpec) -> float:
    """The weights that a thread expands in a K step, with their scales counted as more weights."""
    rows = geometry(spec).mma_rows / WARP_GROUP_THREADS
    group = spec.scale_block[2] if spec.scale_block else spec.tile[2]
    return rows * spec.tile[2] * (1 + SCALE_OVERHEAD / group)


@cache
def _element_bytes(spec: KernelSpec) -> tuple[float, float]:
    """Bytes of `a` and of `b` for each unit of a workload's K, which counts FP4 in pairs."""
    values = spec.tile[2] // spec.stored_k
    return values * spec.operand.bits / 8, values * DTYPES[spec.dtype_b].bits / 8


@cache
def _shape(spec: KernelSpec) -> Geometry:
    """CUTLASS divides a tile as our kernels do, but defers no part of an epilogue."""
    shape = geometry(spec)
    return shape if spec.family == "dsl" else replace(shape, deferred_chunks=0)


@cache
def _arithmetic(spec: KernelSpec) -> float:
    """The work of an epilogue that runs in FP32, in units of one activation."""
    nodes = [node for node in spec.epilogue.nodes if node.args]
    slow = sum(node.op in TRANSCENDENTAL or node.op.startswith("activate") for node in nodes)
    return slow + (len(nodes) + len(spec.epilogue.reductions)) / NODES_PER_ACTIVATION


def _exposed_epilogues(
    spec: KernelSpec, work: Workload, grid: Grid, tiles: int, parts: int
) -> tuple[float, float]:
    shape = _shape(spec)
    if spec.schedule == "decode":
        return 0, 0
    if spec.schedule == "swapped":
        # Only 16-bit results with no matrix to read leave by TMA.
        is_turned = work.epilogue_bytes == 2 and work.tma_stores
        passes = (not is_turned) * work.epilogue_bytes + bool(work.activation)
        return tiles, tiles * passes * spec.tile[0] * spec.block_columns / SWAPPED_CHUNK
    is_fp32 = not stages(spec.epilogue).can_defer
    arithmetic = _arithmetic(spec) * shape.chunk_columns / 32 if is_fp32 else bool(work.activation)
    is_plain = work.epilogue_bytes == 2 and work.tma_stores and not arithmetic
    # `c` and an FP32 result go straight from the accumulators.
    can_defer = parts == 1 and (work.epilogue_bytes == 2 or work.activation is not None)
    is_deferred = can_defer and shape.deferred_chunks >= shape.chunks - 1
    if is_plain or spec.family == "cutlass":
        is_hidden = spec.schedule == "pingpong" or (is_deferred and grid.k_steps > shape.chunks)
        return (1 + (0 if is_hidden else tiles - 1)) * work.epilogue_bytes / 2, 0

    # Without TMA, all warps wait for the same path to memory.
    stores = 1 if work.tma_stores else max(2, shape.math_warp_groups)
    per_chunk = work.epilogue_bytes / 2 * stores + arithmetic
    chunks = shape.chunks * per_chunk
    if spec.ragged and spec.epilogue.reductions and shape.deferred_chunks < shape.chunks:
        # The experts' gate gradient, in its widest tile.
        return 0, SPILL_FACTOR * tiles * chunks
    hidden = grid.k_steps * spec.tile[0] * spec.tile[1] / CHUNK_ELEMENTS
    of_pingpong = FP32_SHARE if is_fp32 else 1
    share = of_pingpong if spec.schedule == "pingpong" else DEFERRED_SHARE * is_deferred
    return 0, chunks + (tiles - 1) * max(0, chunks - share * hidden)


def dram_bytes(spec: KernelSpec, work: Workload, schedule: Schedule, grid: Grid, gpu: Gpu) -> float:
    """Each sweep of the raster streams one operand, and each wave the other unless it is cached."""
    a_bytes, b_bytes = _operand_bytes(spec, work)
    results = work.batch * work.m * work.n * work.epilogue_bytes
    if spec.ragged:
        # A group's operands stay cached.
        weights = filled_groups(work.groups, work.m) if spec.ragged == "m" else 1
        return a_bytes + weights * b_bytes + results
    streamed, panel = (a_bytes, b_bytes) if schedule.along_m else (b_bytes, a_bytes)
    breadth = grid.tiles_n if schedule.along_m else grid.tiles_m
    groups, cached = ceil_div(breadth, schedule.swizzle), L2_SHARE * gpu.l2_bytes
    waves = grid.tiles / work.batch / schedule.workers
    if spec.schedule != "decode" and waves > 1:
        streamed *= min(groups, waves) if streamed > cached else 1
        panel *= max(1, waves / groups) if panel / groups > cached else 1
    return work.batch * (streamed + panel) + results
