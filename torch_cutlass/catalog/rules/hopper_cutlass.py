"""The limits of CUTLASS's Hopper templates."""

from ..architectures import ARCHITECTURES
from ..dtypes import DTYPES
from ..geometry import WARP_GROUP_THREADS, WGMMA_ROWS
from ..layouts import LAYOUTS
from ..quantized import BLOCKWISE, GROUPWISE, SCALE_BLOCK, packed_block_k
from ..rule import Rules
from ..spec import KernelSpec
from ..variants import HALF_SUMS, TRANSPOSED, stores_directly
from .hopper_variants import variant_blocking, variant_kind

# CUTLASS's own staging and barriers, which it takes off shared memory before it counts stages.
CUTLASS_EPILOGUE_BYTES = 34 * 1024
CUTLASS_BARRIER_BYTES = 2 * 1024
# What a math thread of CUTLASS's has for its sums and its fragments of operands and scales.
CUTLASS_REGISTERS = 208


def cutlass_kind(spec: KernelSpec) -> Rules:
    yield not spec.swaps_operands, f"only the dsl family has the {spec.schedule} schedule"
    yield not spec.ragged or spec.dense_op == "gemm", "only the dsl family scales groups"
    yield from variant_kind(spec)
    if spec.scale_block is None:
        return
    yield spec.dtype_a != "s8", "CUTLASS's blockwise main loop multiplies FP8 only"
    yield (
        spec.dense_op != "mixed_gemm" or spec.scale_block[2] % packed_block_k(spec.dtype_b) == 0,
        "CUTLASS reads a packed block out of order, so a group must hold whole blocks",
    )


def cutlass_blocking(spec: KernelSpec) -> Rules:
    tile_m, tile_n, tile_k = spec.tile
    # The weights of a mixed-width product are WGMMA's rows.
    rows, columns = (tile_n, tile_m) if spec.dense_op == "mixed_gemm" else (tile_m, tile_n)
    warp_groups = 2 if spec.schedule == "cooperative" else 1
    yield rows % (warp_groups * WGMMA_ROWS) == 0, "each warp group takes a multiple of 64 rows"
    step = 16 if spec.dtype_a in ("s8", "u8") else 8
    yield columns % step == 0, f"WGMMA's width is a multiple of {step}"
    if spec.operand.bits > 8 and not spec.alignment:
        yield columns % 16 == 0, "CuTe cannot tile these boxes of `b` for TMA in odd eights"
    if DTYPES[spec.dtype_out].bits == 8:
        yield columns % 16 == 0, "TMA stores rows of 16 bytes or more"
    if not stores_directly(spec):
        yield rows != 192, "CUTLASS's TMA epilogue needs a count of rows that is a power of two"
        yield columns != 24, "it takes a tile below 32 columns whole, which must be a power of two"
        is_plain_product = spec.op == "gemm" or (spec.op == "scaled_gemm" and not spec.scale_block)
        yield (
            is_plain_product or columns % 32 == 0,
            "beside groups, blocks of scales or packed weights, it stores 32 columns at a time",
        )
    yield from variant_blocking(spec)
    yield from _cutlass_scales(spec)
    registers = rows * columns // (warp_groups * WARP_GROUP_THREADS) * (2 if spec.promotes else 1)
    registers //= 2 if HALF_SUMS in spec.traits else 1
    if spec.dense_op == "mixed_gemm":
        registers += rows * tile_k // (2 * warp_groups * WARP_GROUP_THREADS)
    elif spec.scale_block == GROUPWISE:
        registers += columns // 4
    yield registers <= CUTLASS_REGISTERS, "the accumulators would spill"
    yield (
        all(rows % (8 * peers) == 0 for rows, peers in _shared_rows(spec)),
        "each block of a cluster loads whole 8-row swizzle groups",
    )
    stage_bytes = (tile_m * spec.operand.bits + tile_n * DTYPES[spec.dtype_b].bits) * tile_k // 8
    reserved = CUTLASS_BARRIER_BYTES if stores_directly(spec) else CUTLASS_EPILOGUE_BYTES
    if spec.dense_op == "gemm" and DTYPES[spec.dtype_out].bits == 32 and not stores_directly(spec):
        reserved = 2 * CUTLASS_EPILOGUE_BYTES
    room = ARCHITECTURES[spec.arch].smem_bytes - reserved
    yield tile_k <= 256, "a TMA box is at most 256 long"
    yield (spec.stages or 2) * stage_bytes <= room, "the stages do not fit in shared memory"


def _shared_rows(spec: KernelSpec) -> list[tuple[int, int]]:
    """What the blocks of a cluster divide among them, and how many they are."""
    (tile_m, tile_n, tile_k), (along_m, along_n, _) = spec.tile, spec.cluster
    layout = LAYOUTS[spec.layout]
    k_majors = (layout.a_is_k_major, layout.b_is_k_major)
    # With swapped operands, CUTLASS's tile and cluster are those of the transpose.
    k_majors = k_majors[::-1] if TRANSPOSED in spec.traits else k_majors
    # The rows of an operand that does not run along K are its steps of K.
    across_k = [
        (tile_k, x) for x, runs in zip((along_n, along_m), k_majors, strict=True) if not runs
    ]
    return [(tile_m, along_n), (tile_n, along_m), *across_k]


def _cutlass_scales(spec: KernelSpec) -> Rules:
    _, tile_n, tile_k = spec.tile
    # With a deeper tile it compiles, but never promotes.
    yield not spec.promotes or tile_k == SCALE_BLOCK, "CUTLASS promotes sums for a tile K of 128"
    if spec.scale_block is None:
        return
    yield spec.stages is None, "CUTLASS counts the stages of a main loop with scales itself"
    yield spec.scale_block[2] % tile_k == 0, "a stage of CUTLASS's holds the scales of one group"
    yield (
        spec.scale_block != BLOCKWISE or tile_n == SCALE_BLOCK,
        "CUTLASS stays within blockwise scales only if a tile is one block wide",
    )
