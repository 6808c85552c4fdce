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
from .implicit_gemm import ImplicitGemm, pixels_of, taps_of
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


def split_of(
    conv: ImplicitGemm, spec: KernelSpec, pixels: int, gpu: Gpu, sms: int
) -> tuple[int, int]:
    """The splits of a weight gradient's pixels, and the steps in each.

    They fill the GPU once, or as often as a long sum needs.
    """
    slots = TILES_TO_AN_SM.get(spec.schedule, 1) * sms
    steps = ceil_div(pixels, spec.tile[2])
    depth = conv.channels * prod(conv.weight.shape[SPACE])
    sums = Sums(conv.groups, conv.filters, depth, max(1, pixels), conv.weight.dtype)
    least = min(ceil_div(pixels, longest_chain(spec, sums, gpu)), _room_for_parts(conv, spec))
    filling = max(1, slots // _weight_tiles(conv, spec))
    wanted = min(round_up(max(1, least), filling), steps // FEWEST_SPLIT_STEPS, MOST_SPLITS)
    each = ceil_div(steps, max(1, wanted))
    return ceil_div(steps, each) if each else 1, each


def estimate(conv: ImplicitGemm, spec: KernelSpec, gpu: Gpu, options: Options) -> float:
    """In seconds. The input's copy is left out, since nearly every kernel would need it."""
    sms, (m, n, k) = gpu.workers(1, options.sm_margin), spec.tile
    batch = TYPICAL_BATCH if options.batch_invariant else conv.batch
    if conv.is_weight_gradient:
        splits, steps = split_of(conv, spec, batch * pixels_of(conv.launches[0]), gpu, sms)
        parts_bytes = 2 * splits * conv.part_size(spec) * spec.accumulator.bytes
        product = _launch_seconds(spec, splits * _weight_tiles(conv, spec), steps, sms)
        return product + LAUNCH_SECONDS + parts_bytes / gpu.bandwidth
    seconds, across = 0.0, conv.groups * ceil_div(conv.filters, n)
    alike = Counter((pixels_of(launch), taps_of(launch)) for launch in conv.launches)
    for (pixels, taps), count in alike.items():
        tiles, steps = across * ceil_div(batch * pixels, m), ceil_div(conv.depth(spec, taps), k)
        seconds += count * _launch_seconds(spec, tiles, steps, sms)
    weight = swapped(conv.weight) if pass_of(spec) == "dgrad" else conv.weight
    copied = [] if suits(weight, spec) else [prod(weight.shape)]
    if spec.uses_tma and not (conv.form.channels_last and conv.filters % 8 == 0):
        copied.append(batch * prod(conv.y.shape[OUTER + 1 :]))
    if run_of(spec) > 1:
        copied.append(batch * prod(conv.x.shape[OUTER + 1 :]))
    size = conv.x.dtype.bytes
    return seconds + sum(LAUNCH_SECONDS + 2 * count * size / gpu.bandwidth for count in copied)


def _room_for_parts(conv: ImplicitGemm, spec: KernelSpec) -> int:
    return (MAX_SPLIT_BYTES - 1) // max(1, conv.part_size(spec) * spec.accumulator.bytes)


def _weight_tiles(conv: ImplicitGemm, spec: KernelSpec) -> int:
    depth = conv.depth(spec, prod(conv.weight.shape[SPACE]))
    return conv.groups * ceil_div(conv.filters, spec.tile[0]) * ceil_div(depth, spec.tile[1])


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
