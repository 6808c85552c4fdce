"""How long a launch takes.

A Hopper kernel is held back by its busiest block, by memory, or by the power limit, which makes
time follow the energy spent. The estimate is a soft maximum of the three, plus what comes before
and after the main loop. `python -m bench.costs` measures, fits and checks the coefficients.
"""

from dataclasses import dataclass

from ..catalog.spec import KernelSpec
from .demands import Demand, demand
from .gpus import Gpu
from .matrices import ceil_div
from .schedules import Schedule, Workload

# Cycles that one SM takes for an SM80-style multiply-add, by the operands' bytes, and to start.
SM80_CYCLES = {2: 1 / 200, 4: 1 / 100, 8: 1 / 110}
SM80_START_CYCLES = 8000
CYCLES_PER_SECOND = 1.8e9
ELEMENTWISE_START_SECONDS = 1.5e-6
ELEMENTWISE_EFFICIENCY = 0.8


# Read from timelines of single kernels, since the fit covers plain products of our own family.
CHUNK_CYCLES = 450
CUTLASS_START_CYCLES = 3000
CUTLASS_SLOWDOWN = 0.02
# Workers at different places in K lose a third of this on average, but erratically.
UNEVEN_SLOWDOWN = 0.2


@dataclass(frozen=True)
class PersistentCosts:
    """Cycles for each unit of a Demand, or factors. The formula also takes arrays."""

    straddle: float = 0.797
    outside: float = 4.27
    mma: float = 1.24
    smem_read: float = 0.0353
    smem_write: float = 1.9
    l2_read: float = 0.753
    latency: float = 2270
    tile_change: float = 886
    dram: float = 1.06
    uneven_dram: float = 0.576
    mma_energy: float = 0.00984
    smem_energy: float = 0.243
    l2_energy: float = 1.81
    dram_energy: float = 0.204
    sharpness: float = 3.4
    power_sharpness: float = 5.27
    start: float = 3110
    late_start: float = 862
    peers: float = 127
    exposed_element: float = 0.0172
    part: float = 309
    sent_element: float = 0.27
    shared_element: float = 0.0889
    uneven_sharing: float = 571
    partials: float = 0.247

    def seconds(self, d: Demand) -> float:
        l2 = d.l2_reads + self.straddle * d.straddles + self.outside * d.outside
        smem = self.smem_read * d.smem_reads + self.smem_write * d.smem_writes
        bounds = (self.mma * d.mma_cycles, smem, self.l2_read * l2, self.latency / d.stages)
        busiest = d.steps * _soft_maximum(10, *bounds) + self.tile_change * d.tile_changes
        dram = d.dram_seconds * CYCLES_PER_SECOND
        memory = dram * (self.dram + self.uneven_dram * d.unevenness)
        energy = self.dram_energy * dram + d.mean_steps * (
            self.mma_energy * d.mma_cycles
            + self.smem_energy * (d.smem_reads + d.smem_writes)
            + self.l2_energy * l2
        )
        unthrottled = _soft_maximum(self.sharpness, busiest, memory)
        main = _soft_maximum(self.power_sharpness, unthrottled, energy)

        start = self.start + self.late_start * d.starts_late + self.peers * d.has_peers
        epilogue = (
            self.exposed_element * d.tile_elements * d.exposed_tiles
            + CHUNK_CYCLES * d.exposed_chunks
        )
        in_cluster = self.part * d.parts * (d.parts > 1) + self.sent_element * d.tile_elements * (
            1 - 1 / d.parts
        )
        in_workspace = (
            self.shared_element * d.tile_elements * d.tile_sharers
            + self.uneven_sharing * d.shares_unevenly
            + UNEVEN_SLOWDOWN * d.shares_unevenly * d.shared_steps * main
            + self.partials * d.partial_seconds * CYCLES_PER_SECOND
        )
        cutlass = d.is_cutlass * (CUTLASS_START_CYCLES + CUTLASS_SLOWDOWN * main)
        return (start + main + epilogue + in_cluster + in_workspace + cutlass) / CYCLES_PER_SECOND


@dataclass(frozen=True)
class DecodeCosts:
    """Likewise for the decode kernel, which never meets the power limit."""

    straddle: float = 0.622
    outside: float = 0.946
    smem_read: float = 1.95
    l2_read: float = 1.64
    latency: float = 1700
    crowding: float = 0.638
    tile_change: float = 162
    dram: float = 0.754
    uneven_dram: float = 0.127
    tail_dram: float = 0.188
    l2_traffic: float = 2.15
    sharpness: float = 3.3
    start: float = 2730
    late_start: float = 1400
    uneven_start: float = 63
    split: float = 774
    part: float = 175
    element: float = 0.125

    def seconds(self, d: Demand) -> float:
        l2 = d.l2_reads + self.straddle * d.straddles + self.outside * d.outside
        step = _soft_maximum(
            10, self.smem_read * d.smem_reads, self.l2_read * l2, self.latency / d.stages
        )
        busiest = (
            d.steps * step * (1 + self.crowding * d.crowding) + self.tile_change * d.tile_changes
        )
        dram = self.dram + self.uneven_dram * d.unevenness + self.tail_dram * d.tail
        memory = dram * d.dram_seconds * CYCLES_PER_SECOND + self.l2_traffic * d.mean_steps * l2
        start = self.start + self.late_start * d.starts_late + self.uneven_start * d.unevenness
        end = (d.parts > 1) * (
            self.split + self.part * d.parts
        ) + self.element * d.tile_elements / d.parts
        return (start + _soft_maximum(self.sharpness, busiest, memory) + end) / CYCLES_PER_SECOND


Costs = PersistentCosts | DecodeCosts
COSTS: tuple[Costs, Costs] = (PersistentCosts(), DecodeCosts())


def gemm_seconds(spec: KernelSpec, work: Workload, schedule: Schedule, gpu: Gpu) -> float:
    if spec.uses_tma:
        return COSTS[spec.schedule == "decode"].seconds(demand(spec, work, schedule, gpu))
    waves = ceil_div(schedule.workers, gpu.sms)
    multiplies = waves * spec.tile[0] * spec.tile[1] * work.k
    return (SM80_START_CYCLES + multiplies * SM80_CYCLES[spec.operand.bytes]) / CYCLES_PER_SECOND


def elementwise_seconds(bytes_moved: int, gpu: Gpu) -> float:
    """Of a copy, a finish or a clear."""
    return ELEMENTWISE_START_SECONDS + bytes_moved / (ELEMENTWISE_EFFICIENCY * gpu.bandwidth)


def _soft_maximum(sharpness: float, *times: float) -> float:
    norm: float = sum(time**sharpness for time in times) ** (1 / sharpness)
    return norm
