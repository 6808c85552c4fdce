"""How long a launch of a Hopper kernel takes, from its counts.

It is held back by its busiest block, by memory, or by the power limit, which makes time follow the
energy spent. The estimate is a soft maximum of the three, plus what comes before and after the
main loop.
"""

from dataclasses import dataclass

from .counts import Counts

CYCLES_PER_SECOND = 1.8e9
# Estimates: CUTLASS's kernels have no dependent launch, and time a little slower on large shapes.
CUTLASS_START_CYCLES = 3000
CUTLASS_SLOWDOWN = 0.02
# For each value that is promoted with a block's scale. From one tile timed with and without them.
BLOCK_SCALE_CYCLES = 0.6


@dataclass(frozen=True, eq=False)
class QuantizedCosts:
    """Cycles that the warp groups spend on quantized operands. None apply to 16-bit ones."""

    piece: float
    promoted: float
    scaled_in_blocks: float
    scaled_singly: float
    expanded: float
    chain_work: float
    shared_mma: float
    shared_piece: float
    paired: float
    packed: float
    tile_element: float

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
        return soft_maximum(
            10, (chain + self.chain_work * work) / c.overlap, c.warp_groups * shared
        )

    def exposed(self, c: Counts) -> float:
        """What nothing hides: longer epilogues than a 16-bit kernel's, and block scales."""
        epilogues = self.tile_element * c.tile_elements * c.exposed_tiles * (c.promoted > 0)
        return epilogues + BLOCK_SCALE_CYCLES * c.scaled_in_blocks * c.steps


@dataclass(frozen=True, eq=False)
class PersistentCosts:
    """Cycles for each unit of the Counts, or plain factors. The fit passes arrays of counts."""

    straddle: float
    outside: float
    mma: float
    smem_read: float
    smem_write: float
    l2_read: float
    latency: float
    tile_change: float
    dram: float
    uneven_dram: float
    outside_dram: float
    mma_energy: float
    smem_energy: float
    l2_energy: float
    dram_energy: float
    sharpness: float
    power_sharpness: float
    start: float
    late_start: float
    peers: float
    exposed_element: float
    part: float
    sent_element: float
    shared_element: float
    uneven_sharing: float
    uneven_slowdown: float
    partials: float
    unshared: float
    chunk: float
    padded_depth: float
    short_row: float
    line_request: float
    write: float
    contended_a: float
    contended_b: float
    crowded_l2: float
    straddled_write: float
    narrow_straddled_write: float
    partial_latency: float
    many_peers_factor: float
    two_strips_factor: float
    least_tile: float
    least_element: float
    bias_element: float
    bias: float
    cooperative_element: float
    many_peers: float
    lone_mma: float
    grouped_l2: float

    def step(self, c: Counts, quantized: QuantizedCosts | None) -> tuple[float, float]:
        """The cycles of one K step, and its energy."""
        l2 = c.l2_reads + self.straddle * c.straddles + self.outside * c.outside
        smem = self.smem_read * c.smem_reads + self.smem_write * c.smem_writes
        l2 = l2 + self.padded_depth * c.padded_depth * c.l2_reads
        mma = (self.mma + self.lone_mma * c.is_one_warp_group) * c.mma_cycles
        bounds = (
            mma,
            smem,
            self.short_row * c.short_rows,
            self.line_request * c.line_requests,
            (self.l2_read + self.crowded_l2 * c.occupancy + self.grouped_l2 * c.is_grouped) * l2,
            self.latency / c.stages,
        )
        energy = (
            self.mma_energy * c.mma_cycles
            + self.smem_energy * (c.smem_reads + c.smem_writes)
            + self.l2_energy * l2
        )
        return soft_maximum(10, *bounds, quantized.step(c) if quantized else 0), energy

    def least_cycles(self, step: tuple[float, float], steps: float, dram: float) -> float:
        unthrottled = soft_maximum(self.sharpness, steps * step[0], dram * self.dram)
        energy = self.dram_energy * dram + steps * step[1]
        return self.start + soft_maximum(self.power_sharpness, unthrottled, energy)

    def seconds(self, c: Counts, quantized: QuantizedCosts | None) -> float:
        step, step_energy = self.step(c, quantized)
        element = self.least_element + self.bias_element * c.has_bias
        # However short K is, each tile has its epilogue.
        epilogues = (c.tiles - 1) * (self.least_tile + element * c.tile_elements)
        busiest = soft_maximum(4, c.steps * step + self.tile_change * c.tile_changes, epilogues)
        straddled = self.straddled_write + self.narrow_straddled_write * c.has_narrow_stores
        write = self.write + straddled * c.straddles_result
        contended = self.contended_a * c.contended_a + self.contended_b * c.contended_b
        extra = write * c.write_seconds + contended
        dram = (c.dram_seconds + extra) * CYCLES_PER_SECOND
        padding = self.outside_dram * c.outside / c.smem_writes
        memory = dram * (self.dram + self.uneven_dram * c.unevenness + padding)
        energy = self.dram_energy * dram + c.mean_steps * step_energy
        unthrottled = soft_maximum(self.sharpness, busiest, memory)
        main = soft_maximum(self.power_sharpness, unthrottled, energy)
        main = main * (1 + (self.many_peers_factor - 1) * c.has_many_peers)
        main = main * (1 + (self.two_strips_factor - 1) * c.has_two_strips)

        start = self.start + self.late_start * c.starts_late + self.peers * c.has_peers
        start = start + self.many_peers * c.has_many_peers + self.bias * c.has_bias
        # CUTLASS's cooperative kernels hide no tile's epilogue, and ours all but the last.
        unhidden = (1 - c.is_pingpong) * (1 + c.is_cutlass * (c.exposed_tiles - 1))
        epilogue = (
            self.exposed_element * c.tile_elements * c.exposed_tiles
            + self.cooperative_element * c.tile_elements * unhidden
            + self.chunk * c.exposed_chunks
            + (quantized.exposed(c) if quantized else 0)
        )
        in_cluster = self.part * c.parts * (c.parts > 1) + self.sent_element * c.tile_elements * (
            1 - 1 / c.parts
        )
        in_workspace = (
            self.shared_element * c.tile_elements * c.workers_per_tile
            + self.partial_latency * (c.workers_per_tile > 0)
            + self.uneven_sharing * c.shares_unevenly
            + self.uneven_slowdown * c.shares_unevenly * c.shared_steps * main
            + (self.partials * c.partial_seconds + self.unshared * c.unshared_seconds)
            * CYCLES_PER_SECOND
        )
        cutlass = c.is_cutlass * (CUTLASS_START_CYCLES + CUTLASS_SLOWDOWN * main)
        # Clusters that split K are not persistent, so each wave of them starts and ends anew.
        ends = (start + in_cluster) * (1 + (c.parts > 1) * (c.tiles - 1))
        return (ends + main + epilogue + in_workspace + cutlass) / CYCLES_PER_SECOND


@dataclass(frozen=True, eq=False)
class DecodeCosts:
    """Likewise for the decode kernel, which never meets the power limit."""

    straddle: float
    outside: float
    smem_read: float
    l2_read: float
    latency: float
    crowding: float
    tile_change: float
    dram: float
    uneven_dram: float
    tail_dram: float
    half_size_dram: float
    odd_wave: float
    l2_traffic: float
    sharpness: float
    start: float
    late_start: float
    uneven_start: float
    split: float
    part: float
    element: float
    bias: float

    def step(self, c: Counts, quantized: QuantizedCosts | None) -> tuple[float, float]:
        """The cycles of one K step, and those of its traffic through L2."""
        l2 = c.l2_reads + self.straddle * c.straddles + self.outside * c.outside
        bounds = self.smem_read * c.smem_reads, self.l2_read * l2, self.latency / c.stages
        return soft_maximum(
            10, *bounds, quantized.step(c) if quantized else 0
        ), self.l2_traffic * l2

    def least_cycles(self, step: tuple[float, float], steps: float, dram: float) -> float:
        memory = self.dram * dram + steps * step[1]
        return self.start + soft_maximum(self.sharpness, steps * step[0], memory)

    def seconds(self, c: Counts, quantized: QuantizedCosts | None) -> float:
        step, traffic = self.step(c, quantized)
        waiting = 1 + self.crowding * c.crowding + self.odd_wave * c.odd_wave
        busiest = c.steps * step * waiting + self.tile_change * c.tile_changes
        dram = self.dram + self.uneven_dram * c.unevenness + self.tail_dram * c.tail
        dram = dram + self.half_size_dram * c.is_half_size
        memory = dram * c.dram_seconds * CYCLES_PER_SECOND + c.mean_steps * traffic
        start = self.start + self.late_start * c.starts_late + self.uneven_start * c.unevenness
        epilogues = self.element * c.tile_elements / c.parts * c.tiles / c.overlap
        end = (
            (c.parts > 1) * (self.split + self.part * c.parts) + epilogues + self.bias * c.has_bias
        )
        return (start + soft_maximum(self.sharpness, busiest, memory) + end) / CYCLES_PER_SECOND


Costs = PersistentCosts | DecodeCosts


def soft_maximum(sharpness: float, *times: float) -> float:
    total = 0.0
    for time in times:
        total = total + time**sharpness
    norm: float = total ** (1 / sharpness)
    return norm
