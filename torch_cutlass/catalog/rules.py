"""Which specs can be compiled and run. Every rule says why it refuses."""

from collections.abc import Iterator

from .architectures import ARCHITECTURES
from .dtypes import DTYPES, FP8_TYPES, HALF_TYPES, RESULT_TYPES, SCALED_PAIRS, WEIGHT_TYPES
from .epilogues import OPERATIONS
from .geometry import (
    GROUP_THREADS,
    MAX_STAGES,
    PARTIAL_PADDING,
    SPARE_REGISTERS,
    WGMMA_ROWS,
    geometry,
)
from .layouts import LAYOUTS
from .narrow import BLOCKWISE, GROUPWISE, SCALE_BLOCK, WEIGHT_GROUPS, packed_block_k
from .spec import FAMILIES, HOPPER_SCHEDULES, SM80_SCHEDULES, KernelSpec

WGMMA_TYPES = (*HALF_TYPES, "tf32", "s8", "u8")
# The warp-level instructions of each operand type, with the first architecture to have each.
WARP_INSTRUCTIONS: dict[tuple[str, str], dict[tuple[int, int, int], int]] = {
    ("tensorop", "bf16"): {(16, 8, 16): 80},
    ("tensorop", "f16"): {(16, 8, 16): 80},
    ("tensorop", "f64"): {(8, 8, 4): 80, (16, 8, 4): 90},
    ("simt", "f32"): {(1, 1, 1): 80},
}
# CUTLASS's own staging and barriers, which it takes off shared memory before it counts stages.
CUTLASS_EPILOGUE_BYTES = 34 * 1024
# What a math thread of CUTLASS's has for its sums and its fragments of operands and scales.
CUTLASS_REGISTERS = 208

# A rule is a pair: whether it holds, and the reason if it does not. Rules are lazy and ordered,
# so each may assume those before it.
Rules = Iterator[tuple[bool, str]]


def why_illegal(spec: KernelSpec) -> str | None:
    """The first rule that `spec` breaks, or None."""
    return why_illegal_kind(spec) or why_illegal_blocking(spec)


def why_illegal_kind(spec: KernelSpec) -> str | None:
    """By the rules that no other tile, cluster or count of stages would satisfy."""
    return _first_broken(_kind(spec))


def why_illegal_blocking(spec: KernelSpec) -> str | None:
    """By the other rules, for a spec of a legal kind."""
    return _first_broken(_hopper(spec) if spec.uses_tma else _sm80_style(spec))


def _first_broken(rules: Rules) -> str | None:
    return next((reason for holds, reason in rules if not holds), None)


def _kind(spec: KernelSpec) -> Rules:
    yield from _vocabulary(spec)
    if spec.uses_tma:
        yield from _hopper_kind(spec)
        yield from _dsl_kind(spec) if spec.family == "dsl" else _cutlass_kind(spec)


def _vocabulary(spec: KernelSpec) -> Rules:
    for field, known in (
        ("op", OPERATIONS),
        ("family", FAMILIES),
        ("arch", ARCHITECTURES),
        ("layout", LAYOUTS),
        ("schedule", HOPPER_SCHEDULES + SM80_SCHEDULES),
    ):
        yield getattr(spec, field) in known, f"{field} must be one of {list(known)}"
    optional = (spec.warp_tile, spec.instruction, spec.scale_block)
    shapes = [spec.tile, spec.cluster, *(shape for shape in optional if shape is not None)]
    yield all(len(shape) == 3 for shape in shapes), "shapes have three sizes: M, N and K"
    sizes = [size for shape in shapes for size in shape]
    sizes += [size for size in (spec.stages, spec.alignment) if size is not None]
    yield all(type(size) is int and size > 0 for size in sizes), "sizes must be positive integers"
    yield from {"scaled_gemm": _scaled_types, "mixed_gemm": _mixed_types}.get(
        spec.dense_op, _types
    )(spec)
    yield spec.uses_tma or spec.dense_op == "gemm", "SM80-style kernels compute plain products only"
    yield from _grouped(spec)


def _grouped(spec: KernelSpec) -> Rules:
    yield spec.uses_tma or not spec.ragged, "SM80-style kernels take no groups"
    if spec.ragged:
        is_known = spec.dense_op == "scaled_gemm" or spec.dtype_a in HALF_TYPES
        yield is_known, "groups are for 16-bit and scaled operands"
    if spec.ragged == "k":
        yield spec.layout == "cr", "a ragged K must be the outer axis of both operands"
        yield spec.dense_op == "gemm", "a ragged K is for plain products"
    if spec.gathers:
        is_able = spec.family == "dsl" and spec.ragged == "m" and spec.dtype_a in HALF_TYPES
        yield is_able, "only our 16-bit kernels for a ragged M gather"


def _types(spec: KernelSpec) -> Rules:
    yield spec.dtype_a in RESULT_TYPES, f"dtype_a must be one of {list(RESULT_TYPES)}"
    yield spec.dtype_b == spec.dtype_a, "both operands must have one type"
    results = RESULT_TYPES[spec.dtype_a]
    yield spec.dtype_out in results, f"the result must be one of {list(results)}"
    yield (
        spec.dense_op == "gemm" or spec.family == "dsl",
        "only the dsl family has fused operations",
    )
    yield (
        spec.scale_block is None and not spec.fast_accum,
        f"{spec.dense_op} has no scales and no FP8",
    )


def _scaled_types(spec: KernelSpec) -> Rules:
    yield (spec.dtype_a, spec.dtype_b) in SCALED_PAIRS, "the operands must be both FP8 or both s8"
    results = (*HALF_TYPES, "f32")
    yield spec.dtype_out in results, f"the result must be one of {list(results)}"
    blocks = (None, BLOCKWISE, GROUPWISE)
    yield spec.scale_block in blocks, f"scale_block must be one of {list(blocks)}"
    yield (
        not spec.fast_accum or (spec.dtype_a in FP8_TYPES and spec.scale_block is None),
        "fast_accum is for FP8 whose scales do not change along K",
    )


def _mixed_types(spec: KernelSpec) -> Rules:
    yield spec.dtype_a in HALF_TYPES, f"dtype_a must be one of {list(HALF_TYPES)}"
    yield spec.dtype_b in WEIGHT_TYPES, f"the weight must be one of {list(WEIGHT_TYPES)}"
    yield spec.dtype_out == spec.dtype_a, "the result has the type of `a`"
    blocks = [(1, 1, group) for group in WEIGHT_GROUPS]
    yield spec.scale_block in blocks, f"scale_block must be one of {blocks}"
    yield spec.layout == "rc", "a packed weight runs along K"
    yield not spec.fast_accum, "16-bit operands are always summed in FP32"


def _hopper_kind(spec: KernelSpec) -> Rules:
    yield spec.arch == 90, "WGMMA exists on sm_90a alone"
    types = (*WGMMA_TYPES, *FP8_TYPES)
    yield spec.dtype_a in types, f"WGMMA multiplies {list(types)}"
    yield (
        (spec.warp_tile, spec.instruction, spec.alignment) == (None, None, None),
        "a Hopper kernel's tile implies its warp tile, instruction and alignment",
    )
    yield spec.dtype_a in HALF_TYPES or spec.layout == "rc", "WGMMA transposes 16-bit operands only"


def _hopper(spec: KernelSpec) -> Rules:
    yield spec.tile[1] <= 256, "WGMMA is at most 256 columns wide"
    yield spec.tile[0] <= 256, "a TMA box has at most 256 rows"
    yield spec.tile[2] * spec.operand.bytes % 128 == 0, "tile K must fill a 128-byte swizzle"
    yield spec.cluster[2] == 1, "a cluster's extent in K is chosen at run time, or is 1"
    yield spec.cluster_size in (1, 2, 4, 8), "a portable cluster has 1, 2, 4 or 8 blocks"
    yield spec.stages is None or spec.stages >= 2, "a pipeline needs two stages"
    yield from _dsl(spec) if spec.family == "dsl" else _cutlass_hopper(spec)


def _cutlass_kind(spec: KernelSpec) -> Rules:
    yield spec.schedule != "decode", "only the dsl family has the decode schedule"
    if spec.scale_block is None:
        return
    yield spec.dtype_a != "s8", "CUTLASS's blockwise main loop multiplies FP8 only"
    yield (
        spec.dense_op != "mixed_gemm" or spec.scale_block[2] % packed_block_k(spec.dtype_b) == 0,
        "CUTLASS reads a packed block out of order, so a group must hold whole blocks",
    )


def _cutlass_hopper(spec: KernelSpec) -> Rules:
    tile_m, tile_n, tile_k = spec.tile
    # The weights of a mixed-width product are WGMMA's rows.
    rows, columns = (tile_n, tile_m) if spec.dense_op == "mixed_gemm" else (tile_m, tile_n)
    groups = 2 if spec.schedule == "cooperative" else 1
    yield rows % (groups * WGMMA_ROWS) == 0, "each warp group takes a multiple of 64 rows"
    yield rows != 192, "CUTLASS's epilogue needs a count of rows that is a power of two"
    yield columns % 32 == 0, "CUTLASS's TMA epilogue stores 32 columns at a time"
    yield from _cutlass_scales(spec)
    registers = rows * columns // (groups * GROUP_THREADS) * (2 if spec.promotes else 1)
    if spec.dense_op == "mixed_gemm":
        registers += rows * tile_k // (2 * groups * GROUP_THREADS)
    elif spec.scale_block == GROUPWISE:
        registers += columns // 4
    yield registers <= CUTLASS_REGISTERS, "the accumulators would spill"
    yield (
        tile_m % (8 * spec.cluster[1]) == 0 and tile_n % (8 * spec.cluster[0]) == 0,
        "each block of a cluster loads whole 8-row swizzle groups",
    )
    stage_bytes = (tile_m * spec.operand.bits + tile_n * DTYPES[spec.dtype_b].bits) * tile_k // 8
    room = ARCHITECTURES[spec.arch].smem_bytes - CUTLASS_EPILOGUE_BYTES
    yield (spec.stages or 2) * stage_bytes <= room, "the stages do not fit in shared memory"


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


def _dsl_kind(spec: KernelSpec) -> Rules:
    is_scaled = spec.dense_op == "scaled_gemm"
    yield is_scaled or spec.dtype_a in HALF_TYPES, "the dsl family multiplies 16-bit operands"
    yield spec.dtype_out in HALF_TYPES, "a dsl kernel takes FP32 output as a run-time argument"
    if spec.dense_op == "mixed_gemm":
        yield spec.schedule == "decode", "WGMMA takes only its rows from registers"


def _dsl(spec: KernelSpec) -> Rules:
    if spec.dense_op == "mixed_gemm":
        yield spec.tile[2] % SCALE_BLOCK == 0, "tile K must hold whole groups and packed blocks"
    shape = geometry(spec)
    yield (
        spec.scale_block != BLOCKWISE or spec.tile[2] == SCALE_BLOCK,
        "a K step takes one row of the table of scales",
    )
    if spec.promotes:
        yield (
            shape.promoted_columns % 16 == 0 or spec.schedule == "decode",
            ("the sums are promoted in pieces of a multiple of 16 columns"),
        )
    yield (
        spec.dtype_a != "s8" or shape.mma_columns % 16 == 0 or shape.mma_columns < 32,
        ("an integer WGMMA is 8, 24 or a multiple of 16 columns wide"),
    )
    yield shape.mma_rows % WGMMA_ROWS == 0, "each warp group takes a multiple of 64 rows"
    yield shape.mma_columns % 8 == 0, "WGMMA's width is a multiple of 8"
    yield (
        shape.sum_registers + SPARE_REGISTERS <= shape.math_registers,
        "the accumulators would spill",
    )
    yield 2 <= shape.stages <= MAX_STAGES, f"a pipeline has 2 to {MAX_STAGES} stages"
    yield (
        shape.smem_bytes <= ARCHITECTURES[spec.arch].smem_bytes,
        "the stages do not fit in shared memory",
    )
    yield not spec.gathers or spec.cluster[1] == 1, "gathered rows cannot be multicast"
    yield from _dsl_decode(spec) if spec.schedule == "decode" else _dsl_persistent(spec)


def _dsl_persistent(spec: KernelSpec) -> Rules:
    columns = geometry(spec).out_columns
    yield columns % 16 == 0, "stmatrix stores 16 columns at a time"
    layout = LAYOUTS[spec.layout]
    yield (
        (not layout.a_is_k_major or spec.tile[0] % (8 * spec.cluster[1]) == 0)
        and (not layout.b_is_k_major or columns % (8 * spec.cluster[0]) == 0),
        "each block of a cluster loads whole 8-row swizzle groups",
    )


def _dsl_decode(spec: KernelSpec) -> Rules:
    tokens, weights, _ = spec.tile
    shape = geometry(spec)
    yield not spec.dense_op.endswith("_grad"), "decoding has no backward pass"
    yield (
        spec.scale_block != BLOCKWISE,
        "a thread has two columns of `b`, so GROUPWISE costs no more",
    )
    yield spec.cluster_size == 1, "a decode kernel's cluster is its K split, chosen at run time"
    yield LAYOUTS[spec.layout].a_is_k_major, "a decode kernel's tokens are row-major"
    yield shape.out_columns in (32, 64, 128, 256), "a row of the result must divide the threads"
    yield (
        tokens * (weights + PARTIAL_PADDING) * 4 <= shape.stages * shape.stage_bytes,
        "the partial sums must fit in the drained pipeline",
    )


def _sm80_style(spec: KernelSpec) -> Rules:
    yield spec.family == "cutlass", "SM80-style kernels belong to the cutlass family"
    yield spec.cluster_size == 1, "SM80-style kernels have no clusters"
    warp, instruction, stages = spec.warp_tile, spec.instruction, spec.stages
    if not (warp and instruction and stages and spec.alignment):
        yield False, "an SM80-style kernel needs warp_tile, instruction, stages and alignment"
        return
    since = WARP_INSTRUCTIONS.get((spec.schedule, spec.dtype_a), {}).get(instruction)
    yield since is not None, f"{spec.dtype_a} has no such {spec.schedule} instruction"
    yield spec.arch >= (since or 0), f"this instruction needs sm_{since}"
    yield (
        all(
            t % w == 0 and w % i == 0 for t, w, i in zip(spec.tile, warp, instruction, strict=True)
        ),
        "instructions must tile a warp's share, and warps the block's",
    )
    yield spec.alignment == 1, "SM80-style kernels take any alignment"
    yield stages >= 2, "a pipeline needs two stages"
    yield (
        stages == 2 or spec.alignment * spec.operand.bytes >= 4,
        "a deeper pipeline needs cp.async, which copies 4 bytes or more",
    )
    stage_bytes = (spec.tile[0] + spec.tile[1]) * spec.tile[2] * spec.operand.bytes
    yield (
        stages * stage_bytes <= ARCHITECTURES[spec.arch].smem_bytes,
        "the stages do not fit in shared memory",
    )
