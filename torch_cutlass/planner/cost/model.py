"""How long a launch takes.

A Hopper kernel is held back by its busiest block, by memory, or by the power limit, which makes
time follow the energy spent. The estimate is a soft maximum of the three, plus what comes before
and after the main loop. `python -m bench.costs` measures, fits and checks the coefficients.
"""

from dataclasses import dataclass, replace
from functools import cache

from ...catalog.spec import KernelSpec
from ..gpus import Gpu
from ..matrices import ceil_div
from ..schedules import Schedule, Workload, tile_rows
from .blackwell import blackwell_seconds
from .counts import Counts, best_step, count_work, least_dram_bytes
from .sm80 import sm80_style_cycles

CYCLES_PER_SECOND = 1.8e9
ELEMENTWISE_START_SECONDS = 1.5e-6
ELEMENTWISE_EFFICIENCY = 0.8


# The fit covers plain products of our own family. This was read from timelines of single kernels.
CHUNK_CYCLES = 450
# Estimates: CUTLASS's kernels have no dependent launch, and time a little slower on large shapes.
CUTLASS_START_CYCLES = 3000
CUTLASS_SLOWDOWN = 0.02
# Workers at different places in K lose a third of this on average, but erratically.
UNEVEN_SLOWDOWN = 0.2
# For each value that is promoted with a block's scale. From one tile timed with and without them.
BLOCK_SCALE_CYCLES = 0.6


@dataclass(frozen=True)
class QuantizedCosts:
    """Cycles that the warp groups spend on quantized operands. None apply to 16-bit ones."""

    piece: float = 80.9
    promoted: float = 1.41
    scaled_in_blocks: float = 0.28
    scaled_singly: float = 3.06
    expanded: float = 3.18
    chain_work: float = 1.38
    shared_mma: float = 0.784
    shared_piece: float = 120
    paired: float = 1.15
    packed: float = 0.258
    tile_element: float = 0.0352

    def step(self, c: Counts) -> float:
        """A K step is bound by one warp group's chain of work, or by the units that all share."""
        work = (
            self.scaled_in_blocks * c.scaled_in_blocks
            + self.scaled_singly * c.scaled_singly
            + self.expanded * c.expanded
        )
        chain = c.warp_group_cycles + self.piece * c.pieces + self.promoted * c.promoted
        shared = self.shared_mma * c.warp_group_cycles + self.shared_piece * c.pieces + work
        # Blocks of a last wave, and clusters of over two, land on one SM while another idles.
        shared *= 1 + self.paired * c.odd_wave + self.packed * c.crowding * (c.parts > 2)
        return _soft_maximum(
            10, (chain + self.chain_work * work) / c.overlap, c.warp_groups * shared
        )

    def exposed(self, c: Counts) -> float:
        """What nothing hides: longer epilogues than a 16-bit kernel's, and block scales."""
        epilogues = self.tile_element * c.tile_elements * c.exposed_tiles * (c.promoted > 0)
        return epilogues + BLOCK_SCALE_CYCLES * c.scaled_in_blocks * c.steps


QUANTIZED_COSTS = QuantizedCosts()


@dataclass(frozen=True)
class PersistentCosts:
    """Cycles for each unit of the Counts, or plain factors. The fit passes arrays of counts."""

    straddle: float = 0.804
    outside: float = 4.2
    mma: float = 1.23
    smem_read: float = 0.033
    smem_write: float = 1.87
    l2_read: float = 0.777
    latency: float = 2250
    tile_change: float = 890
    dram: float = 1.02
    uneven_dram: float = 0.573
    outside_dram: float = 0.0718
    mma_energy: float = 0.00677
    smem_energy: float = 0.249
    l2_energy: float = 1.85
    dram_energy: float = 0.0794
    sharpness: float = 3.46
    power_sharpness: float = 4.86
    start: float = 3130
    late_start: float = 922
    peers: float = 116
    exposed_element: float = 0.0177
    part: float = 308
    sent_element: float = 0.266
    shared_element: float = 0.0964
    uneven_sharing: float = 30.3
    partials: float = 0.18

    def step(self, c: Counts, quantized: QuantizedCosts | None) -> tuple[float, float]:
        """The cycles of one K step, and its energy."""
        l2 = c.l2_reads + self.straddle * c.straddles + self.outside * c.outside
        smem = self.smem_read * c.smem_reads + self.smem_write * c.smem_writes
        bounds = (self.mma * c.mma_cycles, smem, self.l2_read * l2, self.latency / c.stages)
        energy = (
            self.mma_energy * c.mma_cycles
            + self.smem_energy * (c.smem_reads + c.smem_writes)
            + self.l2_energy * l2
        )
        return _soft_maximum(10, *bounds, quantized.step(c) if quantized else 0), energy

    def least_cycles(self, step: tuple[float, float], steps: float, dram: float) -> float:
        unthrottled = _soft_maximum(self.sharpness, steps * step[0], dram * self.dram)
        energy = self.dram_energy * dram + steps * step[1]
        return self.start + _soft_maximum(self.power_sharpness, unthrottled, energy)

    def seconds(self, c: Counts, quantized: QuantizedCosts | None = QUANTIZED_COSTS) -> float:
        step, step_energy = self.step(c, quantized)
        busiest = c.steps * step + self.tile_change * c.tile_changes
        dram = c.dram_seconds * CYCLES_PER_SECOND
        padding = self.outside_dram * c.outside / c.smem_writes
        memory = dram * (self.dram + self.uneven_dram * c.unevenness + padding)
        energy = self.dram_energy * dram + c.mean_steps * step_energy
        unthrottled = _soft_maximum(self.sharpness, busiest, memory)
        main = _soft_maximum(self.power_sharpness, unthrottled, energy)

        start = self.start + self.late_start * c.starts_late + self.peers * c.has_peers
        epilogue = (
            self.exposed_element * c.tile_elements * c.exposed_tiles
            + CHUNK_CYCLES * c.exposed_chunks
            + (quantized.exposed(c) if quantized else 0)
        )
        in_cluster = self.part * c.parts * (c.parts > 1) + self.sent_element * c.tile_elements * (
            1 - 1 / c.parts
        )
        in_workspace = (
            self.shared_element * c.tile_elements * c.workers_per_tile
            + self.uneven_sharing * c.shares_unevenly
            + UNEVEN_SLOWDOWN * c.shares_unevenly * c.shared_steps * main
            + self.partials * c.partial_seconds * CYCLES_PER_SECOND
        )
        cutlass = c.is_cutlass * (CUTLASS_START_CYCLES + CUTLASS_SLOWDOWN * main)
        return (start + main + epilogue + in_cluster + in_workspace + cutlass) / CYCLES_PER_SECOND


@dataclass(frozen=True)
class DecodeCosts:
    """Likewise for the decode kernel, which never meets the power limit."""

    straddle: float = 1.04
    outside: float = 1.1
    smem_read: float = 1.7
    l2_read: float = 1.17
    latency: float = 1870
    crowding: float = 0.405
    tile_change: float = 791
    dram: float = 0.759
    uneven_dram: float = 0.178
    tail_dram: float = 0.0561
    l2_traffic: float = 1.42
    sharpness: float = 2.5
    start: float = 2740
    late_start: float = 1750
    uneven_start: float = 75
    split: float = 685
    part: float = 195
    element: float = 0.149

    def step(self, c: Counts, quantized: QuantizedCosts | None) -> tuple[float, float]:
        """The cycles of one K step, and those of its traffic through L2."""
        l2 = c.l2_reads + self.straddle * c.straddles + self.outside * c.outside
        bounds = self.smem_read * c.smem_reads, self.l2_read * l2, self.latency / c.stages
        return _soft_maximum(
            10, *bounds, quantized.step(c) if quantized else 0
        ), self.l2_traffic * l2

    def least_cycles(self, step: tuple[float, float], steps: float, dram: float) -> float:
        memory = self.dram * dram + steps * step[1]
        return self.start + _soft_maximum(self.sharpness, steps * step[0], memory)

    def seconds(self, c: Counts, quantized: QuantizedCosts | None = QUANTIZED_COSTS) -> float:
        step, traffic = self.step(c, quantized)
        busiest = (
            c.steps * step * (1 + self.crowding * c.crowding) + self.tile_change * c.tile_changes
        )
        dram = self.dram + self.uneven_dram * c.unevenness + self.tail_dram * c.tail
        memory = dram * c.dram_seconds * CYCLES_PER_SECOND + c.mean_steps * traffic
        start = self.start + self.late_start * c.starts_late + self.uneven_start * c.unevenness
        end = (c.parts > 1) * (
            self.split + self.part * c.parts
        ) + self.element * c.tile_elements / c.parts
        return (start + _soft_maximum(self.sharpness, busiest, memory) + end) / CYCLES_PER_SECOND


Costs = PersistentCosts | DecodeCosts
COSTS: tuple[Costs, Costs] = (PersistentCosts(), DecodeCosts())
# Quantized weights come in shorter rows and with scales, and keep the math warps busier.
QUANTIZED_DECODE_COSTS = DecodeCosts(
    straddle=0.632,
    outside=1.55,
    smem_read=1.87,
    l2_read=1.16,
    latency=2150,
    crowding=0.0504,
    tile_change=194,
    dram=0.555,
    uneven_dram=0.0832,
    tail_dram=0.0489,
    l2_traffic=3.01,
    sharpness=3.11,
    start=3140,
    late_start=808,
    uneven_start=65,
    split=750,
    part=175,
    element=0.111,
)


def gemm_seconds(spec: KernelSpec, work: Workload, schedule: Schedule, gpu: Gpu) -> float:
    if spec.is_blackwell:
        return blackwell_seconds(spec, work, schedule, gpu)
    if spec.uses_tma:
        quantized = QUANTIZED_COSTS if spec.operation.is_quantized else None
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
    tiles = work.batch * ceil_div(work.m, tile_rows(spec)) * spec.cluster_size
    steps = tiles * ceil_div(work.n, spec.block_columns * spec.cluster[1]) * work.k / spec.stored_k
    costs = costs_of(spec)
    dram = least_dram_bytes(spec, work) / gpu.bandwidth * CYCLES_PER_SECOND
    return costs.least_cycles(_best_step(spec, costs), steps / gpu.sms, dram) / CYCLES_PER_SECOND


def costs_of(spec: KernelSpec) -> Costs:
    is_decode = spec.schedule == "decode"
    return QUANTIZED_DECODE_COSTS if is_decode and spec.operation.is_quantized else COSTS[is_decode]


@cache
def _best_step(spec: KernelSpec, costs: Costs) -> tuple[float, float]:
    return costs.step(best_step(spec), QUANTIZED_COSTS)


def elementwise_seconds(bytes_moved: int, gpu: Gpu) -> float:
    """The time of a copy, a finish or a clear."""
    return ELEMENTWISE_START_SECONDS + bytes_moved / (ELEMENTWISE_EFFICIENCY * gpu.bandwidth)


def _soft_maximum(sharpness: float, *times: float) -> float:
    total = 0.0
    for time in times:
        total = total + time**sharpness
    norm: float = total ** (1 / sharpness)
    return norm
