"""How long the kernel for small products takes: csrc/kernels/small_gemm.cuh.

The instructions are counted in its sm_90 code. The other constants are set by timings of tall
products and of batches, on an H100 and an H200.
"""

from ...catalog.spec import KernelSpec
from ..gpus import Gpu
from ..matrices import ceil_div
from ..schedules import Workload
from .formulas import soft_maximum

START_CYCLES = 3000
# For a block to load, multiply and store one tile, or one round of a long K.
ROUND_CYCLES = 2500
# What a block moves in that time: its shared memory, less the padding.
ROUND_BYTES = 32 << 10
# Where a block has its own operands, their loads and their arithmetic overlap less.
MEMORY_EFFICIENCY, OWN_EFFICIENCY = 0.78, 0.5
# Those of a warp: for a patch, for each of its steps of K, and for each byte that a block moves.
PATCH_INSTRUCTIONS, STEP_INSTRUCTIONS, BYTE_INSTRUCTIONS = 145, 40, 0.11
# Where a thread takes an element: for that, and for each of its terms.
ELEMENT_INSTRUCTIONS, TERM_INSTRUCTIONS = 40 / 32, 10 / 32
INSTRUCTIONS_PER_CYCLE = 2.8
# Of the soft maximum of the bounds.
SHARPNESS = 4

BLOCKS_PER_SM = 4
# The most rows and columns of a tile whose K takes several rounds.
TILE_SIDE = 128


def small_cycles(spec: KernelSpec, work: Workload, gpu: Gpu, bytes_per_cycle: float) -> float:
    """Bound by memory, by its instructions, or by the rounds that one block makes along K."""
    m, n, k, (rows, columns, depth) = work.m, work.n, work.k, spec.tile
    moved = work.batch * ((m + n) * k * spec.operand.bytes + m * n * work.epilogue_bytes)
    # Patches may lie either way.
    patches = min(ceil_div(x, rows) * ceil_div(y, columns) for x, y in ((m, n), (n, m)))
    steps = k if spec.dtype_a == "f32" else ceil_div(k, depth)
    arithmetic = min(
        patches * (PATCH_INSTRUCTIONS + STEP_INSTRUCTIONS * steps),
        m * n * (ELEMENT_INSTRUCTIONS + TERM_INSTRUCTIONS * k),
    )
    instructions = work.batch * arithmetic + moved * BYTE_INSTRUCTIONS
    loaded = (min(m, TILE_SIDE) + min(n, TILE_SIDE)) * k * spec.operand.bytes
    # Operands that fill half a round have a block to themselves.
    is_alone = 2 * loaded >= ROUND_BYTES
    waves = ceil_div(work.batch, BLOCKS_PER_SM * gpu.sms) if is_alone else 1
    bounds = (
        moved
        / ((OWN_EFFICIENCY if is_alone and k > TILE_SIDE else MEMORY_EFFICIENCY) * bytes_per_cycle),
        instructions / (INSTRUCTIONS_PER_CYCLE * gpu.sms),
        (waves * ceil_div(loaded, ROUND_BYTES) - 1) * ROUND_CYCLES,
    )
    return START_CYCLES + ROUND_CYCLES + soft_maximum(SHARPNESS, *bounds)
