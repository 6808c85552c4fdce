"""How a Hopper kernel of the `dsl` family divides its threads, registers and shared memory.

The legality rules, the kernels and the cost model all read these numbers.
"""

from dataclasses import dataclass, replace
from functools import cache

from .architectures import ARCHITECTURES
from .epilogues import OPERATIONS, STRIP_ROWS
from .spec import KernelSpec

WARP_THREADS = 32
GROUP_WARPS = 4
GROUP_THREADS = GROUP_WARPS * WARP_THREADS
WGMMA_ROWS = 64
BARRIER_BYTES = 1024
MAX_STAGES = 12
# What a math thread needs beside its accumulators: addresses, loop state and epilogue values.
SPARE_REGISTERS = 32
# Keeps a decode kernel's transposed partial sums free of bank conflicts.
PARTIAL_PADDING = 4
# The largest portable cluster.
MAX_CLUSTER = 8
# What a math thread needs to finish a held chunk, beside the accumulators and the held words.
FINISHING_REGISTERS = {"gemm": 48, "gated_gemm": 48, "activation_grad": 56, "gate_grad": 56}


@dataclass(frozen=True)
class Geometry:
    math_groups: int
    # One warp group's share of a tile, as WGMMA sees it: rows come from its first operand.
    mma_rows: int
    mma_columns: int
    # Output columns of a tile: half its width for a gate.
    out_columns: int
    stages: int
    stage_bytes: int
    # Epilogue buffer of each math warp.
    staging_bytes: int
    threads: int
    # Chunks of a tile whose epilogue can wait for the next tile's main loop.
    held_chunks: int = 0

    @property
    def math_warps(self) -> int:
        return self.math_groups * GROUP_WARPS

    @property
    def accumulators(self) -> int:
        return self.mma_rows * self.mma_columns // GROUP_THREADS

    @property
    def math_registers(self) -> int:
        return 160 if self.math_groups == 3 else 240

    @property
    def load_registers(self) -> int:
        return 32 if self.math_groups == 3 else 24

    @property
    def chunk_columns(self) -> int:
        """The epilogue works on chunks of 16 rows by this many columns."""
        return 32 if self.out_columns % 32 == 0 else 16

    @property
    def wide_columns(self) -> int:
        """A plain product leaves in pieces this wide: up to 128 bytes, and two to a buffer."""
        return min(64, self.staging_bytes // (2 * STRIP_ROWS * 2))

    @property
    def chunks(self) -> int:
        """In a warp's share of a tile."""
        return self.mma_rows // WGMMA_ROWS * self.out_columns // self.chunk_columns

    @property
    def piece_bytes(self) -> int:
        """A chunk of 16-bit values: what one TMA instruction of the epilogue moves."""
        return STRIP_ROWS * self.chunk_columns * 2

    @property
    def staging_slots(self) -> int:
        return self.staging_bytes // self.piece_bytes

    @property
    def resident_blocks(self) -> int:
        """Blocks that fit on one SM, each with the 1 KiB that the system reserves."""
        return 2 if self.staging_bytes == 0 and self.smem_bytes <= 113 * 1024 else 1

    @property
    def smem_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.math_warps * self.staging_bytes + BARRIER_BYTES


@cache
def geometry(spec: KernelSpec) -> Geometry:
    tile_m, tile_n, tile_k = spec.tile
    stage_bytes = (tile_m + tile_n) * tile_k * spec.operand.bytes
    out_columns = tile_n // OPERATIONS[spec.op].products
    room = ARCHITECTURES[spec.arch].smem_bytes - BARRIER_BYTES

    if spec.schedule == "decode":
        groups = min(2, max(1, tile_n // WGMMA_ROWS))
        # Half of the SM, so that the next kernel's blocks can start while these still run.
        stages = spec.stages or min(MAX_STAGES, (room // 2 - BARRIER_BYTES) // stage_bytes)
        threads = groups * GROUP_THREADS + WARP_THREADS
        return Geometry(
            groups, tile_n // groups, tile_m, out_columns, stages, stage_bytes, 0, threads
        )

    if spec.schedule == "pingpong":
        groups, rows = 2, tile_m
    else:
        groups = {WGMMA_ROWS: 1, 3 * WGMMA_ROWS: 3}.get(tile_m, 2)
        rows = tile_m // groups
    warps = groups * GROUP_WARPS
    # An operation that always reads inputs needs room for them beside its outputs.
    least_staging = 4096 if spec.op.endswith("_grad") else 2048
    stages = spec.stages or min(MAX_STAGES, (room - warps * least_staging) // stage_bytes)
    left = (room - stages * stage_bytes) // warps
    staging = next((size for size in (8192, 4096) if size <= left), 2048)
    threads = (groups + 1) * GROUP_THREADS
    shape = Geometry(groups, rows, tile_n, out_columns, stages, stage_bytes, staging, threads)
    if spec.schedule == "pingpong" or not shape.chunks:
        return shape
    finishing = FINISHING_REGISTERS[spec.op] + (8 if rows > WGMMA_ROWS else 0)
    free = max(0, shape.math_registers - shape.accumulators - finishing)
    chunk_words = max(1, shape.accumulators // shape.chunks // 2)
    return replace(shape, held_chunks=min(shape.chunks, free // chunk_words))
