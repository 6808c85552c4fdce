"""The limits of CUTLASS's Blackwell templates."""

from ..architectures import ARCHITECTURES
from ..dtypes import DTYPES, FP8_TYPES
from ..layouts import LAYOUTS
from ..microscaling import ATOM_ROWS
from ..quantized import BLOCKWISE, GROUPWISE, SCALE_BLOCK
from ..rule import Rules
from ..spec import KernelSpec

# Barriers, tensor maps, the vectors of the epilogue, and the padding between them.
RESERVED_BYTES = 6 * 1024
# What a thread of the blockwise main loop has for its sums and the scales of their columns.
PROMOTING_REGISTERS = 128
EPILOGUE_THREADS = 128


def cutlass_kind(spec: KernelSpec) -> Rules:
    yield spec.op == "gemm" or spec.no_source, "only gemm has a `c`, so the others are no_source"
    yield DTYPES[spec.dtype_out].bits > 8, "on Blackwell only the dsl family rounds to 8 bits"
    if spec.ragged:
        yield (
            spec.scheduler is None,
            "CUTLASS's grouped kernels have only the static tile scheduler",
        )
        yield (
            spec.dense_op == "gemm" or spec.scale_block is not None,
            "only CUTLASS's blockwise main loop takes the scales of groups",
        )
    else:
        yield (
            not spec.dynamic_cluster or spec.scheduler is not None,
            "CUTLASS's static scheduler needs a static cluster",
        )
    yield spec.scale_block is None or spec.layout == "rc", "blocks of scales run along K, as in rc"
    if spec.promotes:
        yield spec.dtype_a in FP8_TYPES, "CUTLASS's blockwise main loop multiplies FP8 only"
        yield spec.scheduler != "streamk", "stream-K adds up sums that stay in tensor memory"


def cutlass_blocking(spec: KernelSpec) -> Rules:
    tile_n, (cluster_m, cluster_n, _) = spec.tile[1], spec.cluster
    yield tile_n % 32 == 0, "CUTLASS's TMA epilogue stores at least 32 columns at a time"
    columns = _epilogue_columns(spec)
    yield tile_n % columns == 0, f"for this tile CUTLASS's epilogue takes {columns} columns a step"
    # With 32 columns, this also leaves each block whole 8-row swizzle groups to load.
    yield max(cluster_m, cluster_n) <= 4, "CUTLASS multicasts to at most 4 blocks along an axis"
    yield (
        not spec.dynamic_cluster or spec.cluster_size > spec.mma_blocks,
        "the least cluster has none to fall back to",
    )
    yield spec.stored_k <= 256, "a TMA box has at most 256 rows"
    is_transposed_tf32 = spec.dtype_a == "tf32" and not LAYOUTS[spec.layout].b_is_k_major
    yield (
        not is_transposed_tf32 or tile_n % (32 * spec.mma_blocks) == 0,
        "a block's part of a transposed TF32 operand must fill a 128-byte swizzle",
    )
    if spec.scheduler == "streamk":
        yield tile_n != 192, "CUTLASS never splits a tile of 192 columns"
        yield not spec.scale_type or tile_n < 256, "stream-K needs sums that do not overlap"
    yield from _scales(spec)
    room = ARCHITECTURES[spec.arch].smem_bytes - RESERVED_BYTES - _staging_bytes(spec)
    yield (spec.stages or 2) * _stage_bytes(spec) <= room, "the stages do not fit in shared memory"


def _scales(spec: KernelSpec) -> Rules:
    if spec.scale_block is None:
        return
    tile_n = spec.tile[1]
    yield spec.stored_k == SCALE_BLOCK, "a stage holds the scales of 128 bytes of K"
    yield (
        spec.scale_block != BLOCKWISE or tile_n == SCALE_BLOCK,
        "CUTLASS stays within blockwise scales only if a tile is one block wide",
    )
    if spec.scale_block == GROUPWISE:
        sums = spec.block_rows * tile_n // EPILOGUE_THREADS
        yield 2 * sums <= PROMOTING_REGISTERS, "the sums and their scales would spill"


def _epilogue_columns(spec: KernelSpec) -> int:
    """What CUTLASS's epilogue finishes in one step."""
    tile_n = spec.tile[1]
    if spec.scale_type and tile_n == 256:
        return 64
    if spec.no_source:
        return min(tile_n, 4096 // spec.block_rows)
    if DTYPES[spec.dtype_out].bits == 32:
        return 16 if spec.block_rows == 128 and tile_n <= 128 else 32
    return 32 if tile_n <= 128 else 64


def _staging_bytes(spec: KernelSpec) -> int:
    columns = _epilogue_columns(spec)
    steps = spec.tile[1] // columns
    buffers = min(steps, 2) if spec.no_source else min(steps + 1, 4)
    return buffers * spec.block_rows * columns * DTYPES[spec.dtype_out].bytes


def _stage_bytes(spec: KernelSpec) -> int:
    tile_m, tile_n, tile_k = spec.tile
    operands = (tile_m + tile_n) // spec.mma_blocks * tile_k * spec.operand.bits // 8
    if spec.scale_block is None:
        return operands
    _, block_n, block_k = spec.scale_block
    if spec.promotes:
        return operands + 4 * (tile_m + tile_n // block_n) + 128
    # Each block of a pair holds the scales of all the tile's columns, in whole atoms.
    return operands + (ATOM_ROWS + tile_n + -tile_n % ATOM_ROWS) * tile_k // block_k
