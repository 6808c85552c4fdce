"""Estimates from the hardware's rates. They only rank kernels, and were fitted to nothing."""

from collections import Counter
from math import prod

from ...catalog.conv.tables import DIRECT, pass_of, rank_of, run_of, stage_bytes
from ...catalog.spec import KernelSpec
from ..gemm.long_sums import Sums, longest_chain
from ..gemm.split_k import MAX_SPLIT_BYTES
from ..gpus import Gpu
from ..matrices import ceil_div, round_up
from ..problem import Options
from .implicit_gemm import Task, pixels_of, taps_of
from .tensors import OUTER, SPACE, suits, swapped

CYCLES_A_SECOND = 1.7e9
LAUNCH_SECONDS = 3e-6
# What an SM does in a cycle: multiplications with WGMMA and without, bytes loaded, results stored.
WGMMA_RATE = 2048
WARP_RATES = {4: 1800, 8: 1800, 16: 900, 32: 100, 64: 60}  # By the operands' bits.
TMA_BYTES, GATHER_BYTES = 56, 24
HOPPER_RESULTS, SM80_RESULTS = 12, 3
DIRECT_RATE, DIRECT_RESULTS = 4, 1
# A direct kernel's thread waits for each load.
DIRECT_STEP_CYCLES = 100
# SM80-style blocks, and direct threads, need neighbours on their SM to hide their loads.
TILES_TO_AN_SM = {"tensorop": 2, "simt": 2, DIRECT: 2048}
# One thread adds up all of an element's parts.
FEWEST_SPLIT_STEPS, MOST_SPLITS = 4, 1024
# Stands for every batch under `batch_invariant`.
TYPICAL_BATCH = 32


def workers(gpu: Gpu, options: Options) -> int:
    return gpu.workers(1, options.sm_margin)


def split_of(task: Task, spec: KernelSpec, pixels: int, gpu: Gpu, sms: int) -> tuple[int, int]:
    """The splits of a weight gradient's pixels, and the steps in each.

    They fill the GPU once, or as often as a long sum needs.
    """
    slots = TILES_TO_AN_SM.get(spec.schedule, 1) * sms
    steps = ceil_div(pixels, spec.tile[2])
    depth = task.channels * prod(task.weight.shape[SPACE])
    sums = Sums(task.groups, task.filters, depth, max(1, pixels), task.weight.dtype)
    least = min(ceil_div(pixels, longest_chain(spec, sums, gpu)), _room_for_parts(task, spec))
    filling = max(1, slots // _weight_tiles(task, spec))
    wanted = min(round_up(max(1, least), filling), steps // FEWEST_SPLIT_STEPS, MOST_SPLITS)
    each = ceil_div(steps, max(1, wanted))
    return ceil_div(steps, each) if each else 1, each


def estimate(task: Task, spec: KernelSpec, gpu: Gpu, options: Options) -> float:
    """In seconds. The input's copy is left out, since nearly every kernel would need it."""
    sms, (m, n, k) = workers(gpu, options), spec.tile
    batch = TYPICAL_BATCH if options.batch_invariant else task.batch
    if task.is_weight_gradient:
        splits, steps = split_of(task, spec, batch * pixels_of(task.launches[0]), gpu, sms)
        parts_bytes = 2 * splits * task.part_size(spec) * spec.accumulator.bytes
        product = _launch_seconds(spec, splits * _weight_tiles(task, spec), steps, sms)
        return product + LAUNCH_SECONDS + parts_bytes / gpu.bandwidth
    seconds, across = 0.0, task.groups * ceil_div(task.filters, n)
    alike = Counter((pixels_of(launch), taps_of(launch)) for launch in task.launches)
    for (pixels, taps), count in alike.items():
        tiles, steps = across * ceil_div(batch * pixels, m), ceil_div(task.depth(spec, taps), k)
        seconds += count * _launch_seconds(spec, tiles, steps, sms)
    weight = swapped(task.weight) if pass_of(spec) == "dgrad" else task.weight
    copied = [] if suits(weight, spec) else [prod(weight.shape)]
    if spec.uses_tma and not (task.form.channels_last and task.filters % 8 == 0):
        copied.append(batch * prod(task.y.shape[OUTER + 1 :]))
    if run_of(spec) > 1:
        copied.append(batch * prod(task.x.shape[OUTER + 1 :]))
    size = task.x.dtype.bytes
    return seconds + sum(LAUNCH_SECONDS + 2 * count * size / gpu.bandwidth for count in copied)


def _room_for_parts(task: Task, spec: KernelSpec) -> int:
    return (MAX_SPLIT_BYTES - 1) // max(1, task.part_size(spec) * spec.accumulator.bytes)


def _weight_tiles(task: Task, spec: KernelSpec) -> int:
    depth = task.depth(spec, prod(task.weight.shape[SPACE]))
    return task.groups * ceil_div(task.filters, spec.tile[0]) * ceil_div(depth, spec.tile[1])


def _launch_seconds(spec: KernelSpec, tiles: int, steps: int, sms: int) -> float:
    waves, results = ceil_div(tiles, sms), spec.tile[0] * spec.tile[1]
    if spec.uses_tma:
        rates = WGMMA_RATE, TMA_BYTES, HOPPER_RESULTS
    elif spec.schedule == DIRECT:
        rates = DIRECT_RATE, TMA_BYTES, DIRECT_RESULTS
    else:
        rates = WARP_RATES[spec.operand.bits], GATHER_BYTES, SM80_RESULTS
    products = steps * max(prod(spec.tile) / rates[0], stage_bytes(spec) / rates[1])
    stores = results / rates[2]
    hidden = (waves - 1) * min(products, stores) if spec.schedule == "pingpong" else 0
    cycles = waves * (products + stores) - hidden
    if spec.schedule == DIRECT:
        cycles = max(cycles, steps * DIRECT_STEP_CYCLES)
    # A third axis takes a little more arithmetic.
    return LAUNCH_SECONDS + cycles * (1.02 if rank_of(spec) == 3 else 1) / CYCLES_A_SECOND
