"""The limits of CUTLASS's SM80-style templates, and of our two memory-bound kernels."""

from math import prod

from ..architectures import ARCHITECTURES
from ..dtypes import COMPLEX_TYPES, HALF_TYPES
from ..layouts import LAYOUTS
from ..rule import Rules
from ..spec import KernelSpec, Shape
from ..variants import GAUSSIAN, TRIPLE_TF32, VECTOR_BITS

SCALAR, DP4A = (1, 1, 1), (1, 1, 4)
# The warp-level instructions of each operand type, with the first architecture to have each.
WARP_INSTRUCTIONS: dict[tuple[str, str], dict[Shape, int]] = {
    ("tensorop", "bf16"): {(16, 8, 16): 80},
    ("tensorop", "f16"): {(8, 8, 4): 70, (16, 8, 8): 75, (16, 8, 16): 80},
    **{("tensorop", dtype): {(16, 8, 8): 80} for dtype in ("tf32", "f32", "c64")},
    **{("tensorop", dtype): {(8, 8, 4): 80, (16, 8, 4): 90} for dtype in ("f64", "c128")},
    **{("tensorop", dtype): {(8, 8, 16): 75, (16, 8, 32): 80} for dtype in ("s8", "u8")},
    **{("simt", dtype): {SCALAR: 61} for dtype in (*HALF_TYPES, "f32", "f64", *COMPLEX_TYPES)},
    ("simt", "s8"): {DP4A: 61},
}
# What a tensor-op kernel's traits may be, if not only empty.
TENSOR_OP_TRAITS: dict[str, tuple[tuple[str, ...], ...]] = {
    "f32": ((TRIPLE_TF32,),),
    "c64": ((TRIPLE_TF32,),),
    "c128": ((), (GAUSSIAN,)),
}
GEMV_TYPES = (*HALF_TYPES, "f32", "f64")
# What a warp of the kernel for small products multiplies at a time.
SMALL_TILE = (16, 32, 16)

FIRST_ARCH_WITH_CP_ASYNC = 80
WARP_THREADS = 32
# For each thread: registers of sums, and loads whose bounds CUTLASS's iterators can remember.
MOST_SUM_REGISTERS = 128
MOST_LOADS = 64


def sm80_style(spec: KernelSpec) -> Rules:
    yield spec.family == "cutlass", "SM80-style kernels belong to the cutlass family"
    yield spec.cluster_size == 1, "SM80-style kernels have no clusters"
    if spec.is_memory_bound:
        yield (
            (spec.warp_tile, spec.instruction, spec.stages, spec.alignment) == (None, None, None, 1)
            and not spec.traits,
            f"a {spec.schedule} kernel has only a tile, and an alignment of 1",
        )
        yield from _gemv(spec) if spec.schedule == "gemv" else _small(spec)
        return
    warp, instruction, stages = spec.warp_tile, spec.instruction, spec.stages
    if not (warp and instruction and stages and spec.alignment):
        yield False, "an SM80-style kernel needs warp_tile, instruction, stages and alignment"
        return
    since = WARP_INSTRUCTIONS.get((spec.schedule, spec.dtype_a), {}).get(instruction)
    yield since is not None, f"{spec.dtype_a} has no such {spec.schedule} instruction"
    yield spec.arch >= (since or 0), f"this instruction needs sm_{since}"
    allowed = TENSOR_OP_TRAITS.get(spec.dtype_a, ((),)) if spec.schedule == "tensorop" else ((),)
    yield spec.traits in allowed, f"for these types and cores, traits must be in {list(allowed)}"
    yield (
        all(
            t % w == 0 and w % i == 0 for t, w, i in zip(spec.tile, warp, instruction, strict=True)
        ),
        "instructions must tile a warp's share, and warps the block's",
    )
    alignments = alignments_of(spec)
    yield spec.alignment in alignments, f"its loads have an alignment in {list(alignments)}"
    yield from _pipeline(spec, stages, since or 0)
    yield (
        shared_bytes(spec) <= ARCHITECTURES[spec.arch].smem_bytes,
        "the stages do not fit in shared memory",
    )
    yield from _warps(spec, warp)
    yield from _simt(spec, warp) if spec.schedule == "simt" else _tensor_op(spec, warp)


def alignments_of(spec: KernelSpec) -> tuple[int, ...]:
    """The elements that one load can take, most first."""
    if spec.schedule != "tensorop" or spec.operand.bits >= 64:
        return (DP4A[2] if spec.instruction == DP4A else 1,)
    return tuple(size for size in (16, 8, 4, 2, 1) if size * spec.operand.bits <= VECTOR_BITS)


def shared_bytes(spec: KernelSpec) -> int:
    """Of the main loop, whose memory the epilogue takes over."""
    rows, columns, depth = spec.tile
    is_padded = spec.schedule == "simt" and spec.stages == 2
    # That main loop pads each step of K of an operand that it transposes.
    padding = 2 * VECTOR_BITS // 8 if is_padded else 0
    return (spec.stages or 0) * depth * ((rows + columns) * spec.operand.bytes + padding)


def thread_tile(warp: Shape) -> tuple[int, int]:
    """A SIMT warp's threads form an 8 x 4 grid, with its longer side along the warp tile's."""
    down = 8 if warp[0] > warp[1] else 4
    return warp[0] // down, warp[1] * down // WARP_THREADS


def _pipeline(spec: KernelSpec, stages: int, since: int) -> Rules:
    yield stages >= 2, "a pipeline needs two stages"
    is_tensor_op = spec.schedule == "tensorop"
    if spec.dtype_a in COMPLEX_TYPES or (is_tensor_op and spec.operand.bits >= 32):
        # Before sm_80 that main loop copies with plain loads.
        yield stages > 2, "CUTLASS has these types only in its deep pipeline, of 3 stages or more"
    elif stages > 2:
        yield (
            spec.operand_alignment * spec.operand.bytes >= 4,
            "a deeper pipeline needs cp.async, which copies 4 bytes or more",
        )
        yield spec.arch >= FIRST_ARCH_WITH_CP_ASYNC, "a deeper pipeline needs sm_80's cp.async"
        is_old = since < FIRST_ARCH_WITH_CP_ASYNC if is_tensor_op else spec.instruction == DP4A
        yield not is_old, "CUTLASS has this instruction only in its two-stage main loop"


def _warps(spec: KernelSpec, warp: Shape) -> Rules:
    rows, columns, depth = spec.tile
    yield all(size & (size - 1) == 0 for size in spec.tile), "a tile's sizes are powers of two"
    yield warp[2] == depth, "each warp takes all of the tile's K"
    warps = (rows // warp[0], columns // warp[1])
    yield max(warps) <= 4 and 2 <= prod(warps) <= 8, "a block has 2 to 8 warps, at most 4 a side"
    words = spec.accumulator.bits / 32 * (1.5 if GAUSSIAN in spec.traits else 1)
    yield (
        warp[0] * warp[1] * words <= MOST_SUM_REGISTERS * WARP_THREADS,
        f"a thread has room for {MOST_SUM_REGISTERS} registers of sums",
    )
    threads = WARP_THREADS * prod(warps)
    # dp4a's threads load squares of 4 x 4.
    piece = 16 if spec.instruction == DP4A else alignments_of(spec)[0]
    yield min(rows, columns) * depth >= threads * piece, "each thread must load from both operands"
    yield (
        max(rows, columns) * depth <= MOST_LOADS * threads * spec.operand_alignment,
        f"a thread can keep the bounds of {MOST_LOADS} loads",
    )


def _simt(spec: KernelSpec, warp: Shape) -> Rules:
    is_dp4a = spec.instruction == DP4A
    depth, least = (32, 4) if is_dp4a else (8, 2)
    yield spec.tile[2] == depth, f"the padding of shared memory suits a tile K of {depth}"
    yield min(spec.tile[:2]) >= WARP_THREADS, "a warp stores 32 columns at once"
    yield min(thread_tile(warp)) >= least, f"a thread's tile is at least {least} x {least}"
    yield max(warp[:2]) <= min(64, 2 * min(warp[:2])), "a warp's tile is near square, up to 64 wide"
    yield not is_dp4a or spec.layout == "rc", "dp4a multiplies four neighbours along K"


def _tensor_op(spec: KernelSpec, warp: Shape) -> Rules:
    bits, layout = spec.operand.bits, LAYOUTS[spec.layout]
    yield bits > 8 or spec.layout == "rc", "ldmatrix cannot transpose bytes"
    is_volta = spec.dtype_a == "f16" and spec.instruction == (8, 8, 4)
    lines = (128,) if bits == 64 else (128, 256) if bits > 64 else (64,) if is_volta else (64, 128)
    depths = [8 * line // bits for line in lines]
    yield spec.tile[2] in depths, f"the layouts of shared memory have a tile K in {depths}"
    sides = (32, 64) if bits < 64 else (16, 32, 64) if spec.dtype_a == "f64" else (16, 32)
    yield set(warp[:2]) <= set(sides), f"the sides of a warp's tile must be in {list(sides)}"
    majors = (layout.a_is_k_major, layout.b_is_k_major)
    yield (
        all(
            size >= (64 if is_volta else 32) and (is_k_major or size * bits >= 1024)
            for size, is_k_major in zip(spec.tile, majors, strict=False)
        ),
        "a side of the tile is too short for a swizzled line of shared memory",
    )


def _gemv(spec: KernelSpec) -> Rules:
    yield spec.dtype_a in GEMV_TYPES, f"a matrix-vector kernel multiplies {list(GEMV_TYPES)}"
    yield spec.layout in ("rc", "cr"), "either operand may be the matrix, so both run one way"
    threads, columns, loads = spec.tile
    yield (
        threads in (64, 128, 256, 512) and columns == 1 and loads in (2, 4, 8),
        "its tile is 64, 128, 256 or 512 threads, by 1, by 2, 4 or 8 loads in flight",
    )


def _small(spec: KernelSpec) -> Rules:
    yield spec.dtype_a in (*HALF_TYPES, "f32"), "a small kernel multiplies bf16, f16 or f32"
    yield spec.arch >= FIRST_ARCH_WITH_CP_ASYNC, "a small kernel needs sm_80's cp.async"
    yield spec.layout == "rc", "one small kernel takes every layout, and is named for rc"
    yield spec.tile == SMALL_TILE, f"its tile is a warp's, which is {SMALL_TILE}"
